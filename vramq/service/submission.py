"""Turns requests into jobs, checks them against the cluster, and queues them."""

import contextlib
import functools
import json
import os
import secrets
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from vramq.broker.config.options import Options
from vramq.broker.errors import AccessError, InputError
from vramq.broker.host import accounts
from vramq.broker.model import fit
from vramq.broker.model.hosts import Inventory, Status
from vramq.broker.model.jobs import Owner
from vramq.broker.model.policy import Policy
from vramq.broker.model.specs import NewJob, Request, Shape, Spec
from vramq.broker.store import Store
from vramq.broker.store.submissions import digest_of
from vramq.broker.text import count, printable, quoted
from vramq.service import call_data, changes, kinds, policy_checks, selection, sweep_keys
from vramq.service.models import MOST_JOBS, JobRequest, Principal, Staged, Submission

_LONGEST_NAME = 60
_LONGEST_KIND = 1000
_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
# The program was looked up on this PATH, so the job needs it too.
_HARMLESS = ("PATH", "LANG")
# VRAMQ_URL stays in personal mode, where every job runs under an account that can reach the Redis.
_PASSWORDS = ("VRAMQ_FLOWER_PASSWORD", "VRAMQ_SMTP_URL")


def submit(
    store: Store,
    principal: Principal,
    requests: Sequence[JobRequest],
    request_id: str | None,
    staged_chunks: int,
) -> Submission:
    if staged_chunks and (requests or staged_chunks < 0):
        raise InputError("Give either `requests`, or the number of `chunks` that were staged.")
    _check_uploads(requests)
    submission = id_of(principal, request_id or secrets.token_hex(16))
    # Two submissions of one person must not both pass max_queued_per_owner.
    with _locks[principal.name] if principal.is_restricted else contextlib.nullcontext():
        is_repeat = bool(request_id and store.submissions.is_committed(submission))
        jobs, awaits_host = prepare(store, principal, requests, is_repeat=is_repeat)
        staged = (
            _check_staged(store, principal, submission)
            if staged_chunks and not is_repeat
            else Counter()
        )
        if staged_chunks and not (staged or is_repeat):
            raise InputError("Nothing is staged under that request id. Submit the jobs again.")
        receipts = store.submissions.submit(jobs, submission, staged_chunks)
    if principal.is_verified and not is_repeat:
        owners = {r.id: job.shape.owner for r, job in zip(receipts, jobs, strict=True)}
        changes.audit(store, principal, "submitted", owners)
        for owner in staged.keys() - {principal.name}:
            store.audit.record(
                principal.name, f"submitted {count(staged[owner], 'job')} of {owner}"
            )
    return Submission(receipts, awaits_host)


def id_of(principal: Principal, request_id: str) -> str:
    return digest_of(repr((principal.name, principal.uid, request_id)))


def stage(
    store: Store,
    principal: Principal,
    submission: str,
    requests: Sequence[JobRequest],
    staged_chunks: int,
) -> Staged:
    if staged_chunks < 0:
        raise InputError(f"chunks: {staged_chunks} is negative. Give 0 with the first part.")
    _check_uploads(requests)
    jobs, awaits_host = prepare(store, principal, requests)
    chunks = store.submissions.stage(jobs, submission, staged_chunks)
    _check_staged(store, principal, submission)
    return Staged(chunks, awaits_host)


def _check_uploads(requests: Sequence[JobRequest]) -> None:
    if any(request.options.upload and not request.upload for request in requests):
        raise InputError(
            "A job has `upload`, but no folder was sent. Use `submit` or vramq.Client."
        )


def _check_staged(store: Store, principal: Principal, submission: str) -> Counter[str]:
    owners = store.submissions.staged_by_owner(submission)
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
    for_owners = without_submitters_secrets(store, principal, requests)
    jobs = new_jobs(principal, _under_policy(policy, principal, for_owners))
    sweep_keys.reconcile(store, jobs)
    awaits_host = check_fit(policy, known, jobs)
    if not is_repeat:
        policy_checks.check_queued(store, policy, principal, (job.shape.owner for job in jobs))
    resolve = functools.cache(functools.partial(selection.dependencies, store))
    for position, job in enumerate(jobs):
        if (options := job.options).has_dependencies:
            owner = Owner(job.shape.owner, job.uid)
            needs = resolve(
                owner, options.after, options.after_any, options.after_failure, options.after_start
            )
            jobs[position] = job._replace(dependencies=needs)
    return jobs, awaits_host


def _under_policy(
    policy: Policy, principal: Principal, requests: Iterable[JobRequest]
) -> Iterator[JobRequest]:
    applied: dict[int, Options] = {}
    for request in requests:
        if id(request.options) not in applied:
            applied[id(request.options)] = policy_checks.applied(
                policy, principal, request.options, runs_once=bool(request.spec.caller)
            )
        yield request._replace(options=applied[id(request.options)])


def _uid_of(owner: str, principal: Principal) -> int:
    """Returns the uid under which a job will run in shared mode, if the caller may ask for that."""
    if not principal.may_name(owner):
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
    """Derives the spec, the name, the owner and the kind of each job."""
    jobs = []
    uid_of = functools.cache(_uid_of)
    stored_payload = functools.cache(functools.partial(call_data.stored, principal))
    # The jobs of a large submission mostly share their options, and then share one shape too.
    known: dict[object, tuple[str, Shape]] = {}
    for request in requests:
        spec, options, environment, snapshot, sources, params, origin, texts, script, sent = request
        if spec.call:
            kind, name = spec.call.function, spec.call.function.partition(":")[2]
        else:
            kind, name = kinds.of(spec.command)
            name = spec.command[-1] if options.shell else name
        owner, place = options.owner or principal.name, spec.cwd
        uid = uid_of(owner, principal) if principal.is_verified else None
        if principal.is_verified:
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
        upload = stored_payload(sent) if sent and options.upload else None
        derived = Spec.of(spec, options), params, origin, name, options, shape
        jobs.append(NewJob(*derived, *blobs, upload, uid=uid))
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
        if problem := fit.why_over_cap(request, policy.for_owner(job.shape.owner), online):
            raise InputError(f"{which}{problem}; --force queues it until the cap is raised.")
        if online and not fit.why_never(request, online):
            continue
        problem = fit.why_never(request, [inventory for inventory, _ in known]) if known else None
        if problem and request.vram_mb and request.vram_mb == policy.default_vram:
            problem += " (without --vram, a job asks for the queue's default_vram)"
        if problem:
            raise InputError(f"{which}{problem}; --force queues it for a host that joins later.")
        awaits_host = True
    return awaits_host


def without_submitters_secrets(
    store: Store, principal: Principal, requests: Iterable[JobRequest]
) -> Iterator[JobRequest]:
    """Yields the requests, each with only the variables that its owner may see."""

    @functools.cache
    def passed_on(environment: str) -> str:
        variables = json.loads(environment)
        # A caller who has the password of a shared queue's Redis is not verified.
        if principal.is_verified or store.mode.is_shared():
            names = [name for name in variables if name in _HARMLESS]
        else:
            names = [name for name in variables if name.upper() not in _PASSWORDS]
        return json.dumps({name: variables[name] for name in names})

    for request in requests:
        if request.environment and request.options.owner not in (None, principal.name):
            yield request._replace(environment=passed_on(request.environment))
        else:
            yield request
