"""The asyncio client. Short requests run in a thread, and all long waits share one."""

import asyncio
import contextlib
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Mapping,
    Sequence,
)
from pathlib import Path
from typing import Any, TypeVar

import async_timeout
from typing_extensions import Self

from vramq.broker.errors import Error
from vramq.broker.job_info import JobInfo
from vramq.broker.model.jobs import JobRecord
from vramq.broker.units import Timeout, timeout_seconds
from vramq.client.api import Client, Command, cancel_all, list_of
from vramq.client.calls import Call
from vramq.client.handles import Job, JobFuture, PathLike
from vramq.client.watcher import Watcher
from vramq.service import waits

T = TypeVar("T")


class AsyncJob:
    """A Job whose methods are awaited. Cancelling the task that waits for it leaves it running."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.id = job.id

    async def info(self) -> JobInfo:
        return await asyncio.to_thread(self._job.info)

    async def wait(self, timeout: Timeout = None) -> JobInfo:
        [job] = [job async for job in _as_ended([self._job], timeout_seconds(timeout))]
        return job.info()

    async def result(self, timeout: Timeout = None) -> Any:
        await self.wait(timeout)
        return await asyncio.to_thread(self._job.result)

    async def cancel(self) -> None:
        await asyncio.to_thread(self._job.cancel)

    async def prune(self) -> None:
        await asyncio.to_thread(self._job.prune)

    async def history(self) -> list[dict[str, Any]]:
        return await asyncio.to_thread(self._job.history)

    async def logs(self) -> str:
        return await asyncio.to_thread(self._job.logs)

    async def fetch(
        self, to: PathLike = ".", *paths: PathLike, overwrite: bool = False
    ) -> list[Path]:
        return await asyncio.to_thread(self._job.fetch, to, *paths, overwrite=overwrite)

    async def update(self, **options: Any) -> None:
        await asyncio.to_thread(self._job.update, **options)

    async def retry(self, **options: Any) -> None:
        await asyncio.to_thread(self._job.retry, **options)

    def _repr_html_(self) -> str | None:
        return self._job._repr_html_()


class AsyncCall:
    """A call of a warm or plain function. Cancelling the task that awaits it cancels the call."""

    def __init__(self, call: Job | Call) -> None:
        self._call = call

    async def result(self, timeout: Timeout = None) -> Any:
        timeout_s = timeout_seconds(timeout)
        if timeout_s == 0:
            return await asyncio.to_thread(self._call.result, 0)
        return (await _results([self._call], timeout_s))[0]

    async def cancel(self) -> None:
        await asyncio.to_thread(self._call.cancel)


class AsyncClient:
    """Has the methods of Client, as coroutines."""

    def __init__(self, url: str | None = None) -> None:
        self._client = Client(url)

    async def submit(self, command: Command | None = None, **options: Any) -> Any:
        made: Any = await asyncio.to_thread(self._client.submit, command, **options)
        return [AsyncJob(job) for job in made] if isinstance(made, list) else AsyncJob(made)

    async def submit_many(self, jobs: Iterable[Mapping[str, Any]]) -> list[AsyncJob]:
        made = await asyncio.to_thread(self._client.submit_many, jobs)
        return [AsyncJob(job) for job in made]

    async def call(
        self,
        function: Callable[..., Any] | str,
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> AsyncCall:
        return AsyncCall((await self._queue(function, [(args, kwargs or {})], options))[0])

    async def map(
        self, function: Callable[..., Any] | str, *iterables: Iterable[Any], **options: Any
    ) -> list[Any]:
        """Returns the results in order. A failure or a cancelled task cancels the other calls."""
        arguments = [(args, dict[str, Any]()) for args in zip(*iterables, strict=False)]
        return await _results(await self._queue(function, arguments, options), None)

    async def job(self, id: int, *, owner: str | None = None) -> AsyncJob:
        return AsyncJob(await asyncio.to_thread(self._client.job, id, owner=owner))

    async def jobs(self, **filters: Any) -> list[JobInfo]:
        return await asyncio.to_thread(self._client.jobs, **filters)

    async def results(self, group: str, **options: Any) -> list[dict[str, Any]]:
        return await asyncio.to_thread(self._client.results, group, **options)

    async def futures(self, group: str, *, owner: str | None = None) -> list[JobFuture]:
        return await asyncio.to_thread(self._client.futures, group, owner=owner)

    async def wait(self, jobs: Iterable[AsyncJob], timeout: Timeout = None) -> list[JobInfo]:
        handles, timeout_s = _handles(jobs), timeout_seconds(timeout)
        if timeout_s == 0:
            return await asyncio.to_thread(self._client.wait, [job._job for job in handles], 0)
        async with _timeout(timeout_s):
            return [await job.wait() for job in handles]

    async def as_completed(
        self, jobs: Iterable[AsyncJob], timeout: Timeout = None
    ) -> AsyncIterator[AsyncJob]:
        handles, limit = {job.id: job for job in _handles(jobs)}, timeout_seconds(timeout)
        ends = _as_ended([job._job for job in handles.values()], limit)
        async with contextlib.aclosing(ends):
            async for job in ends:
                yield handles[job.id]

    async def close(self) -> None:
        await asyncio.to_thread(self._client.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _queue(self, *arguments: Any) -> Sequence[Job | Call]:
        """Queues calls in a thread. If the task is cancelled, cancels what the thread queued."""
        queuing = asyncio.ensure_future(asyncio.to_thread(self._client._calls, *arguments))
        try:
            return await asyncio.shield(queuing)
        except asyncio.CancelledError:
            with contextlib.suppress(Error):
                await asyncio.to_thread(cancel_all, await queuing)
            raise


async def _as_ended(
    jobs: Sequence[Job], timeout_s: float | None
) -> AsyncGenerator[JobRecord, None]:
    """Yields each job once, as it ends. The jobs must be in one queue."""
    if not jobs:
        return
    service, pending = jobs[0]._service, {job.id for job in jobs}
    loop, watcher = asyncio.get_running_loop(), Watcher.of(service)
    deadline = loop.time() + timeout_s if timeout_s else None
    ends: asyncio.Queue[JobRecord | Exception] = asyncio.Queue()

    def on_end(end: JobRecord | Exception) -> None:
        # The loop may have been closed under a task that was never finished.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(ends.put_nowait, end)

    def look() -> None:
        """Finds the jobs that have already ended, which the watcher would tell of only later."""
        with contextlib.suppress(TimeoutError):
            for job in service.wait(pending, 0):
                on_end(job)

    async def in_time(step: Awaitable[T]) -> T:
        async with _timeout(deadline and deadline - loop.time()):
            return await step

    watcher.add(service, [(job_id, on_end) for job_id in pending])
    try:
        await in_time(asyncio.to_thread(look))
        while pending:
            if ends.empty() and timeout_s == 0:
                raise waits.timed_out(pending, 0)
            end = await in_time(ends.get()) if ends.empty() else ends.get_nowait()
            if isinstance(end, Exception):
                raise end
            if end.id in pending:
                pending.remove(end.id)
                yield end
    finally:
        for job in jobs:
            watcher.remove(job.id, on_end)


async def _results(calls: Sequence[Job | Call], timeout_s: float | None) -> list[Any]:
    """Returns the calls' results. After a timeout the calls keep running, as they do in Client."""

    async def collect() -> list[Any]:
        try:
            return [await _result(call) for call in calls]
        except Exception:
            await asyncio.to_thread(cancel_all, calls)
            raise

    try:
        async with _timeout(timeout_s):
            return await collect()
    except asyncio.CancelledError:
        await asyncio.to_thread(cancel_all, calls)
        raise


@contextlib.asynccontextmanager
async def _timeout(seconds: float | None) -> AsyncIterator[None]:
    """Works like asyncio.timeout, which Python 3.10 lacks."""
    try:
        async with async_timeout.timeout(seconds):
            yield
    except asyncio.TimeoutError as error:
        message = str(error) or "The wait timed out. What it waited for will go on."
        raise TimeoutError(message) from None


async def _result(call: Job | Call) -> Any:
    if isinstance(call, Job):
        return await AsyncJob(call).result()
    # Without the shield, a cancellation would block the event loop on Redis.
    return await asyncio.shield(asyncio.wrap_future(call))


def _handles(jobs: object) -> list[AsyncJob]:
    message = "Give a list of jobs. To wait for calls, pass each call.result() to asyncio.gather."
    return list_of(AsyncJob, jobs, message)
