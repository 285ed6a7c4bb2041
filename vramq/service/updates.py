"""Works out what `update` and `retry` change in a job, and checks that like a submission."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from vramq.broker.config.options import ANY_HOST, Options
from vramq.broker.errors import InputError
from vramq.broker.model import fit
from vramq.broker.model.jobs import JobRecord, Refusal, moment
from vramq.broker.model.policy import Policy
from vramq.broker.model.specs import Request, Spec
from vramq.broker.store import Store
from vramq.broker.store.job_changes import Change, NewRequest, Refusals, Requests
from vramq.broker.text import quoted
from vramq.service import cluster, policy_checks
from vramq.service.models import Principal, Update

_SIZES = {"vram", "gpus", "cpus", "mem", "gpu_type", "host"}
_REQUEST_FIELDS = {"gpus", "vram_mb", "auto", "millicores", "mem_mb", "gpu_type", "host", "time_s"}


def apply(
    store: Store,
    principal: Principal,
    jobs: Sequence[JobRecord],
    update: Update,
    write: Callable[[Sequence[JobRecord], Change, Requests], Refusals],
) -> Refusals:
    """Works out the change and writes it, anew for any job that was changed meanwhile."""
    refusals: dict[int, Refusal | None] = {}
    left = jobs
    while True:
        answers = write(left, *_prepare(store, principal, left, update))
        refusals |= zip((job.id for job in left), answers, strict=True)
        changed = [job.id for job in left if refusals[job.id] == "changed"]
        refusals |= dict.fromkeys(changed, "expired")
        if not (left := store.jobs.find(changed)):
            return [refusals[job.id] for job in jobs]


def _prepare(
    store: Store, principal: Principal, jobs: Sequence[JobRecord], update: Update
) -> tuple[Change, dict[int, NewRequest]]:
    """Returns the change, and the new request of each job. Raises InputError for a bad one."""
    values, policy = update.values(), store.cluster_state.policy()
    if "priority" in values:
        policy_checks.check_priority(policy, principal, values["priority"])
    if "time" in values:
        policy_checks.time_limit(policy, principal, values["time"])
        _check_reservations(store, jobs, values["time"])
    if "max_running" in values and (single := next((j for j in jobs if not j.group), None)):
        raise InputError(f"--max-running caps a group, and job {single.id} is in none.")
    change = Change(
        max_running=values.get("max_running"),
        priority=values.get("priority"),
        deadline=_deadline(store, values["deadline"]) if "deadline" in values else None,
        time_s=values.get("time"),
        resizes=not _SIZES.isdisjoint(values),
        sets_vram="vram" in values or values.get("gpus") == 0,
    )
    if not (change.resizes or change.time_s):
        return change, {}

    known = store.hosts.inventories()
    online = [inventory for inventory, status in known if status != "offline"]

    @functools.cache
    def check_fit(text: str, owner: str) -> None:
        request = Request.loads(text)
        never = fit.why_never(request, [each for each, _ in known]) if known else None
        if problem := fit.why_over_cap(request, policy.for_owner(owner), online) or never:
            raise InputError(f"{problem}.")

    requests = {}
    for job in jobs:
        try:
            requests[job.id] = _new_request(job, store.jobs.spec(job.id), values, policy)
            if change.resizes:
                check_fit(requests[job.id].shape.request.dumps(), job.owner)
        except InputError as error:
            raise InputError(f"Job {job.id}: {error} Nothing was changed.") from None
    return change, requests


def _new_request(
    job: JobRecord, spec: Spec | None, values: dict[str, Any], policy: Policy
) -> NewRequest:
    if spec is None or job.damage:
        raise InputError("Its record is damaged. Cancel it, and submit it again.")
    request = job.shape.request
    options = _options(request, spec)
    if values.get("gpus") == 0:
        options = replace(options, vram=None, gpu_type=None)
    elif values.get("gpus") and not request.gpus:
        options = replace(options, vram=policy.default_vram)
    options = replace(options, **{k: v for k, v in values.items() if k != "max_running"})
    if values.get("host") == ANY_HOST:
        options = replace(options, host=None)
    if spec.caller and spec.caller.pid and options.host != request.host:
        raise InputError("It is interactive, and runs where its terminal is.")
    options.check_together()

    of_request = Request.from_options(options).model_dump(include=_REQUEST_FIELDS)
    of_spec = {
        "time_s": options.time,
        "threads": options.threads,
        "spare_vram": options.vram == "auto",
    }
    return NewRequest(
        job.shape.model_copy(update={"request": request.model_copy(update=of_request)}),
        spec.model_copy(update=of_spec),
        job.revision,
    )


def _options(request: Request, spec: Spec) -> Options:
    """Returns the options that can change, and those that they are checked against."""
    return Options(
        vram="auto" if request.auto else request.vram_mb,
        gpus=request.gpus,
        time=request.time_s,
        # Without --cpus, a job has no `threads`, though it may have a core booked.
        cpus=request.millicores / 1000 if spec.threads else None,
        mem=request.mem_mb or None,
        gpu_type=request.gpu_type,
        host=request.host,
        exclude=request.exclude or (),
        signal=spec.signal,
        nodes=request.nodes or 1,
        shard_layers=request.shard_layers,
        model_size=request.model_size_mb,
    )


def _deadline(store: Store, when: cluster.When) -> int:
    now = store.connection.now()
    if (at := cluster.as_ms(when, now)) <= now:
        raise InputError("That --deadline has passed, and would stop the job. Give a later one.")
    return at


def _check_reservations(store: Store, jobs: Sequence[JobRecord], time_s: float) -> None:
    """Refuses more time for a running job that would then reach into another person's period."""
    ids = {job.id for job in jobs if job.state == "running"}
    for host in store.hosts.all() if ids else ():
        for running in (each for each in host.running if each.job in ids):
            ends_by = running.since + time_s
            for kept in host.reserved:
                in_the_way = kept.excludes(running.owner, running.ends_by, ends_by)
                if in_the_way and ends_by > running.ends_by and running.amounts.keys() & kept.cards:
                    raise InputError(
                        f"The cards of job {running.job} are reserved for {quoted(kept.owner)} "
                        f"from {moment(kept.begin_at):%Y-%m-%d %H:%M} UTC. Give a shorter --time."
                    )
