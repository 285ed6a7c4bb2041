"""The functions that a job's own code may call. This module uses only the standard library."""

import contextlib
import functools
import itertools
import json
import math
import os
import signal
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from vramq.broker.host import disk

T = TypeVar("T")
# This is inspect.CO_COROUTINE. That module is slow to import.
_IS_COROUTINE = 0x80
# Only the first 200 characters of a nested figure are kept, so more than this would be wasted.
_DEEPEST = 3
_MOST_ITEMS = 70

_received: list[int] = []


def progress(fraction: float, message: str = "") -> None:
    """Reports how far the job is, from 0 to 1. Does nothing outside a job, and never raises."""
    with _never_raising():
        share = float(fraction)
        if not math.isnan(share):
            words = " ".join(str(message).split())[:1000]
            _append("VRAMQ_PROGRESS", f"{min(max(share, 0), 1):.6f} {words}")


def report(named: Mapping[str, object] | None = None, /, **figures: object) -> None:
    """Records figures for `vramq results`, as in report(loss=0.31) or report({"val/loss": 0.31}).

    Does nothing outside a job, and never raises.
    """
    with _never_raising():
        items = {**(named or {}), **figures}.items()
        _append("VRAMQ_REPORT", json.dumps({str(name): _plain(value) for name, value in items}))


def should_stop() -> bool:
    """Tells whether the job has been told to stop, and should now save its work and exit.

    From the first call in the main thread on, SIGTERM and the job's --signal no longer end the
    process. Outside a job it changes nothing, and returns False.
    """
    # Only the main thread may set a handler.
    with contextlib.suppress(KeyError, ValueError):
        _listen(os.environ["VRAMQ_SIGNAL"])
    return bool(_received)


@functools.cache
def _listen(name: str) -> None:
    for number in {signal.SIGTERM, signal.Signals[f"SIG{name}"]}:
        earlier = signal.getsignal(number) or signal.SIG_DFL
        signal.signal(number, functools.partial(_on_signal, earlier))
        # multiprocessing ends its children with SIGTERM, which they must not ignore.
        os.register_at_fork(after_in_child=functools.partial(signal.signal, number, earlier))
    os.register_at_fork(after_in_child=_listen.cache_clear)


def _on_signal(earlier_handler: object, number: int, frame: object) -> None:
    _received.append(number)
    if callable(earlier_handler) and earlier_handler is not signal.default_int_handler:
        earlier_handler(number, frame)


def _never_raising() -> contextlib.suppress:
    """Suppresses any exception, because a failed report must not end a long job."""
    return contextlib.suppress(Exception)


def _plain(value: Any, depth: int = 0) -> object:
    """Converts a value to what JSON can hold. NumPy's and PyTorch's scalars become numbers."""
    with _never_raising():
        if value is None or isinstance(value, str | float):
            return value
        if isinstance(value, int):
            return value if value.bit_length() < 64 else float(value)
        if depth == _DEEPEST:
            return "…"
        if isinstance(value, Mapping):
            items = itertools.islice(value.items(), _MOST_ITEMS)
            return {str(_plain(key, depth + 1)): _plain(item, depth + 1) for key, item in items}
        if isinstance(value, list | tuple):
            return [_plain(item, depth + 1) for item in value[:_MOST_ITEMS]]
        return _plain(value.item(), depth + 1)
    with _never_raising():
        return str(value)
    return f"<{type(value).__name__}>"


def _append(variable: str, line: str) -> None:
    # Without O_NONBLOCK, a FIFO in the file's place would hang the job.
    fd = os.open(
        os.environ[variable], os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666
    )
    try:
        data = line.encode(errors="replace") + b"\n"
        # The line is written at once or not at all, since other processes may append too.
        if disk.used_by(fd) + len(data) > disk.SMALL_BYTES:
            disk.require_room(fd, len(data))
        os.write(fd, data)
    finally:
        os.close(fd)


def warm(*, setup: Callable[[], Any]) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Declares a function whose calls reuse a warm process.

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
