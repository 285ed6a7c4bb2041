"""The futures of jobs, and the thread that settles them as their jobs end."""

import contextlib
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from vramq.broker.errors import Error, JobError, OutageError
from vramq.broker.jobs import JobRecord
from vramq.service import Service
from vramq.service.models import Selection

if TYPE_CHECKING:
    from vramq.client.api import Job

_RETRY_S = 0.5


class JobFuture(Future[Any]):
    """A `concurrent.futures.Future` of a job's result. `job` is that job."""

    def __init__(self, job: "Job") -> None:
        super().__init__()
        self.job = job
        self._has_notified = threading.Lock()
        self._is_settled = threading.Event()
        """Set once it is done and its callbacks have run."""

    def running(self) -> bool:
        try:
            return not self.done() and self.job.info().state in ("running", "stopping")
        except OutageError:
            return False

    def cancel(self) -> bool:
        """Cancels the job unless it has started. `job.cancel()` also stops one that has."""
        cancel_unstarted([self])
        return self.cancelled()

    def __repr__(self) -> str:
        state = "cancelled" if self.cancelled() else "done" if self.done() else "pending"
        return f"<Future of vramq.Job {self.job.id}, {state}>"

    def _repr_html_(self) -> str | None:
        return self.job._repr_html_()

    def _set_cancelled(self) -> None:
        # The base class sees a pending future to the end, so that a running job can be cancelled.
        with contextlib.suppress(SystemExit):
            super().cancel()
        if self.cancelled() and self._has_notified.acquire(blocking=False):
            self.set_running_or_notify_cancel()
            self._is_settled.set()

    def _set_outcome(self, value: Any, error: Exception | None) -> None:
        if self.done():
            return
        # A callback that exits must not end the thread that settles all futures.
        with contextlib.suppress(SystemExit):
            if error is None:
                self.set_result(value)
            else:
                self.set_exception(error)
        self._is_settled.set()


def cancel_unstarted(futures: Iterable[JobFuture]) -> None:
    """Cancels with one request. The futures must come from one client and have one owner."""
    by_id = {future.job.id: future for future in futures if not future.done()}
    if not by_id:
        return
    job = next(iter(by_id.values())).job
    jobs = Selection(
        [*map(str, by_id)], owner=job._owner, states=["queued", "starting", "cancelled"]
    )
    for id in job._service.cancel(jobs).changed:
        by_id[id]._set_cancelled()


def wait_until_settled(futures: Iterable[JobFuture]) -> None:
    for future in futures:
        future._is_settled.wait()


class _Tracker:
    """Follows the jobs of one service's pending futures, in a thread that runs only meanwhile."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pending: dict[int, list[JobFuture]] = defaultdict(list)
        self._unchecked: set[int] = set()
        self._is_running = False

    def add(self, service: Service, futures: Sequence[JobFuture]) -> None:
        with self._lock:
            for future in futures:
                self._pending[future.job.id].append(future)
                self._unchecked.add(future.job.id)
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._follow, args=[service], daemon=True).start()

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
                for future in [future for id in [*self._pending] for future in self._take(id)]:
                    future._set_outcome(None, error)
            if self._stops():
                return

    def _stops(self) -> bool:
        with self._lock:
            self._is_running = bool(self._pending)
            return not self._is_running

    def _check(self, service: Service, changed: list[int] | None) -> None:
        with self._lock:
            ids = self._pending.keys() & (self._pending if changed is None else changed)
            ids, self._unchecked = ids | (self._unchecked & self._pending.keys()), set()
        jobs = service.find(sorted(ids)) if ids else []
        for id in ids.difference(job.id for job in jobs):
            for future in self._take(id):
                future._set_outcome(None, JobError(f"Job {id} has expired."))
        for job in sorted((job for job in jobs if job.ended), key=lambda job: job.finished_at or 0):
            self._settle(job)
        if service.principal.member_token:
            # This tells the scheduler that one job waits for others, so it can name a deadlock.
            with contextlib.suppress(TimeoutError, Error):
                list(service.wait([*self._pending], 0))

    def _settle(self, job: JobRecord) -> None:
        try:
            value, error = self._pending[job.id][0].job._outcome(job)
        except OutageError:
            with self._lock:
                self._unchecked.add(job.id)
            return
        except Exception as problem:
            value, error = None, problem
        for future in self._take(job.id):
            if job.state == "cancelled":
                future._set_cancelled()
            else:
                future._set_outcome(value, error)

    def _take(self, job_id: int) -> list[JobFuture]:
        with self._lock:
            return self._pending.pop(job_id)


_trackers: weakref.WeakKeyDictionary[Service, _Tracker] = weakref.WeakKeyDictionary()


def futures_of(service: Service, jobs: Iterable["Job"]) -> list[JobFuture]:
    futures = [JobFuture(job) for job in jobs]
    _trackers.setdefault(service, _Tracker()).add(service, futures)
    return futures
