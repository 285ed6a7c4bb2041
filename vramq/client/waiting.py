"""Waits for jobs to end, through any outage of the broker."""

import math
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta

from broker.errors import OutageError
from broker.jobs import FINAL_STATES, JobRecord
from broker.store import Store
from broker.store.events import Cursor
from broker.text import count
from broker.units import parse_duration
from vramq.client import deadlocks

Timeout = float | str | timedelta | None
"""Seconds, or a duration."""

_RETRY_S = 0.5
_MANY, _BATCHING_S = 32, 0.05


def seconds(timeout: Timeout) -> float | None:
    if timeout is None or isinstance(timeout, int | float):
        return timeout
    return parse_duration(timeout)


def until_ended(
    store: Store,
    ids: Iterable[int],
    timeout: Timeout = None,
    warn: deadlocks.Warn | None = None,
) -> Iterator[JobRecord]:
    """Yields each job once, as it ends. `warn` hears of an outage, and of a deadlock."""
    timeout = seconds(timeout)
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    pending = set(ids)
    cursor: Cursor | None = None
    deadlock = None
    while pending:
        left = max(0, deadline - time.monotonic())
        try:
            if cursor and len(pending) > _MANY:
                # Ends are then fetched in batches, at a fraction of the cost.
                time.sleep(min(left, _BATCHING_S))
            changes = cursor.read(left) if cursor and left else None
            # Made before the states are read, so that no change falls between the two.
            cursor = cursor or store.events.cursor()
            if changes is None:
                order = sorted(pending)
                changes = dict(zip(order, store.jobs.states(order), strict=True))
            suspects = [
                id for id in changes if id in pending and changes[id] in (*FINAL_STATES, None)
            ]
            ended = [job for job in store.jobs.get_all(suspects) if job.ended]
            deadlock = None if ended else deadlocks.note_wait(store, pending, warn)
        except OutageError as error:
            if cursor and warn:
                warn(f"{error} Waiting on.")
            cursor, ended = None, []
            time.sleep(min(left, _RETRY_S))
        for job in sorted(ended, key=lambda job: job.finished_at or 0):
            pending.remove(job.id)
            yield job
        # Only after a last look at all of them, since the caller may have used up the time.
        if pending and not left:
            which = f"Job {min(pending)}" if len(pending) == 1 else count(len(pending), "job")
            message = f"{which} did not end within {timeout:g} s, and will go on."
            raise TimeoutError(f"{message} {deadlock}" if deadlock else message)
