"""Finds jobs by Slurm's ids, and by the filters that squeue, sacct and scancel share."""

import os
import pwd
import re
from collections.abc import Iterable, Sequence

from vramq.broker.errors import InputError, UnknownJobError
from vramq.broker.model.jobs import JobRecord
from vramq.broker.text import quoted
from vramq.service import Service
from vramq.service.models import Selection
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


def named(service: Service, words: Sequence[str], *, must_exist: bool = False) -> list[JobRecord]:
    """Returns the jobs of ids like `12`, `12_3` and `12_[4-9]`. An array's id means all tasks."""
    matches = [_match(word) for word in words]
    firsts = {job.id: job for job in service.find([int(match[1]) for match in matches])}
    arrays = {id: _tasks(service, job) for id, job in firsts.items() if id == job.first_id}
    found: dict[int, JobRecord] = {}
    for match in matches:
        id, indices = int(match[1]), match[2] or match[3]
        jobs = arrays.get(id) or ([firsts[id]] if id in firsts else [])
        if indices:
            wanted = set(sweeps.parse_array(indices)[0])
            jobs = [job for job in jobs if job.first_id == id and array_index(job) in wanted]
        if must_exist and not jobs:
            raise UnknownJobError(f"Invalid job id specified: {match[0]}. See `squeue` or `sacct`.")
        found |= {job.id: job for job in jobs}
    return [*found.values()]


def _match(word: str) -> re.Match[str]:
    if match := _ID.fullmatch(word):
        return match
    raise InputError(f"Invalid job id {quoted(word)}. Write it like 12, 12_3 or 12_[4-9].")


def _tasks(service: Service, first: JobRecord) -> list[JobRecord]:
    if array_index(first) is None:
        return []
    group = service.select(Selection(group=first.group, owner=first.owner))
    return [job for job in group if job.first_id == first.id]


def user_name(user: str) -> str:
    """Accepts a login or a uid."""
    try:
        return pwd.getpwuid(int(user)).pw_name if user.isdecimal() else user
    except (KeyError, OverflowError):
        return user


def selection(jobs: Iterable[JobRecord]) -> Selection:
    return Selection([str(job.id) for job in jobs])
