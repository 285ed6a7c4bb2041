"""Caches answers briefly, so that many viewers or a large cluster put little load on Redis."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_SHORTEST_KEEP_S = 0.5
# An answer is kept for this multiple of the time it took, which bounds its share of a core.
_KEEP_PER_COST = 3


class _Entry:
    def __init__(self) -> None:
        self.answer: Future[Any] = Future()
        self.stale_at = math.inf


class Cache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[Hashable, _Entry] = {}

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Returns the cached answer, or computes it. Concurrent callers share even an error."""
        started = time.monotonic()
        mine = _Entry()
        with self._lock:
            self._entries = {k: e for k, e in self._entries.items() if e.stale_at > started}
            entry = self._entries.setdefault(key, mine)
        if entry is mine:
            keep_s = _SHORTEST_KEEP_S
            try:
                entry.answer.set_result(compute())
                keep_s = max(keep_s, _KEEP_PER_COST * (time.monotonic() - started))
            except Exception as error:
                entry.answer.set_exception(error)
            entry.stale_at = time.monotonic() + keep_s
        found: T = entry.answer.result()
        return found
