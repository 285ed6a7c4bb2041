"""The operations of the service that concern the calls of warm functions."""

from collections.abc import Sequence

from vramq.broker.store.calls import Step
from vramq.service.models import WarmRequest
from vramq.service.operations import operation
from vramq.service.warm_calls import WarmCalls


class WarmOperations:
    _calls: WarmCalls

    @operation("anyone", is_large=True, is_warm=True)
    def queue_calls(
        self, request: WarmRequest, calls: Sequence[tuple[str, str]], timeout_s: float | None
    ) -> str:
        """Queues pairs of a call's id and its arguments. Returns the id of their pool."""
        return self._calls.queue(request, calls, timeout_s)

    @operation("anyone", is_warm=True)
    def cancel_call(self, call: str) -> None:
        self._calls.cancel(call)

    @operation("anyone", waits=True, is_warm=True)
    def call_replies(self, client: str, after: str, block_s: float) -> tuple[str, dict[str, str]]:
        """Returns the position from which to read on, and the outcomes by call."""
        return self._calls.replies(client, after, block_s)

    @operation("anyone", is_warm=True)
    def drop_replies(self, client: str, before: str) -> None:
        self._calls.drop_replies(client, before)

    @operation("anyone", is_warm=True)
    def ended_calls(self, calls: Sequence[str]) -> list[str]:
        return self._calls.ended(calls)

    @operation("anyone", is_warm=True)
    def note_awaited_pools(self, pools: Sequence[str]) -> str | None:
        """Tells the scheduler that the caller waits for these pools. Returns any deadlock."""
        return self._calls.note_wait(pools)

    @operation("anyone", is_large=True, is_warm=True)
    def take_call(self, step: Step, call: str, outcome: str) -> list[str] | int:
        """Lets a warm process hand in the call that it ran, and take the next one."""
        return self._calls.take(step, call, outcome)

    @operation("anyone", waits=True, is_warm=True)
    def await_call(self, seconds: float) -> None:
        """Lets a warm process wait for a call."""
        self._calls.await_call(seconds)

    @operation("anyone", is_warm=True)
    def is_preempted(self) -> bool:
        """Tells a warm process whether it is being stopped only to make room."""
        return self._calls.is_preempted()
