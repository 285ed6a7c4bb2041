"""Keeps one person from steering another's job by a slip. It is no login."""

from collections.abc import Iterable

from broker.errors import InputError
from broker.jobs import JobRecord
from broker.text import quoted


def check_owner(jobs: Iterable[JobRecord], owner: str) -> None:
    for job in jobs:
        if job.owner != owner:
            raise InputError(
                f"Job {job.id} belongs to {quoted(job.owner)}, so nothing was changed. "
                f"If you mean it, add --owner {quoted(job.owner)}."
            )
