"""Wakes asyncio tasks when the jobs that they wait for change, so that they need not poll."""

import asyncio
import contextlib
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Collection, Iterator

from vramq.service import Service

_RETRY_S = 0.5
# A job that waits for another must keep telling the scheduler so, which each look does.
_IN_JOB_INTERVAL_S = 0.5


class _Listener:
    """Reads one service's stream of changes, in a thread that runs only while a task waits."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiters: dict[Callable[[], None], Collection[int]] = {}
        self._is_running = False

    def add(self, service: Service, wake: Callable[[], None], ids: Collection[int]) -> None:
        with self._lock:
            self._waiters[wake] = ids
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._listen, args=[service], daemon=True).start()

    def remove(self, wake: Callable[[], None]) -> None:
        with self._lock:
            del self._waiters[wake]

    def _listen(self, service: Service) -> None:
        while True:
            # Whatever went wrong, the tasks that are woken next meet it themselves, and report it.
            with contextlib.suppress(Exception):
                for ids in service.watch():
                    if not self._wake(None if ids is None else set(ids)):
                        return
            time.sleep(_RETRY_S)
            if not self._wake(None):
                return

    def _wake(self, changed: set[int] | None) -> bool:
        """Wakes the tasks that wait for these jobs, or all. Returns False if no task waits."""
        with self._lock:
            for wake, ids in self._waiters.items():
                if changed is None or not changed.isdisjoint(ids):
                    wake()
            self._is_running = bool(self._waiters)
            return self._is_running


_listeners: weakref.WeakKeyDictionary[Service, _Listener] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def of(service: Service, ids: Collection[int]) -> Iterator[Callable[[], Awaitable[None]]]:
    """Yields a function that waits until one of the jobs may have changed since its last call."""
    loop, changed = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        # The loop may have been closed under a task that was never finished.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(changed.set)

    async def next_change() -> None:
        if service.principal.member_token:
            loop.call_later(_IN_JOB_INTERVAL_S, changed.set)
        await changed.wait()
        changed.clear()

    listener = _listeners.setdefault(service, _Listener())
    listener.add(service, wake, ids)
    try:
        yield next_change
    finally:
        listener.remove(wake)
