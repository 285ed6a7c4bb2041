"""Turns requests into jobs, checks them against the cluster, and queues them."""

import contextlib
import functools
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from vramq.broker import accounts, fit
from vramq.broker.errors import AccessError, InputError
from vramq.broker.hosts import Inventory, Status
from vramq.broker.options import Options
from vramq.broker.policy import Policy
from vramq.broker.specs import NewJob, Request, Shape
from vramq.broker.store import Store
from vramq.broker.store.submissions import digest_of
from vramq.broker.text import count, printable, quoted
from vramq.service import control, kinds, payloads, policy_checks, selection
from vramq.service.models import MOST_JOBS, JobRequest, Principal, Staged, Submission

_LONGEST_NAME = 60
_LONGEST_KIND = 1000
_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)


def submit(
    store: Store, principal: Principal, requests: Sequence[JobRequest], request_id: str | None
) -> Submission:
    token = None if request_id is None else token_of(principal, request_id)
    # Two submissions of one person must not both pass max_queued_per_owner.
    with _locks[principal.name] if principal.is_restricted else contextlib.nullcontext():
        is_repeat = bool(token and store.submissions.is_committed(token))
        jobs, awaits_host = prepare(store, principal, requests, is_repeat=is_repeat)
        receipts = store.submissions.submit(jobs, token)
    if principal.is_verified and not is_repeat:
        owners = {r.id: job.shape.owner for r, job in zip(receipts, jobs, strict=True)}
        control.audit(store, principal, "submitted", owners)
    return Submission(receipts, awaits_host)


def token_of(principal: Principal, request_id: str) -> str:
    return digest_of(repr((principal.name, request_id)))


def stage(
    store: Store, principal: Principal, token: str, requests: Sequence[JobRequest], before: int
) -> Staged:
    if before < 0:
        raise InputError(f"chunks: {before} is negative. Give 0 with the first part.")
    jobs, awaits_host = prepare(store, principal, requests)
    chunks = store.submissions.stage(jobs, token, before)
    _check_staged(store, principal, token)
    return Staged(chunks, awaits_host)


def commit(store: Store, principal: Principal, token: str, chunks: int) -> None:
    with _locks[principal.name] if principal.is_restricted else contextlib.nullcontext():
        if store.submissions.is_committed(token):
            return
        owners = _check_staged(store, principal, token)
        if not owners:
            raise InputError("Nothing is staged under that request id. Submit the jobs again.")
        store.submissions.commit(token, chunks)
    for owner in owners.keys() - {principal.name} if principal.is_verified else ():
        store.audit.record(principal.name, f"submitted {count(owners[owner], 'job')} of {owner}")


def _check_staged(store: Store, principal: Principal, token: str) -> Counter[str]:
    owners = store.submissions.staged_by_owner(token)
    if owners.total() > MOST_JOBS:
        raise InputError(f"The submission has over {MOST_JOBS:,} jobs. Split it.")
    policy_checks.check_queued(store, store.cluster_state.policy(), principal, owners)
    return owners


def prepare(
    store: Store, principal: Principal, requests: Sequence[JobRequest], *, is_repeat: bool = False
) -> tuple[list[NewJob], bool]:
    """Returns the jobs, ready for the store, and the answer of `check_fit`."""
    # This read comes first, so that an outage is reported while nothing can have been queued.
    policy, known = store.cluster_state.policy_and_inventories()
    jobs = new_jobs(principal, _under_policy(policy, principal, requests))
    awaits_host = check_fit(policy, known, jobs)
    if not is_repeat:
        policy_checks.check_queued(store, policy, principal, (job.shape.owner for job in jobs))
    resolve = functools.cache(functools.partial(selection.dependencies, store))
    for position, job in enumerate(jobs):
        if (options := job.options).has_dependencies:
            needs = resolve(
                job.shape.owner, options.after, options.after_any, options.after_failure
            )
            jobs[position] = job._replace(dependencies=needs)
    return jobs, awaits_host


def _under_policy(
    policy: Policy, principal: Principal, requests: Sequence[JobRequest]
) -> Iterator[JobRequest]:
    applied: dict[int, Options] = {}
    for request in requests:
        if id(request.options) not in applied:
            applied[id(request.options)] = policy_checks.applied(policy, principal, request.options)
        options = applied[id(request.options)]
        if options is request.options:
            yield request
        else:
            spec = request.spec.model_copy(update={"time_s": options.time})
            yield request._replace(spec=spec, options=options)


def _uid_of(owner: str, principal: Principal) -> int:
    """Returns the uid under which a job will run in shared mode, if the caller may ask for that."""
    if not principal.may_use(owner):
        raise AccessError("In shared mode, jobs belong to whoever submits them. Leave out --owner.")
    problem = accounts.why_not_owner(owner, None, os.getuid())
    account = accounts.find(owner)
    if problem or not account:
        raise InputError(
            f"{quoted(owner)} cannot own a job, since {problem}. "
            "Submit it from a person's account, or as an admin name one with --owner."
        )
    return account.pw_uid


def new_jobs(principal: Principal, requests: Iterable[JobRequest]) -> list[NewJob]:
    """Derives the name, the owner and the kind of each job."""
    jobs = []
    uid_of = functools.cache(_uid_of)
    stored_payload = functools.cache(functools.partial(payloads.stored, principal))
    # The jobs of a large submission mostly share their options, and then share one shape too.
    known: dict[object, tuple[str, Shape]] = {}
    for spec, options, environment, snapshot, sources, params, origin, texts, script in requests:
        if spec.call:
            kind, name = spec.call.function, spec.call.function.partition(":")[2]
        else:
            kind, name = kinds.of(spec.command)
            name = spec.command[-1] if options.shell else name
        owner, place = options.owner or principal.name, spec.cwd
        if principal.is_verified:
            spec = spec.model_copy(update={"uid": uid_of(owner, principal)})
            # Sizes are learned by kind, and one person's jobs must not resize another's.
            place = f"{owner}: {place}"
        key = id(options), place, kind, name
        if key not in known:
            shape = Shape(
                owner=owner,
                kind=printable(f"{place}: {kind}", _LONGEST_KIND),
                request=Request.from_options(options),
            )
            known[key] = options.name or printable(name, _LONGEST_NAME) or "job", shape
        name, shape = known[key]
        blobs = environment, sources, snapshot, texts and [*map(stored_payload, texts)], script
        jobs.append(NewJob(spec, params, origin, name, options, shape, *blobs))
    return jobs


def check_fit(
    policy: Policy, known: Sequence[tuple[Inventory, Status]], jobs: Sequence[NewJob]
) -> bool:
    """Refuses a job that no known host could run. Returns True if one needs an offline host."""
    online = [inventory for inventory, status in known if status != "offline"]
    checked = set()
    awaits_host = False
    for job in jobs:
        if job.options.force or job.shape.text in checked:
            continue
        checked.add(job.shape.text)
        request = job.shape.request
        which = f"{job.origin}: " if job.origin else ""
        if problem := fit.why_over_cap(request, policy, online):
            raise InputError(f"{which}{problem}; --force queues it until the cap is raised.")
        if online and not fit.why_never(request, online):
            continue
        problem = fit.why_never(request, [inventory for inventory, _ in known]) if known else None
        if problem:
            raise InputError(f"{which}{problem}; --force queues it for a host that joins later.")
        awaits_host = True
    return awaits_host
