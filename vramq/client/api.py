"""The blocking Python client: `vramq.Client` and `vramq.Job`."""

import contextlib
import gc
import itertools
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from os import PathLike
from typing import Any, TypeVar, overload

from typing_extensions import Self

from vramq.broker.errors import Error, InputError
from vramq.broker.job_info import JobInfo, JobList
from vramq.broker.jobs import JobRecord
from vramq.broker.options import Options
from vramq.broker.settings import load_settings
from vramq.broker.units import Timeout, timeout_seconds
from vramq.client import large_submissions, pitfalls, results, sweeps, warm_functions
from vramq.client.autostart import ensure_started
from vramq.client.calls import Call, OpenCalls
from vramq.client.job_futures import JobFuture, futures_of
from vramq.client.job_requests import RequestBuilder, encoded_arguments
from vramq.service import Service, filters, refusals
from vramq.service.models import MOST_JOBS, Changes, JobFilter, JobRequest, Selection, Update

Command = str | PathLike[str] | Sequence[str | bytes | PathLike[str] | float]
_Handle = TypeVar("_Handle")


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

    def future(self) -> JobFuture:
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

    def logs(self) -> str:
        """Returns the output of all attempts so far. Bytes that are not UTF-8 become U+FFFD."""
        return b"".join(self._service.logs(self.id, note=lambda _: None)).decode(errors="replace")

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
            raise InputError(refusals.describe(operation, self.id, refusal))

    def _identity(self) -> tuple[str, int]:
        return self._service.url, self.id


class Client:
    """Talks to the queue at `url`, at VRAMQ_URL, or else to your own or this host's shared one.

    The private broker is started by the first submission. Threads may share a client.
    """

    def __init__(self, url: str | None = None) -> None:
        self._settings = load_settings(url=url)
        self._service = Service.connect(self._settings)
        self._open_calls = OpenCalls(self._service)

    @overload
    def submit(
        self, command: Command | None = None, *, file: str | PathLike[str], **options: Any
    ) -> list[Job]: ...
    @overload
    def submit(self, command: Command, *, array: object, **options: Any) -> list[Job]: ...
    @overload
    def submit(self, command: Command, *, param: object, **options: Any) -> list[Job]: ...
    @overload
    def submit(self, command: Command, **options: Any) -> Job: ...
    def submit(self, command: Command | None = None, **options: Any) -> Any:
        """Queues a command. The options are those of `submit`, as in vram="8G".

        Returns a Job, or with `array`, `param` or `file` a list of them.
        """
        builder = RequestBuilder(is_local=not self._settings.is_remote)
        size, requests = builder.stream(command, options)
        parts = large_submissions.parts_of(requests)
        first = _with_warnings(builder, next(parts))
        if size > len(first):
            return self._submit_parts(itertools.chain([first], parts))
        jobs = self._submit(first)
        return jobs if sweeps.is_sweep(options) else jobs[0]

    def submit_many(self, jobs: Iterable[Mapping[str, Any]]) -> list[Job]:
        """Queues all of the jobs or none. Each is a dict of "command" and options."""
        given = list(itertools.islice(jobs, MOST_JOBS + 1))
        builder = RequestBuilder(is_local=not self._settings.is_remote)
        with _garbage_collection_paused():
            return self._submit(_with_warnings(builder, builder.build_each(given)))

    def call(
        self,
        function: Callable[..., Any] | str,
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Job | Call:
        """Queues an importable function, or "module:name". Arguments and result are JSON.

        Returns a Job, or for a warm function a Call. Both have `result` and `cancel`.
        """
        return self._calls(function, [(args, kwargs or {})], options)[0]

    def map(
        self, function: Callable[..., Any] | str, *iterables: Iterable[Any], **options: Any
    ) -> Iterator[Any]:
        """Queues a call for each item now, and yields their results in order.

        If one fails, or the iterator is closed, the rest are cancelled.
        """
        calls = self._calls(
            function, [(args, {}) for args in zip(*iterables, strict=False)], options
        )
        return _results(deque(calls))

    def job(self, id: int, *, owner: str | None = None) -> Job:
        """Returns a handle on an earlier job. To change another person's job, name its `owner`."""
        return Job(self._service, self._service.get(_id(id)).id, owner)

    def jobs(
        self,
        *,
        group: str | None = None,
        state: str | Iterable[str] | None = None,
        owner: str | None = None,
        mine: bool = False,
        name: str | None = None,
        since: str | datetime | timedelta | None = None,
    ) -> list[JobInfo]:
        """Returns every job that matches, as `vramq ls --all` does."""
        if mine and owner:
            raise InputError("`mine` and `owner` cannot be combined. Choose one.")
        start = filters.past_time("since", since)
        wanted = JobFilter(filters.states(state), owner, group, name, mine=mine, since=start)
        return JobList(job.info() for job in self._service.list_jobs(wanted).jobs)

    def results(
        self, group: str, *, sort: str | None = None, desc: bool = False, owner: str | None = None
    ) -> list[dict[str, Any]]:
        """Returns each job's id, state, parameters and figures, as `vramq results` does."""
        return results.rows(self._service.results(group, owner), sort, desc)

    def futures(self, group: str, *, owner: str | None = None) -> list[JobFuture]:
        """Returns a future of each job in the group, in the order of their submission."""
        jobs = self._service.select(Selection(group=group, owner=owner))
        return futures_of(self._service, (Job(self._service, job.id, owner) for job in jobs))

    def wait(self, jobs: Iterable[Job], timeout: Timeout = None) -> list[JobInfo]:
        """Waits for all jobs to end, and returns them in the order given. Raises TimeoutError."""
        ids = [job.id for job in _handles(jobs)]
        ended = {job.id: job.info() for job in self._service.wait(ids, timeout_seconds(timeout))}
        return [ended[id] for id in ids]

    def as_completed(self, jobs: Iterable[Job], timeout: Timeout = None) -> Iterator[Job]:
        """Yields each job as it ends, in whatever way. Raises TimeoutError."""
        handles = {job.id: job for job in _handles(jobs)}
        return (handles[job.id] for job in self._service.wait(handles, timeout_seconds(timeout)))

    def close(self) -> None:
        """Closes the connections. Submitted jobs keep running."""
        self._service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _calls(
        self,
        function: Callable[..., Any] | str,
        arguments: Sequence[tuple[Iterable[Any], Mapping[str, Any]]],
        given: Mapping[str, Any],
    ) -> Sequence[Job | Call]:
        if warm_functions.is_warm(function):
            request, timeout_s = warm_functions.request(function, given)
            encoded = [encoded_arguments(*each) for each in arguments]
            ensure_started(self._settings)
            return self._open_calls.queue(request, encoded, timeout_s)
        if warm_only := given.keys() & {"idle", "queue_timeout"}:
            raise InputError(
                f"Only warm functions take `{min(warm_only)}`. "
                "Remove it, or declare the function with @vramq.warm."
            )
        builder, options = RequestBuilder(), Options.parse(given)
        if options.key and len(arguments) > 1:
            raise InputError("With one `key`, all of the calls would be one job. Remove it.")
        return self._submit([builder.call(function, *each, options) for each in arguments])

    def _submit(self, requests: Sequence[JobRequest]) -> list[Job]:
        if not requests:
            return []
        ensure_started(self._settings)
        receipts = self._service.submit(requests).receipts
        return [
            Job(self._service, receipt.id, request.options.owner)
            for receipt, request in zip(receipts, requests, strict=True)
        ]

    def _submit_parts(self, parts: Iterable[Sequence[JobRequest]]) -> list[Job]:
        owners: list[str | None] = []
        ensure_started(self._settings)
        submissions = large_submissions.submit(
            self._service, parts, lambda part: owners.extend(job.options.owner for job in part)
        )
        ids = [receipt.id for each in submissions for receipt in each.receipts]
        return [Job(self._service, id, owner) for id, owner in zip(ids, owners, strict=True)]


@contextlib.contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """Requests hold no cycles, and searching for some takes a fifth of a large submission's CPU."""
    # Only the thread that turned it off may turn it on, or threads could leave it off for good.
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _with_warnings(builder: RequestBuilder, requests: list[JobRequest]) -> list[JobRequest]:
    for text in [*builder.warnings, *pitfalls.warnings(requests)]:
        warnings.warn(text, stacklevel=3)
    return requests


def _results(calls: deque[Job | Call]) -> Iterator[Any]:
    try:
        while calls:
            yield calls[0].result()
            calls.popleft()
    finally:
        cancel_all(calls)


def cancel_all(calls: Sequence[Job | Call]) -> None:
    """Cancels from last to first, or each call would start in the room left by the one before."""
    for call in reversed(calls):
        with contextlib.suppress(Error):
            call.cancel()


def _id(value: object) -> int:
    if not str(value).isdecimal():
        raise InputError(f"{value!r} is not a job id. Give a whole number.")
    return int(str(value))


def list_of(kind: type[_Handle], jobs: object, message: str) -> list[_Handle]:
    """Returns the jobs as a list. Raises InputError with the message unless each is a `kind`."""
    handles = list(jobs) if isinstance(jobs, Iterable) else None
    if handles is None or not all(isinstance(job, kind) for job in handles):
        raise InputError(message)
    return handles


def _handles(jobs: object) -> list[Job]:
    message = (
        "Give a list of Job objects. client.job(id) turns an id into a Job. "
        "For warm calls, use concurrent.futures.wait or as_completed."
    )
    return list_of(Job, jobs, message)
