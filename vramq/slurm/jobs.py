"""Finds jobs by Slurm's ids, and by the filters that squeue, sacct and scancel share."""

import os
import pwd
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vramq.broker.errors import InputError, UnknownJobError
from vramq.broker.model.jobs import JobRecord
from vramq.broker.text import quoted
from vramq.service import Service
from vramq.service.models import JobFilter, Selection
from vramq.slurm.flags import Flags, listed
from vramq.submission import sweeps

LABEL = "slurm."
"""The labels that hold what only Slurm's commands need begin with this."""
MOST_ARRAY_TASKS = 100_000
_ID = re.compile(r"([0-9]{1,15})(?:_([0-9]{1,9})|_\[([-0-9,:]+)(?:%[0-9]+)?\])?(\.\w+)?")


def is_id(word: str) -> bool:
    return bool(_ID.fullmatch(word))


def split_ids(words: Iterable[str]) -> list[str]:
    """Splits at the commas that are not inside an id like `12_[1,3]`."""
    return [id for word in words for id in re.findall(r"(?:\[[^\]]*\]|[^,\s])+", word)]


def label(job: JobRecord, name: str) -> str:
    return job.labels.get(LABEL + name, "")


def as_meant_here(ids: Iterable[str]) -> list[str]:
    """The first task of an array has the array's id. In that task, the id means only itself."""
    own, index = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    is_first = index and own == os.environ.get("SLURM_ARRAY_JOB_ID")
    return [f"{id}_{index}" if is_first and id == own else id for id in ids]


def array_index(job: JobRecord) -> int | None:
    index = (job.params or {}).get("index", "")
    is_task = label(job, "array") and job.first_id and index.isascii() and index.isdigit()
    return int(index) if is_task else None


class Found(NamedTuple):
    jobs: list[JobRecord]
    folded: dict[int, dict[int, int]]
    """As in `Listing`."""


def named(service: Service, words: Sequence[str], *, must_exist: bool = False) -> list[JobRecord]:
    """Returns the jobs of ids like `12`, `12_3` and `12_[4-9]`. An array's id means all tasks."""
    return find(service, words, must_exist=must_exist, fold=False).jobs


def find(service: Service, words: Sequence[str], *, must_exist: bool, fold: bool) -> Found:
    """With `fold`, one job stands for the waiting tasks of an array that is named whole."""
    matches = [_match(word) for word in words]
    firsts = {job.id: job for job in service.find([int(match[1]) for match in matches])}
    whole = {int(match[1]) for match in matches if not _indices(match)}
    indices: dict[int, set[int]] = {id: set() for id in firsts}
    for match in matches:
        indices.get(int(match[1]), set()).update(_indices(match))
    found, tasks = Found([], {}), dict[int, list[JobRecord]]()
    for id, first in firsts.items():
        tasks[id] = [first] if id in whole else []
        if id == first.first_id and array_index(first) is not None:
            only = None if id in whole else sorted(indices[id])
            wanted = JobFilter(owner=first.owner, group=first.group, indices=only)
            listing = service.list_jobs(wanted._replace(fold_waiting=fold and id in whole))
            tasks[id] = [job for job in listing.jobs if job.first_id == id]
            found.folded.update(listing.folded)
    for match in matches if must_exist else ():
        jobs, asked = tasks.get(int(match[1]), []), _indices(match)
        if not any(not asked or array_index(job) in asked for job in jobs):
            raise UnknownJobError(f"Invalid job id specified: {match[0]}. See `squeue` or `sacct`.")
    found.jobs.extend({job.id: job for jobs in tasks.values() for job in jobs}.values())
    return found


def matching(service: Service, wanted: JobFilter, flags: Flags) -> Found:
    """Has the queue apply what it can of the filters, and fold arrays unless --array is given."""
    users = {*map(user_name, listed(flags, "user"))}
    if "me" in flags and not users:
        wanted = wanted._replace(mine=True)
    elif len(users) == 1 and "me" not in flags:
        wanted = wanted._replace(owner=users.pop())
    if len(names := listed(flags, "name")) == 1 and not {"*", "?"}.intersection(names[0]):
        wanted = wanted._replace(name=names[0])
    listing = service.list_jobs(wanted._replace(fold_waiting="array" not in flags))
    # The jobs of vramq's own sweeps each have a line.
    own = {job.id for job in listing.jobs if array_index(job) is None} & listing.folded.keys()
    others = service.find([id for each in own for id in listing.folded.pop(each) if id != each])
    return Found([*listing.jobs, *others], listing.folded)


def _indices(match: re.Match[str]) -> Sequence[int]:
    return sweeps.parse_array(text)[0] if (text := match[2] or match[3]) else ()


def _match(word: str) -> re.Match[str]:
    if match := _ID.fullmatch(word):
        return match
    raise InputError(f"Invalid job id {quoted(word)}. Write it like 12, 12_3 or 12_[4-9].")


def user_name(user: str) -> str:
    """Accepts a login or a uid."""
    try:
        return pwd.getpwuid(int(user)).pw_name if user.isdecimal() else user
    except (KeyError, OverflowError):
        return user


def selection(jobs: Iterable[JobRecord]) -> Selection:
    return Selection([str(job.id) for job in jobs])
