"""The service's operations on the calls of warm functions, which bypass the planner."""

from collections.abc import Collection, Sequence

from vramq.broker.specs import NewJob, Shape, Warm
from vramq.broker.store import Store
from vramq.broker.store.submissions import digest_of
from vramq.service import submission
from vramq.service.models import Principal, WarmRequest
from vramq.service.waits import DeadlockWatch


class WarmCalls:
    def __init__(self, store: Store, principal: Principal, deadlocks: DeadlockWatch) -> None:
        self._store = store
        self._principal = principal
        self._deadlocks = deadlocks

    def queue(
        self, request: WarmRequest, calls: Sequence[tuple[str, str]], timeout_s: float | None
    ) -> str:
        """Queues pairs of a call's id and its arguments. Returns the id of their pool."""
        job = process_job(self._principal, request)
        pool = job.shape.request.pool or ""
        if not self._store.calls.has_pool(pool):
            submission.check_fit(self._store, [job])
        self._store.calls.queue(job, calls, timeout_s)
        return pool

    def cancel(self, call: str) -> None:
        self._store.calls.cancel(call)

    def replies(self, client: str, after: str, block_s: float) -> tuple[str, dict[str, str]]:
        """Returns the position from which to read on, and the outcomes by call."""
        return self._store.calls.replies(client, after, block_s)

    def drop_replies(self, client: str, before: str) -> None:
        self._store.calls.drop_replies(client, before)

    def ended(self, calls: Sequence[str]) -> list[str]:
        are_live = self._store.calls.are_live(calls)
        return [call for call, is_live in zip(calls, are_live, strict=True) if not is_live]

    def note_wait(self, pools: Collection[str]) -> str | None:
        """Tells the scheduler that the caller waits for these pools. Returns any deadlock."""
        if not self._principal.member_token:
            return None
        ids = map(self._store.calls.awaited_process, pools)
        return self._deadlocks.note_wait([id for id in ids if id])


def process_job(principal: Principal, request: WarmRequest) -> NewJob:
    """Returns the job that runs one warm process. Its pool is a digest of the whole request."""
    [job] = submission.new_jobs(principal, [request.job])
    options = job.options
    facts = job.name, options.priority, options.enforce, job.shape.text, job.spec.canonical()
    pool = digest_of(repr((facts, job.environment, request.idle_s, request.call_time_s)))
    warm = Warm(pool=pool, idle_s=request.idle_s, call_time_s=request.call_time_s)
    resources = job.shape.request.model_copy(update={"pool": pool})
    return job._replace(
        name=f"{job.name} (warm)",
        shape=Shape(owner=job.shape.owner, kind=job.shape.kind, request=resources),
        spec=job.spec.model_copy(update={"warm": warm}),
    )
