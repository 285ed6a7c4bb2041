"""Tells futures and asyncio tasks of the ends of their jobs, so that none needs a thread."""

import contextlib
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable

from vramq.broker.errors import Error, JobError, OutageError
from vramq.broker.model.jobs import JobRecord
from vramq.service import Service

OnEnd = Callable[[JobRecord | Exception], None]
"""It gets the ended job, or why that cannot be read. After an OutageError it is called again."""

_RETRY_S = 0.5


class Watcher:
    """Follows the awaited jobs of one service, in a thread that runs only while there are any."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._awaited: dict[int, list[OnEnd]] = defaultdict(list)
        self._unchecked: set[int] = set()
        self._is_running = False

    @staticmethod
    def of(service: Service) -> "Watcher":
        return _watchers.setdefault(service, Watcher())

    def add(self, service: Service, callbacks: Iterable[tuple[int, OnEnd]]) -> None:
        with self._lock:
            for job_id, on_end in callbacks:
                self._awaited[job_id].append(on_end)
                self._unchecked.add(job_id)
            if self._awaited and not self._is_running:
                self._is_running = True
                threading.Thread(target=self._follow, args=[service], daemon=True).start()

    def remove(self, job_id: int, on_end: OnEnd) -> None:
        with self._lock:
            with contextlib.suppress(ValueError):
                self._awaited[job_id].remove(on_end)
            if not self._awaited[job_id]:
                del self._awaited[job_id]

    def _follow(self, service: Service) -> None:
        while True:
            try:
                for changed in service.watch():
                    self._check(service, changed)
                    if self._stops():
                        return
            except OutageError:
                time.sleep(_RETRY_S)
            except Exception as error:
                # A revoked token, for one, must reach those who wait. The jobs go on.
                for job_id in [*self._awaited]:
                    self._tell(job_id, error)
            if self._stops():
                return

    def _stops(self) -> bool:
        with self._lock:
            self._is_running = bool(self._awaited)
            return not self._is_running

    def _check(self, service: Service, changed: list[int] | None) -> None:
        with self._lock:
            ids = self._awaited.keys() & (self._awaited if changed is None else changed)
            ids, self._unchecked = ids | (self._unchecked & self._awaited.keys()), set()
        jobs = service.find(sorted(ids)) if ids else []
        for job_id in ids.difference(job.id for job in jobs):
            self._tell(job_id, JobError(f"Job {job_id} has expired."))
        for job in sorted((job for job in jobs if job.ended), key=lambda job: job.finished_at or 0):
            self._tell(job.id, job)
        if service.principal.member_token:
            # This tells the scheduler that one job waits for others, so it can name a deadlock.
            with contextlib.suppress(TimeoutError, Error):
                list(service.wait([*self._awaited], 0))

    def _tell(self, job_id: int, end: JobRecord | Exception) -> None:
        with self._lock:
            callbacks = [*self._awaited.get(job_id, ())]
        for on_end in callbacks:
            try:
                on_end(end)
            except OutageError:
                with self._lock:
                    self._unchecked.add(job_id)
            else:
                self.remove(job_id, on_end)


_watchers: weakref.WeakKeyDictionary[Service, Watcher] = weakref.WeakKeyDictionary()
