"""The blocking Python client, `vramq.Client`."""

import contextlib
import itertools
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from os import PathLike
from typing import Any, TypeVar, overload

from typing_extensions import Self

from vramq.broker.config.settings import load_settings
from vramq.broker.errors import Error, InputError
from vramq.broker.job_info import JobInfo, JobList
from vramq.broker.units import Timeout, timeout_seconds
from vramq.client import results
from vramq.client.calls import Call, OpenCalls, is_warm, warm_request
from vramq.client.handles import Job, JobFuture, futures_of
from vramq.service import Service, selection
from vramq.service.models import MOST_JOBS, JobFilter, JobRequest, Selection
from vramq.submission import pitfalls, sending, sweeps
from vramq.submission.autostart import ensure_started
from vramq.submission.job_requests import RequestBuilder, encoded_arguments

Command = str | PathLike[str] | Sequence[str | bytes | PathLike[str] | float]
_Handle = TypeVar("_Handle")


class Client:
    """Talks to the queue at `url`, at VRAMQ_URL, or else to your own or this host's shared one.

    The private broker is started by the first submission. Threads may share a client.
    """

    def __init__(self, url: str | None = None) -> None:
        self._settings = load_settings(url=url)
        self._is_local = not self._settings.is_remote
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
        builder = RequestBuilder(is_local=self._is_local)
        rest = iter(builder.stream(command, options)[1])
        first = _with_warnings(builder, next(sending.parts_of(rest)))
        jobs = self._submit(itertools.chain(first, rest))
        return jobs if sweeps.is_sweep(options) else jobs[0]

    def submit_many(self, jobs: Iterable[Mapping[str, Any]]) -> list[Job]:
        """Queues all of the jobs or none. Each is a dict of "command" and options."""
        given = list(itertools.islice(jobs, MOST_JOBS + 1))
        builder = RequestBuilder(is_local=self._is_local)
        return self._submit(_with_warnings(builder, builder.build_each(given))) if given else []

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
        start = selection.parse_past_time("since", since)
        wanted = JobFilter(
            selection.parse_states(state), owner, group, name, mine=mine, since=start
        )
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
        if is_warm(function):
            request, timeout_s = warm_request(function, given, is_local=self._is_local)
            encoded = [encoded_arguments(*each) for each in arguments]
            ensure_started(self._settings)
            return self._open_calls.queue(request, encoded, timeout_s)
        if warm_only := given.keys() & {"idle", "queue_timeout"}:
            raise InputError(
                f"Only warm functions take `{min(warm_only)}`. "
                "Remove it, or declare the function with @vramq.warm."
            )
        builder = RequestBuilder(is_local=self._is_local)
        options = builder.parse(given)
        if options.key and len(arguments) > 1:
            raise InputError("With one `key`, all of the calls would be one job. Remove it.")
        requests = [builder.call(function, *each, options) for each in arguments]
        return self._submit(requests) if requests else []

    def _submit(self, requests: Iterable[JobRequest]) -> list[Job]:
        ensure_started(self._settings)
        owners: list[str | None] = []
        steps = sending.in_steps(
            self._service, requests, lambda part: owners.extend(job.options.owner for job in part)
        )
        ids = [receipt.id for step in steps for receipt in step.receipts]
        return [Job(self._service, id, owner) for id, owner in zip(ids, owners, strict=True)]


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
