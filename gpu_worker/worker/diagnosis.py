"""Looks for the cause behind a member's failure, in its log and in what the agent saw."""

import time

from vramq.broker.errors import Error
from vramq.broker.model.attempts import Member, Outcome
from vramq.broker.model.jobs import JobRecord
from vramq.broker.model.specs import Spec
from vramq.broker.store.members import Report
from vramq.gpu_worker.worker import outcomes
from vramq.gpu_worker.worker.context import WorkerContext
from vramq.gpu_worker.worker.vram_errors import ran_out_of_vram
from vramq.gpu_worker.workspace import job_id_of, read_end

_MEASURE_TIMEOUT_S = 10
_POLL_S = 0.1
WINDOW = 128 << 10


def exception(result: bytes, log: str) -> str:
    """Returns the exception from a call's result file, or else from the command's log."""
    if result:
        return result[:1000].decode(errors="replace")
    line = outcomes.last_exception(read_end(log, WINDOW))
    return f"exited with code 1: {line}" if line else ""


def refine(context: WorkerContext, token: str, outcome: Outcome, stop: str | None) -> Outcome:
    """Returns the outcome with its deeper cause. `stop` is why the member was told to stop."""
    store = context.store
    stopped_for = stop if outcome.cause == "stopped" else None
    if stopped_for == "stalled":
        return outcomes.stalled(outcome)
    if stopped_for == "wrong_card":
        return outcomes.on_wrong_card(outcome)
    member = _measured_member(context, token, patient=outcome.cause == "exited")
    if member is None or not member.bookings:
        return outcome
    output = read_end(context.workspace.log(token), WINDOW) if outcome.cause == "exited" else b""
    if not member.simulated and outcomes.died_without_fabric(output):
        return outcomes.without_fabric(outcome, member)
    if member.stop == "bad_gpu":
        return outcomes.on_bad_gpu(outcome, member)
    if not ran_out_of_vram(output) and stopped_for != "over_booking":
        return outcome
    job = store.jobs.get(job_id_of(token))
    hosts = [host for host, status in store.hosts.inventories() if status != "offline"]
    return outcomes.out_of_vram(
        outcome, job, member, _may_grow(job, store.jobs.spec(job.id)), hosts
    )


def _may_grow(job: JobRecord, spec: Spec | None) -> bool:
    if spec is None or spec.caller or spec.warm:
        return False
    request = job.shape.request
    return bool(request.vram_mb or request.auto) if spec.retry_oom is None else spec.retry_oom


def _measured_member(context: WorkerContext, token: str, *, patient: bool) -> Member | None:
    """Returns the store's record. If `patient`, first waits for the cards to be measured."""
    # A card may have failed or filled up just before the member exited.
    give_up = time.monotonic() + (_MEASURE_TIMEOUT_S if patient else 0)
    while True:
        member = context.store.members.report(context.host_id, token, Report())
        if not member or not member.bookings or member.simulated or member.measured_after_exit:
            return member
        if time.monotonic() >= give_up:
            return member
        if context.closing.wait(_POLL_S):
            raise Error("The worker is stopping.")
