"""Turns requests into jobs, checks them against the cluster, and queues them."""

import functools
from collections.abc import Sequence

from vramq.broker import fit
from vramq.broker.errors import InputError
from vramq.broker.specs import NewJob, Request, Shape
from vramq.broker.store import Store
from vramq.broker.text import printable
from vramq.service import kinds, selection
from vramq.service.models import JobRequest, Principal, Submission

_LONGEST_NAME = 60
_LONGEST_KIND = 1000


def submit(store: Store, principal: Principal, requests: Sequence[JobRequest]) -> Submission:
    jobs, awaits_host = prepare(store, principal, requests)
    return Submission(store.submissions.submit(jobs), awaits_host)


def prepare(
    store: Store, principal: Principal, requests: Sequence[JobRequest]
) -> tuple[list[NewJob], bool]:
    """Returns the jobs, ready for the store, and the answer of `check_fit`."""
    jobs = new_jobs(principal, requests)
    # This read comes first, so that an outage is reported while nothing can have been queued.
    awaits_host = check_fit(store, jobs)
    resolve = functools.cache(functools.partial(selection.dependencies, store))
    for position, job in enumerate(jobs):
        if job.options.after or job.options.after_any:
            needs = resolve(job.options.after, job.options.after_any, job.shape.owner)
            jobs[position] = job._replace(dependencies=needs)
    return jobs, awaits_host


def new_jobs(principal: Principal, requests: Sequence[JobRequest]) -> list[NewJob]:
    """Derives the name, the owner and the kind of each job."""
    jobs = []
    # The jobs of a large submission mostly share their options, and then share one shape too.
    known: dict[object, tuple[str, Shape]] = {}
    for spec, options, environment, snapshot, sources, params, origin in requests:
        if spec.call:
            kind, name = spec.call.function, spec.call.function.partition(":")[2]
        else:
            kind, name = kinds.of(spec.command)
            name = spec.command[-1] if options.shell else name
        key = id(options), spec.cwd, kind, name
        if key not in known:
            shape = Shape(
                owner=options.owner or principal.name,
                kind=printable(f"{spec.cwd}: {kind}", _LONGEST_KIND),
                request=Request.from_options(options),
            )
            known[key] = options.name or printable(name, _LONGEST_NAME) or "job", shape
        name, shape = known[key]
        jobs.append(
            NewJob(spec, params, origin, name, options, shape, environment, sources, snapshot)
        )
    return jobs


def check_fit(store: Store, jobs: Sequence[NewJob]) -> bool:
    """Refuses a job that no known host could run. Returns True if one needs an offline host."""
    known = store.hosts.inventories()
    online = [inventory for inventory, status in known if status != "offline"]
    policy = store.cluster_state.policy()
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
