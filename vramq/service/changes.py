"""Changes jobs that exist, after checking whose they are, and says why one cannot change."""

import functools
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from vramq.broker.config import validation
from vramq.broker.errors import Error, InputError
from vramq.broker.model import fit
from vramq.broker.model.attempts import Member
from vramq.broker.model.jobs import JobRecord, Refusal
from vramq.broker.model.placements import Placement
from vramq.broker.model.specs import Request
from vramq.broker.model.states import FINAL_STATES, LIVE_STATES, State, counts_as_failed
from vramq.broker.store import Store, renaming
from vramq.broker.text import count, id_ranges, quoted
from vramq.scheduler import explanations
from vramq.scheduler.placement import members_for
from vramq.scheduler.reasons import NeverFits, Reason
from vramq.scheduler.strategies import HostSet, spread
from vramq.service import policy_checks, privacy, selection, updates
from vramq.service.models import Changes, Dependents, Principal, Selection, Update

_REMOVAL_TIMEOUT_S = 3
_POLL_S = 0.1
_OBSTACLES: dict[Refusal, str] = {
    "warm": "a warm process",
    "bound": "held or cancelled by an admin",
    "dependent": "waiting for other jobs",
    "dependency_expired": "dependent on a job that has expired",
    "flooded": "past the limit of 200 signals for one attempt",
    "past_limit": "already past that time limit",
    "host_silent": "on a host that does not answer",
    "may_still_run": "perhaps still running on a host that is offline",
}
_FIXES: dict[Refusal, str] = {
    "bound": "Only an admin can undo that.",
    "dependent": "The jobs after it would start too early, so cancel it instead.",
    "dependency_expired": "Whether that job completed is not known, so submit this one anew.",
    "flooded": "`vramq requeue` starts a new attempt.",
    "host_silent": "Its old time limit holds until vramq runs there again. Try again then.",
    "may_still_run": "Wait for that host, or if it is gone for good, run `vramq give-up HOST`.",
    "damaged": "`vramq doctor` says what went wrong.",
    "past_limit": "--time counts from the job's start, so give the whole limit.",
}
_FIXES_BY_OPERATION: dict[tuple[str, Refusal | None], str] = {
    ("cancel", None): "It had already ended.",
    ("cancel", "running"): "It had started meanwhile.",
    (
        "retry",
        None,
    ): "Only ended jobs can run again. Warm processes and interactive jobs never can.",
    ("prune", None): "Only a trial that waits or runs can be pruned.",
    ("requeue", None): "Once a job has ended, `vramq retry` runs it again.",
    ("requeue", "interactive"): "Such a job cannot run again, so start a new one.",
    ("requeue", "warm"): "Its pool starts a new process when one is needed.",
    ("signal", None): "Only a running job that is neither interactive nor warm takes signals.",
    ("rm", None): "Only an ended job can be removed. Cancel it first.",
    ("rm", "expired"): "Nothing is left of it.",
    ("hold", None): "Only a queued job can be held.",
    ("release", None): "`vramq retry` runs it again.",
    ("update", None): "`vramq retry` takes the same options, and runs it again.",
    ("update", "stopping"): "Wait until it has stopped.",
    ("update", "warm"): "Give the options to the function's next calls.",
    ("update", "running"): (
        "Only its --time, --deadline and --priority can change now. "
        "For other resources, cancel it and `vramq retry` it with them."
    ),
}


class Placed(NamedTuple):
    request: Request
    member: Member | None
    """The member that was placed, or None if the job does not fit. `obstacles` then says why."""
    obstacles: Sequence[Reason] = ()


def in_order_of_stopping(jobs: Sequence[JobRecord]) -> list[JobRecord]:
    """Queued jobs go first, or they would start in the room that the running ones leave."""
    return sorted(jobs, key=lambda job: (job.state != "queued", -job.id))


def cancel(store: Store, principal: Principal, named: Selection) -> Changes:
    jobs = in_order_of_stopping(_own_jobs(store, principal, named, LIVE_STATES))
    spare_started = "running" not in named.states and "stopping" not in named.states
    refusals = store.control.cancel(
        jobs, by=principal.name, spare_started=spare_started, binds=principal.is_admin
    )
    return _changes(store, principal, "cancelled", jobs, refusals)


def dependents(store: Store, principal: Principal, named: Selection) -> Dependents:
    going = [job.id for job in _own_jobs(store, principal, named, LIVE_STATES)]
    seen, found = set(going), Dependents([], [])
    while going:
        needing = [id for id in store.jobs.needing(going) if id not in seen]
        seen.update(needing)
        holds = {id for id, wish in store.reports.fields(needing, "if_unmet") if wish == "hold"}
        going = [id for id in needing if id not in holds]
        found.cancelled.extend(going)
        found.held.extend(holds)
    return found


def prune(store: Store, principal: Principal, named: Selection) -> Changes:
    jobs = in_order_of_stopping(_own_jobs(store, principal, named, LIVE_STATES))
    refusals = store.control.prune(jobs, principal.name, binds=principal.is_admin)
    return _changes(store, principal, "pruned", jobs, refusals)


def retry(store: Store, principal: Principal, named: Selection, update: Update | None) -> Changes:
    jobs = _own_jobs(store, principal, named, ("failed", "timed_out", "cancelled"))
    if not named.ids:
        jobs = [job for job in jobs if counts_as_failed(job.state, job.cancelled_by)]
    owners = (job.owner for job in jobs if job.ended)
    policy_checks.check_queued(store, store.cluster_state.policy(), principal, owners)
    write = functools.partial(store.control.retry, is_bound=principal.is_restricted)
    refusals = updates.apply(store, principal, jobs, update, write) if update else write(jobs)
    if new_names := store.hosts.new_names():
        renaming.repin(store, store.jobs.find([job.id for job in jobs if job.ended]), new_names)
    return _changes(store, principal, "retried", jobs, refusals)


def requeue(store: Store, principal: Principal, named: Selection) -> Changes:
    jobs = _own_jobs(store, principal, named, ("running",))
    return _changes(store, principal, "requeued", jobs, store.control.requeue(jobs, principal.name))


def signal(
    store: Store, principal: Principal, named: Selection, name: str, to: validation.Recipient | None
) -> Changes:
    number = validation.parse_signal(name)
    jobs = _own_jobs(store, principal, named, ("running",))
    refusals = store.control.signal(jobs, number.value, to)
    return _changes(store, principal, f"sent {number.name} to", jobs, refusals)


def hold(store: Store, principal: Principal, named: Selection) -> Changes:
    jobs = _own_jobs(store, principal, named, ("queued", "starting"))
    refusals = store.control.hold(jobs, admin=principal.name if principal.is_admin else "")
    return _changes(store, principal, "held", jobs, refusals)


def release(store: Store, principal: Principal, named: Selection) -> Changes:
    jobs = _own_jobs(store, principal, named, ("queued",))
    not_held = [job.id for job in jobs if not (job.held or job.ended)]
    jobs = [job for job in jobs if job.held or job.ended]
    refusals = store.control.release(jobs, is_bound=principal.is_restricted)
    changes = _changes(store, principal, "released", jobs, refusals)
    return changes._replace(skipped=not_held) if named.group is None else changes


def release_restored(store: Store, principal: Principal) -> Changes:
    if awaited := store.hosts.awaited():
        raise Error(
            f"{', '.join(awaited)} may be running some of these jobs, and has not reported since "
            "the restore. Join it again, or if it is gone, run `vramq remove-host` on it."
        )
    marks = store.reports.fields(store.jobs.in_states(["queued"]), "restored")
    jobs = store.jobs.find([id for id, restored in marks if restored])
    jobs = [job for job in jobs if principal.may_use(job.owned_by)]
    refusals = store.control.release(jobs, only_restore=True)
    changes = _changes(store, principal, "released", jobs, refusals)
    held = {id for id, is_held in store.reports.fields(changes.changed, "held") if is_held}
    return changes._replace(changed=[id for id in changes.changed if id not in held])


def remove(store: Store, principal: Principal, named: Selection) -> Changes:
    jobs = _own_jobs(store, principal, named, FINAL_STATES)
    refusals = store.control.remove([job.id for job in jobs])
    await_removal_of_files(store)
    return _changes(store, principal, "removed", jobs, refusals)


def await_removal_of_files(store: Store) -> None:
    """Gives the live hosts a moment. Any other removes its files when it returns."""
    names = [
        inventory.name for inventory, status in store.hosts.inventories() if status != "offline"
    ]
    give_up = time.monotonic() + _REMOVAL_TIMEOUT_S
    while any(map(store.hosts.files_to_remove, names)) and time.monotonic() < give_up:
        time.sleep(_POLL_S)


def update(store: Store, principal: Principal, named: Selection, update: Update) -> Changes:
    if not update.values():
        raise InputError("Say what to change, as with --time 4h or --vram 16G.")
    jobs = _own_jobs(store, principal, named, LIVE_STATES)
    refusals = updates.apply(store, principal, jobs, update, store.control.update)
    changed = " and ".join(f"{name} {value}" for name, value in update.values().items())
    verb = f"gave {changed} to"
    return _changes(store, principal, verb, jobs, refusals, always=True)


def place(
    store: Store, principal: Principal, job: JobRecord, where: str, owner: str | None
) -> Placed:
    _check_owner([job], principal, owner)
    host, cards = selection.select_cards(store, where)
    position = store.cluster_state.positions([job.id]).get(job.id)
    if not position:
        raise Error(f"Job {job.id} is {job.state}. Only a queued job can be placed.")
    ready = store.cluster_state.ready_set(position, job.shape)
    ready = ready._replace(avoid=None, unreachable_on=())
    request = ready.request([host])
    if request.is_gang:
        raise InputError(f"Job {job.id} has several members. Raise its priority instead.")
    if cards and len(cards) != request.gpus:
        raise InputError(f"Job {job.id} needs {count(request.gpus, 'GPU')}. Name that many cards.")

    if cards:
        host = replace(host, inventory=host.inventory.model_copy(update={"cards": cards}))
    spot = HostSet([host]).choose(request, spread)
    if spot is None:
        if never := fit.why_never(request, [host.inventory]):
            return Placed(request, None, [NeverFits(refusal=never)])
        return Placed(request, None, explanations.obstacles(request, host))
    [member] = members_for(request, [spot])
    placement = Placement(
        job=job.id,
        ready_set=ready.id,
        members=[member],
        rationale=f"{principal.name}, with `vramq place`",
        time_s=request.time_s,
        estimate_s=ready.expected_s,
        usual_s=ready.usual_left_s,
        busy_percent=ready.proven_busy_percent,
    )
    if refusal := store.control.place(placement):
        what = f"{where} is full" if refusal == "full" else f"job {job.id} is {refusal}"
        raise Error(f"Meanwhile {what}, so nothing was changed. See `vramq ls`.")
    audit(store, principal, "placed", {job.id: job.owner}, always=True)
    return Placed(request, member)


def audit(
    store: Store,
    principal: Principal,
    verb: str,
    owners: Mapping[int, str],
    *,
    always: bool = False,
) -> None:
    """Records a change to other people's jobs. With `always`, an admin's own jobs count too."""
    includes_own = always and principal.is_admin
    ids: dict[str, list[int]] = defaultdict(list)
    for id, owner in owners.items():
        if owner != principal.name or includes_own:
            ids[owner].append(id)
    for owner in ids:
        store.audit.record(principal.name, f"{verb} job {id_ranges(ids[owner], 300)} of {owner}")


def _own_jobs(
    store: Store, principal: Principal, named: Selection, group_states: Sequence[State]
) -> list[JobRecord]:
    """Returns the jobs that are named by id, and those of the group that are in `group_states`."""
    jobs = selection.select(store, principal, named)
    _check_owner(jobs, principal, named.owner)
    if named.group is None:
        return jobs
    owner = selection.owner_named(store, principal, named.owner)
    by_id = {id for word in named.ids for id in selection.ids(store, word, owner)}
    return [job for job in jobs if job.id in by_id or job.state in group_states]


def _check_owner(jobs: Iterable[JobRecord], principal: Principal, owner: str | None) -> None:
    for job in jobs:
        privacy.check_may_use(principal, job)
        if job.owner != (owner or principal.name) and not principal.is_admin:
            raise InputError(
                f"Job {job.id} belongs to {quoted(job.owner)}, so nothing was changed. "
                f"If you mean it, add --owner {quoted(job.owner)}."
            )


def _changes(
    store: Store,
    principal: Principal,
    verb: str,
    jobs: Sequence[JobRecord],
    refusals: Sequence[Refusal | None],
    *,
    always: bool = False,
) -> Changes:
    by_id = dict(zip((job.id for job in jobs), refusals, strict=True))
    owners = {job.id: job.owner for job in jobs if not by_id[job.id]}
    audit(store, principal, verb, owners, always=always)
    return Changes(
        changed=[id for id, refusal in by_id.items() if not refusal],
        refused={id: refusal for id, refusal in by_id.items() if refusal},
    )


def describe_refusal(operation: str, job_id: int, refusal: Refusal) -> str:
    usual = _FIXES.get(refusal, _FIXES_BY_OPERATION[operation, None])
    fix = _FIXES_BY_OPERATION.get((operation, refusal), usual)
    return f"Job {job_id} is {_OBSTACLES.get(refusal, refusal)}, and was left as it is. {fix}"
