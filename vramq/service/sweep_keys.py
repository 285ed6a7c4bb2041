"""Compares a sweep's keys with those already stored, since a key like K#3 is only a position."""

import os
import re
from collections import defaultdict
from dataclasses import replace

from vramq.broker.errors import InputError
from vramq.broker.model.jobs import Owner
from vramq.broker.model.specs import NewJob
from vramq.broker.store import Store
from vramq.broker.text import printable, quoted

_NUMBERED = re.compile(r"(.*)#[0-9]+", re.DOTALL)
# So many jobs under one --key are a part of a large sweep, whose other keys need not be read.
_LARGE_SWEEP = 1000


def reconcile(store: Store, jobs: list[NewJob]) -> None:
    """Refuses a job whose key another trial has, and gives a row that moved its earlier key."""
    by_owner: dict[Owner, dict[int, str]] = defaultdict(dict)
    for position, job in enumerate(jobs):
        if job.options.key and job.params is not None and not job.spec.call:
            by_owner[Owner(job.shape.owner, job.uid)][position] = job.options.key
    for owner, keys in by_owner.items():
        ids = store.jobs.with_keys(owner, [*keys.values()])
        specs = store.jobs.specs([*ids.values()])
        for position, key in keys.items():
            spec = specs.get(ids.get(key, 0))
            if spec and spec.trial() != jobs[position].spec.trial():
                raise _taken(jobs[position], key, ids[key])
        if len(ids) < len(keys):
            _follow_moved_rows(store, owner, jobs, keys, {*ids})


def _follow_moved_rows(
    store: Store, owner: Owner, jobs: list[NewJob], keys: dict[int, str], known: set[str]
) -> None:
    """A row with a key of its own gets another number when the rows above it change."""
    stems = {key: stem for key in keys.values() if (stem := _stem(key)) is not None}
    distinct = {*stems.values()}
    if not distinct or (len(distinct) == 1 and len(stems) >= _LARGE_SWEEP):
        return
    stored = store.jobs.keys_starting(owner, os.path.commonprefix([*distinct]))  # noqa: RUF071
    unclaimed = {id: k for k, id in stored.items() if k not in stems and _stem(k) in distinct}
    earlier = defaultdict(list)
    for id, spec in store.jobs.specs([*unclaimed]).items():
        earlier[_stem(unclaimed[id]), spec.trial()].append(unclaimed[id])
    for position, key in keys.items():
        job = jobs[position]
        if key not in known and (found := earlier.get((stems.get(key), job.spec.trial()))):
            jobs[position] = job._replace(options=replace(job.options, key=found.pop()))


def _stem(key: str) -> str | None:
    match = _NUMBERED.fullmatch(key)
    return match[1] if match else None


def _taken(job: NewJob, key: str, id: int) -> InputError:
    params = " ".join(f"{name}={value}" for name, value in (job.params or {}).items())
    start = f"{job.origin}: the" if job.origin else "The"
    which = f" ({printable(params, 100)})" if params else ""
    return InputError(
        f"{start} key {quoted(key)} of this job{which} belongs to job {id}, which has other "
        "parameters, or another command, folder or --env. Add new jobs only at the end of the "
        "sweep, or submit just the new ones under another --key."
    )
