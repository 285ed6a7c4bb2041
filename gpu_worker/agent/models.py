"""Lists the models that this host holds, for `--model`."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from vramq.broker.text import printable

_MOST_MODELS = 1000


def held(configured: Iterable[str]) -> list[str]:
    """Returns the configured models and those in the Hugging Face cache of the worker's account."""
    names = {name.strip() for name in configured}
    with contextlib.suppress(OSError):
        for folder in _cache().glob("models--*"):
            # A download in progress has blobs, but as yet no snapshot of them.
            if any(folder.glob("snapshots/*/*")):
                names.add(printable(folder.name.removeprefix("models--").replace("--", "/")))
    return sorted(filter(None, names))[:_MOST_MODELS]


def _cache() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    home = Path(os.environ.get("HF_HOME") or caches / "huggingface")
    return Path(os.path.expanduser(os.environ.get("HF_HUB_CACHE") or home / "hub"))
