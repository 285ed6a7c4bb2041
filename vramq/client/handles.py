"""The handles on a submitted job: `vramq.Job`, and the future of its result."""

import contextlib
import os
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from vramq.broker.errors import Error, InputError, JobError, OutageError
from vramq.broker.job_info import JobInfo
from vramq.broker.model.jobs import JobRecord
from vramq.broker.units import Timeout, timeout_seconds
from vramq.client import results
from vramq.client.watcher import Watcher
from vramq.service import Service
from vramq.service.changes import describe_refusal
from vramq.service.models import Changes, Selection, Update

PathLike = str | os.PathLike[str]


class Job:
    """A handle on a submitted job. Get one from a Client."""

    def __init__(self, service: Service, id: int, owner: str | None) -> None:
        self._service = service
        self._owner = owner
        self.id = id

    def info(self) -> JobInfo:
        """Returns the job's current state and details."""
        return self._service.get(self.id).info()

    def wait(self, timeout: Timeout = None) -> JobInfo:
        """Waits for the job to end in any state. Raises TimeoutError after `timeout` seconds."""
        return next(self._service.wait([self.id], timeout_seconds(timeout))).info()

    def result(self, timeout: Timeout = None) -> Any:
        """Waits for the function's return value. Raises JobError unless the job completed.

        The call of an Executor raises the function's own exception, if it had one.
        """
        value, error = self._outcome(next(self._service.wait([self.id], timeout_seconds(timeout))))
        if error is not None:
            raise error
        return value

    def future(self) -> "JobFuture":
        """Returns a `concurrent.futures.Future` of the result of its current or last run."""
        return futures_of(self._service, [self])[0]

    def update(self, **options: Any) -> None:
        """Changes a queued job's resources, or a running job's `time`, `deadline` or `priority`."""
        self._check("update", self._service.update(self._selection(), Update.parse(options)))

    def retry(self, **options: Any) -> None:
        """Queues an ended job again, under the same id and with any new resources."""
        self._check("retry", self._service.retry(self._selection(), Update.parse(options)))

    def cancel(self) -> None:
        """Asks the job to stop, and returns at once. Does nothing if the job has ended."""
        self._service.cancel(self._selection())

    def prune(self) -> None:
        """Stops the job as `cancel` does, but it ends as complete. Does nothing if it has ended."""
        self._service.prune(self._selection())

    def history(self) -> list[dict[str, Any]]:
        """Returns a row for each report that is kept, with its `step` and its figures."""
        return results.steps(self._service.curves([self.id])[self.id])

    def logs(self) -> str:
        """Returns the output of all attempts so far. Bytes that are not UTF-8 become U+FFFD."""
        return b"".join(self._service.logs(self.id, note=lambda _: None)).decode(errors="replace")

    def fetch(self, to: PathLike = ".", *paths: PathLike, overwrite: bool = False) -> list[Path]:
        """Copies what a job with `upload` wrote, or only what lies under `paths`, into a folder.

        Returns the files. If one differs from a file that is there, the others are copied, and
        then JobError is raised.
        """
        from vramq.client import fetching

        done = fetching.fetch(self._service, self.id, [*map(str, paths)], Path(to), overwrite)
        if problem := done.problem("overwrite=True or another folder"):
            raise JobError(problem)
        return sorted(Path(to, name) for name in done.written + done.unchanged)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return f"<vramq.Job {self.id}>"

    def _repr_html_(self) -> str | None:
        """Returns the job's table for a notebook. With None, the notebook shows the repr."""
        with contextlib.suppress(Error):
            return self.info()._repr_html_()
        return None

    def _outcome(self, job: JobRecord) -> tuple[Any, Exception | None]:
        if job.pruned and (spec := self._service.details(job.id).spec) and spec.call:
            return None, job.error()
        if job.is_pickled:
            from vramq.client import pickles

            return pickles.outcome(self._service, job, self._owner)
        if job.state == "complete":
            return self._service.result(self.id), None
        return None, job.error()

    def _selection(self) -> Selection:
        return Selection([str(self.id)], owner=self._owner)

    def _check(self, operation: str, changes: Changes) -> None:
        if refusal := changes.refused.get(self.id):
            raise InputError(describe_refusal(operation, self.id, refusal))

    def _identity(self) -> tuple[str, int]:
        return self._service.url, self.id


class JobFuture(Future[Any]):
    """A `concurrent.futures.Future` of a job's result. `job` is that job."""

    def __init__(self, job: Job) -> None:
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

    def _settle(self, end: JobRecord | Exception) -> None:
        if isinstance(end, Exception):
            self._set_outcome(None, end)
        elif end.state == "cancelled":
            self._set_cancelled()
        else:
            try:
                value, error = self.job._outcome(end)
            except OutageError:
                raise
            except Exception as problem:
                value, error = None, problem
            self._set_outcome(value, error)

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


def futures_of(service: Service, jobs: Iterable[Job]) -> list[JobFuture]:
    futures = [JobFuture(job) for job in jobs]
    Watcher.of(service).add(service, [(future.job.id, future._settle) for future in futures])
    return futures
