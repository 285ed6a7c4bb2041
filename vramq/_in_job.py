"""What a job may call. It uses only the standard library."""

import contextlib
import functools
import json
import math
import os
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
# As in `inspect`, which is slow to import.
_IS_COROUTINE = 0x80


def progress(fraction: float, message: str = "") -> None:
    """Reports how far the job is, from 0 to 1. Does nothing outside a job."""
    if not math.isnan(fraction):
        share = min(max(float(fraction), 0), 1)
        _append("VRAMQ_PROGRESS", f"{share:.6f} {' '.join(str(message).split())[:1000]}")


def report(**figures: object) -> None:
    """Records figures for `vramq results`, as in report(loss=0.31). Does nothing outside a job."""
    _append("VRAMQ_REPORT", json.dumps(figures, default=_plain))


def _plain(value: object) -> object:
    """Tensors and NumPy's numbers."""
    with contextlib.suppress(Exception):
        return value.item()  # type: ignore[attr-defined]
    return str(value)


def _append(variable: str, line: str) -> None:
    # A week of training must not end over a report.
    with contextlib.suppress(OSError, KeyError), open(os.environ[variable], "ab", 0) as file:
        file.write(line.encode(errors="replace") + b"\n")


def warm(*, setup: Callable[[], Any]) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Declares a function whose calls reuse a resident process.

    `setup` runs once in that process, and what it returns is the function's first argument.
    """

    if getattr(getattr(setup, "__code__", None), "co_flags", 0) & _IS_COROUTINE:
        raise TypeError("setup cannot be async. Wrap it: lambda: asyncio.run(load()).")

    def declare(function: Callable[..., T]) -> Callable[..., T]:
        once = functools.cache(setup)

        @functools.wraps(function)
        def with_setup(*args: Any, **kwargs: Any) -> T:
            return function(once(), *args, **kwargs)

        with_setup.vramq_setup = once  # type: ignore[attr-defined]
        return with_setup

    return declare
