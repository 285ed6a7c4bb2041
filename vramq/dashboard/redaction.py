"""Keeps passwords out of what Flower shows of Celery's workers and its broker."""

import re
from typing import Any

from vramq.broker.text import without_password

_SECRET_NAME = re.compile(r"pass|secret|token|credential", re.IGNORECASE)


def install(flower: Any) -> None:
    """Makes Flower redact each worker's answer as it arrives, which covers every page and route."""
    store_answer = flower.inspector._on_update
    flower.inspector._on_update = lambda worker, question, answer: store_answer(
        worker, question, redacted(answer)
    )
    flower.broker_uri = without_password(flower.broker_uri)


def redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            name: "***" if item and _SECRET_NAME.search(str(name)) else redacted(item)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redacted(item) for item in value]
    return without_password(value) if isinstance(value, str) else value
