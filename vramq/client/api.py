"""`vramq.Client` and `vramq.Job`."""

import contextlib
import gc
import itertools
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from os import PathLike
from typing import Any, Self, overload

from broker.errors import Error, InputError, JobError
from broker.jobs import JobInfo
from broker.options import Options
from broker.settings import load_settings
from broker.specs import NewJob
from broker.store import Store
from vramq.client import pitfalls, submitting, sweeping, warming
from vramq.client.calls import Call, Exchange
from vramq.client.connecting import ensure_started, open_store
from vramq.client.drafting import Drafter, encoded_arguments
from vramq.client.job_files import MOST_JOBS
from vramq.client.logs import LogReader
from vramq.client.owning import check_owner, login
from vramq.client.waiting import Timeout, until_ended

Command = str | PathLike[str] | Sequence[str | bytes | PathLike[str] | float]


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Drafts hold no cycles, and searching them for some slows a large submission."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Job:
    """A handle on a submitted job. Get one from a Client."""

    def __init__(self, store: Store, id: int, owner: str) -> None:
        self._store = store
        self._owner = owner
        self.id = id

    def info(self) -> JobInfo:
        """The job as it is now."""
        return self._store.jobs.get(self.id).info()

    def wait(self, timeout: Timeout = None) -> JobInfo:
        """The job once it has ended, in any way. Raises TimeoutError after `timeout` seconds."""
        return next(until_ended(self._store, [self.id], timeout)).info()

    def result(self, timeout: Timeout = None) -> Any:
        """Waits, then gives what the function returned. Raises JobError unless it completed."""
        info = self.wait(timeout)
        if info.state != "complete":
            reason = (info.reason or "").rstrip(".")
            raise JobError(
                f"Job {self.id} ended as {info.state}: {reason}. See `vramq logs {self.id}`."
            )
        return self._store.jobs.result(self.id)

    def cancel(self) -> None:
        """Asks for the job to end, and returns at once. Does nothing to one that has ended."""
        jobs = [self._store.jobs.get(self.id)]
        check_owner(jobs, self._owner)
        self._store.steering.cancel(jobs, by=login())

    def logs(self) -> str:
        """The output so far, of all attempts. Bytes that are not UTF-8 become U+FFFD."""
        reader = LogReader(self._store, self._store.jobs.get(self.id), note=lambda _: None)
        return b"".join(reader.read(follow=False)).decode(errors="replace")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return f"<vramq.Job {self.id}>"

    def _identity(self) -> tuple[str, int]:
        return self._store.connection.url, self.id


class Client:
    """Talks to the broker at `url`, at VRAMQ_URL, or else to this host's private one.

    The private broker is started by the first submission. Threads may share a client.
    """

    def __init__(self, url: str | None = None) -> None:
        self._settings = load_settings(url=url)
        self._store = open_store(self._settings)
        self._exchange = Exchange(self._store)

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
        drafter = Drafter()
        jobs = self._submit(_with_warnings(drafter, sweeping.draft(drafter, command, options)))
        return jobs if sweeping.is_sweep(options) else jobs[0]

    def submit_many(self, jobs: Iterable[Mapping[str, Any]]) -> list[Job]:
        """Queues all of the jobs or none. Each is a dict of "command" and options."""
        given = list(itertools.islice(jobs, MOST_JOBS + 1))
        drafter = Drafter()
        with _collector_paused():
            return self._submit(_with_warnings(drafter, sweeping.draft_each(drafter, given)))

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
        """A handle on an earlier job. To cancel another person's, name its `owner`."""
        return Job(self._store, self._store.jobs.get(_id(id)).id, owner or login())

    def wait(self, jobs: Iterable[Job], timeout: Timeout = None) -> list[JobInfo]:
        """The jobs once all have ended, in the order given. Raises TimeoutError."""
        ids = [job.id for job in _handles(jobs)]
        ended = {job.id: job.info() for job in until_ended(self._store, ids, timeout)}
        return [ended[id] for id in ids]

    def as_completed(self, jobs: Iterable[Job], timeout: Timeout = None) -> Iterator[Job]:
        """Yields each job as it ends, in whatever way. Raises TimeoutError."""
        handles = {job.id: job for job in _handles(jobs)}
        return (handles[job.id] for job in until_ended(self._store, handles, timeout))

    def close(self) -> None:
        """Closes the connections. The jobs go on."""
        self._store.close()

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
        if not warming.is_warm(function):
            for name in given.keys() & {"idle", "queue_timeout"}:
                raise InputError(f"{name} is for warm functions. Declare it with @vramq.warm.")
            drafter, options = Drafter(), Options.parse(given)
            if options.key and len(arguments) > 1:
                raise InputError("One key would make all of the calls one job. Leave it out.")
            return self._submit([drafter.call(function, *each, options) for each in arguments])
        resident, timeout_s = warming.resident(function, given)
        encoded = [encoded_arguments(*each) for each in arguments]
        ensure_started(self._settings)
        if not self._store.calls.has_pool(resident.shape.request.pool or ""):
            submitting.check(self._store, [resident])
        return self._exchange.queue(resident, encoded, timeout_s)

    def _submit(self, drafts: Sequence[NewJob]) -> list[Job]:
        receipts = submitting.submit(self._settings, self._store, drafts) if drafts else []
        return [
            Job(self._store, receipt.id, draft.shape.owner)
            for receipt, draft in zip(receipts, drafts, strict=True)
        ]


def _with_warnings(drafter: Drafter, drafts: list[NewJob]) -> list[NewJob]:
    for text in [*drafter.warnings, *pitfalls.warnings(drafts)]:
        warnings.warn(text, stacklevel=3)
    return drafts


def _results(calls: deque[Job | Call]) -> Iterator[Any]:
    try:
        while calls:
            yield calls[0].result()
            calls.popleft()
    finally:
        cancel_all(calls)


def cancel_all(calls: Sequence[Job | Call]) -> None:
    """The last first, or each would start in the room that the one before it leaves."""
    for call in reversed(calls):
        with contextlib.suppress(Error):
            call.cancel()


def _id(value: object) -> int:
    if not str(value).isdecimal():
        raise InputError(f"{value!r} is no job id. Give a whole number.")
    return int(str(value))


def _handles(jobs: object) -> list[Job]:
    handles = list(jobs) if isinstance(jobs, Iterable) else None
    if handles is None or not all(isinstance(job, Job) for job in handles):
        raise InputError(
            "Give a list of jobs. client.job(id) turns an id into one; "
            "for warm calls, use concurrent.futures.wait or as_completed."
        )
    return handles
