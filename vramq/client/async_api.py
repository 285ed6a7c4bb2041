"""The asyncio client. Short requests run in a thread, and all long waits share one."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from typing import Any

import async_timeout
from typing_extensions import Self

from vramq.broker.errors import Error
from vramq.broker.job_info import JobInfo
from vramq.broker.units import Timeout, timeout_seconds
from vramq.client import changes
from vramq.client.api import Client, Command, Job, cancel_all, list_of
from vramq.client.calls import Call
from vramq.client.job_futures import JobFuture

# This pause lets many jobs that end together be fetched together.
_BATCHING_S = 0.1


class AsyncJob:
    """A Job whose methods are awaited. Cancelling the task that waits for it leaves it running."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.id = job.id

    async def info(self) -> JobInfo:
        return await asyncio.to_thread(self._job.info)

    async def wait(self, timeout: Timeout = None) -> JobInfo:
        timeout_s = timeout_seconds(timeout)
        if timeout_s == 0:
            return await asyncio.to_thread(self._job.wait, 0)
        with changes.of(self._job._service, {self.id}) as next_change:
            async with _timeout(timeout_s):
                while True:
                    with contextlib.suppress(TimeoutError):
                        return await asyncio.to_thread(self._job.wait, 0)
                    await next_change()

    async def result(self, timeout: Timeout = None) -> Any:
        await self.wait(timeout)
        return await asyncio.to_thread(self._job.result)

    async def cancel(self) -> None:
        await asyncio.to_thread(self._job.cancel)

    async def logs(self) -> str:
        return await asyncio.to_thread(self._job.logs)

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
        pending = {job._job: job for job in _handles(jobs)}
        limit = timeout_seconds(timeout)
        started = time.monotonic()
        with changes.of(self._client._service, {job.id for job in pending}) as next_change:
            while pending:
                for job in await asyncio.to_thread(self._ended, [*pending]):
                    yield pending.pop(job)
                if pending:
                    async with _timeout(
                        None if limit is None else started + limit - time.monotonic()
                    ):
                        await asyncio.sleep(_BATCHING_S)
                        await next_change()

    async def close(self) -> None:
        await asyncio.to_thread(self._client.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _ended(self, jobs: list[Job]) -> list[Job]:
        ended: list[Job] = []
        with contextlib.suppress(TimeoutError):
            ended.extend(self._client.as_completed(jobs, 0))
        return ended

    async def _queue(self, *arguments: Any) -> Sequence[Job | Call]:
        """Queues calls in a thread. If the task is cancelled, cancels what the thread queued."""
        queuing = asyncio.ensure_future(asyncio.to_thread(self._client._calls, *arguments))
        try:
            return await asyncio.shield(queuing)
        except asyncio.CancelledError:
            with contextlib.suppress(Error):
                await asyncio.to_thread(cancel_all, await queuing)
            raise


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
