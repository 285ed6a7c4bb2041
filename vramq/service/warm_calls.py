"""The service's operations on the calls of warm functions, which bypass the planner."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from vramq.broker.errors import AccessError
from vramq.broker.model.jobs import JobRecord
from vramq.broker.model.specs import NewJob, Shape, Warm
from vramq.broker.store import Store
from vramq.broker.store.calls import Step
from vramq.broker.store.connection import LONGEST_BLOCK_S
from vramq.broker.store.submissions import digest_of
from vramq.gpu_worker.workspace import is_token, job_id_of
from vramq.service import policy_checks, submission
from vramq.service.models import Principal, WarmRequest
from vramq.service.waits import DeadlockWatch


class WarmCalls:
    def __init__(self, store: Store, principal: Principal, deadlocks: DeadlockWatch) -> None:
        self._store = store
        self._principal = principal
        self._deadlocks = deadlocks
        # In shared mode, the ids of a person's calls and clients are stored behind this prefix. So
        # no id that they can give names another person's call.
        self._prefix = "" if principal.uid is None else f"{principal.uid:08x}"
        self._own_job: JobRecord | None = None

    # The side of the caller

    def queue(
        self, request: WarmRequest, calls: Sequence[tuple[str, str]], timeout_s: float | None
    ) -> str:
        principal, policy = self._principal, self._store.cluster_state.policy()
        # The time limit is for each call. The process yields to other jobs instead of having one.
        options = policy_checks.applied(policy, principal, request.job.options, runs_once=True)
        [for_owner] = submission.without_submitters_secrets(self._store, principal, [request.job])
        request = request._replace(
            job=for_owner._replace(options=replace(options, time=None, preemptible=True)),
            call_time_s=policy_checks.time_limit(policy, principal, request.call_time_s),
        )
        job = process_job(principal, request)
        if principal.is_verified and job.shape.owner != principal.name:
            raise AccessError("In shared mode, warm calls do not take `owner`. Remove it.")
        pool = job.shape.request.pool or ""
        if not self._store.calls.has_pool(pool):
            submission.check_fit(policy, self._store.hosts.inventories(), [job])
            policy_checks.check_queued(self._store, policy, principal, [job.shape.owner])
        self._store.calls.queue(job, [(self._prefix + id, text) for id, text in calls], timeout_s)
        return pool

    def cancel(self, call: str) -> None:
        self._store.calls.cancel(self._prefix + call)

    def replies(self, client: str, after: str, block_s: float) -> tuple[str, dict[str, str]]:
        position, found = self._store.calls.replies(self._prefix + client, after, _bounded(block_s))
        return position, {id.removeprefix(self._prefix): text for id, text in found.items()}

    def drop_replies(self, client: str, before: str) -> None:
        self._store.calls.drop_replies(self._prefix + client, before)

    def ended(self, calls: Sequence[str]) -> list[str]:
        are_live = self._store.calls.are_live([self._prefix + call for call in calls])
        return [call for call, is_live in zip(calls, are_live, strict=True) if not is_live]

    def note_wait(self, pools: Collection[str]) -> str | None:
        if not self._principal.member_token:
            return None
        ids = map(self._store.calls.awaited_process, pools)
        return self._deadlocks.note_wait([id for id in ids if id])

    # The side of a warm process, which in shared mode has no other way to the store

    def take(self, step: Step, call: str, outcome: str) -> list[str] | int:
        job, pool = self._process()
        taken = self._store.calls.take(pool, job, step, call and self._prefix + call, outcome)
        return taken if isinstance(taken, int) else [taken[0].removeprefix(self._prefix), taken[1]]

    def await_call(self, seconds: float) -> None:
        self._store.calls.await_one(self._process()[1], _bounded(seconds))

    def is_preempted(self) -> bool:
        attempts = self._store.jobs.get(self._process()[0]).attempts
        return bool(attempts and attempts[-1].members[0].stop == "preempted")

    def _process(self) -> tuple[int, str]:
        """Returns the id and the pool of the warm process that is calling."""
        token = self._principal.member_token
        if self._own_job is None and token and is_token(token):
            self._own_job = self._store.jobs.get(job_id_of(token))
        job = self._own_job
        if not (job and job.shape.request.pool and self._principal.is_owner(job.owned_by)):
            raise AccessError("Only a warm process may do that, and only for its own function.")
        return job.id, job.shape.request.pool


def _bounded(seconds: float) -> float:
    return min(max(seconds, 0.01), LONGEST_BLOCK_S)


def process_job(principal: Principal, request: WarmRequest) -> NewJob:
    """Returns the job that runs one warm process. Its pool is a digest of the whole request."""
    [job] = submission.new_jobs(principal, [request.job])
    options = job.options
    facts = job.name, options.priority, options.enforce, job.shape.text, job.spec.canonical()
    pool = digest_of(repr((facts, job.uid, job.environment, request.idle_s, request.call_time_s)))
    warm = Warm(pool=pool, idle_s=request.idle_s, call_time_s=request.call_time_s)
    resources = job.shape.request.model_copy(update={"pool": pool})
    return job._replace(
        name=f"{job.name} (warm)",
        shape=Shape(owner=job.shape.owner, kind=job.shape.kind, request=resources),
        spec=job.spec.model_copy(update={"warm": warm}),
    )
