"""The asyncio client. Short requests run in a thread, and long waits hold no thread."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from typing_extensions import Self

from vramq.broker.errors import Error, InputError
from vramq.broker.jobs import JobInfo
from vramq.broker.units import Timeout, timeout_seconds
from vramq.client.api import Client, Command, Job, cancel_all
from vramq.client.calls import Call
from vramq.service.waits import timeout_message

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.01, 0.5


class _Backoff:
    """The growing pauses between the checks of one wait."""

    def __init__(self, timeout: Timeout) -> None:
        timeout_s = timeout_seconds(timeout)
        self._timeout_s = math.inf if timeout_s is None else timeout_s
        self._deadline = time.monotonic() + self._timeout_s
        self._pause_s = _FIRST_PAUSE_S

    async def pause(self, pending: Collection[int]) -> None:
        """Sleeps until the next check of these jobs. Raises TimeoutError if no time is left."""
        left_s = self._deadline - time.monotonic()
        if left_s <= 0:
            raise TimeoutError(timeout_message(pending, self._timeout_s))
        await asyncio.sleep(min(self._pause_s, left_s))
        self._pause_s = min(1.5 * self._pause_s, _LONGEST_PAUSE_S)


class AsyncJob:
    """A Job whose methods are awaited. Cancelling the task that waits for it leaves it running."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.id = job.id

    async def info(self) -> JobInfo:
        return await asyncio.to_thread(self._job.info)

    async def wait(self, timeout: Timeout = None) -> JobInfo:
        backoff = _Backoff(timeout)
        while True:
            with contextlib.suppress(TimeoutError):
                return await asyncio.to_thread(self._job.wait, 0)
            await backoff.pause([self.id])

    async def result(self, timeout: Timeout = None) -> Any:
        await self.wait(timeout)
        return await asyncio.to_thread(self._job.result)

    async def cancel(self) -> None:
        await asyncio.to_thread(self._job.cancel)

    async def logs(self) -> str:
        return await asyncio.to_thread(self._job.logs)


class AsyncCall:
    """A call of a warm or plain function. Cancelling the task that awaits it cancels the call."""

    def __init__(self, call: Job | Call) -> None:
        self._call = call

    async def result(self, timeout: Timeout = None) -> Any:
        try:
            return await _result(self._call, timeout_seconds(timeout))
        except asyncio.CancelledError:
            await asyncio.to_thread(cancel_all, [self._call])
            raise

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
        calls = await self._queue(function, arguments, options)
        try:
            return [await _result(call, None) for call in calls]
        except (Exception, asyncio.CancelledError):
            await asyncio.to_thread(cancel_all, calls)
            raise

    async def job(self, id: int, *, owner: str | None = None) -> AsyncJob:
        return AsyncJob(await asyncio.to_thread(self._client.job, id, owner=owner))

    async def wait(self, jobs: Iterable[AsyncJob], timeout: Timeout = None) -> list[JobInfo]:
        handles = _handles(jobs)
        async for _ in self.as_completed(handles, timeout):
            pass
        return await asyncio.to_thread(self._client.wait, [job._job for job in handles])

    async def as_completed(
        self, jobs: Iterable[AsyncJob], timeout: Timeout = None
    ) -> AsyncIterator[AsyncJob]:
        pending = {job._job: job for job in _handles(jobs)}
        backoff = _Backoff(timeout)
        while pending:
            ended = await asyncio.to_thread(self._ended, [*pending])
            for job in ended:
                yield pending.pop(job)
            if not ended:
                await backoff.pause([job.id for job in pending])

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


async def _result(call: Job | Call, timeout_s: float | None) -> Any:
    if isinstance(call, Job):
        return await AsyncJob(call).result(timeout_s)
    if call.done() and not call.cancelled():
        return call.result()
    outcome = asyncio.wrap_future(call)
    # asyncio.wait never cancels the future, which would block the event loop on Redis.
    await asyncio.wait([outcome], timeout=timeout_s)
    if not outcome.done():
        raise call._timeout_error(timeout_s or 0)
    return outcome.result()


def _handles(jobs: Iterable[AsyncJob]) -> list[AsyncJob]:
    handles = list(jobs)
    if not all(isinstance(job, AsyncJob) for job in handles):
        raise InputError(
            "Give a list of jobs. To wait for calls, pass each call.result() to asyncio.gather."
        )
    return handles
