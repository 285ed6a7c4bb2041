"""Waits for jobs to change or to end."""

import math
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator

from vramq.broker.model.jobs import JobRecord
from vramq.broker.model.states import FINAL_STATES
from vramq.broker.store import Store
from vramq.broker.store.events import Cursor
from vramq.broker.store.waits import REPEAT_S
from vramq.broker.text import count

Warn = Callable[[str], None]
Pulse = Callable[[], None]
"""A wait calls this at least every few seconds. It may raise an error to end the wait."""

_MANY = 32
_BATCHING_S = 0.05
# A wait that is shorter than this is not reported to the scheduler, which saves a write.
_FIRST_NOTE_S = 1
_CHECK_INTERVAL_S = 1
# A waiter calls note_wait at least every two seconds. After this gap, a call starts a new wait.
_LONGEST_GAP_S = 4
_MOST_IDS = 20


class DeadlockWatch:
    """If the caller is itself a job, this tells the scheduler which jobs it waits for."""

    def __init__(self, store: Store, member_token: str | None) -> None:
        self._store = store
        self._token = member_token
        self._seen_at = self._note_at = self._check_at = -math.inf
        self._ids: set[int] = set()
        self._cause: str | None = None

    def note_wait(self, ids: Collection[int], warn: Warn | None = None) -> str | None:
        """Call this repeatedly during a wait. It returns any deadlock, and warns of it once."""
        if not (ids and self._token):
            return None
        now = time.monotonic()
        if now - self._seen_at > _LONGEST_GAP_S:
            self._note_at = self._check_at = now + _FIRST_NOTE_S
            self._ids = set()
            self._cause = None
        self._seen_at = now
        self._ids |= {min(ids), max(ids)} if len(ids) > _MOST_IDS else set(ids)
        if now >= self._note_at:
            awaited, self._ids = self._ids, set()
            self._note_at = now + REPEAT_S
            self._store.waits.note(self._token, sorted(awaited)[-_MOST_IDS:])
        if now >= self._check_at:
            self._check_at = now + _CHECK_INTERVAL_S
            deadlock = self._store.waits.deadlock()
            cause = deadlock.describe() if deadlock and any(map(deadlock.involves, ids)) else None
            if cause and not self._cause:
                (warn or warn_in_python)(cause)
            self._cause = cause
        return self._cause


def warn_in_python(cause: str) -> None:
    warnings.warn(cause, RuntimeWarning, stacklevel=1)


def watch(store: Store, pulse: Pulse) -> Iterator[list[int] | None]:
    cursor = store.events.cursor()
    yield None
    while True:
        pulse()
        changes = cursor.read()
        if changes is None:
            cursor = store.events.cursor()
        yield None if changes is None else [*changes]


def until_ended(
    store: Store,
    deadlocks: DeadlockWatch,
    ids: Iterable[int],
    timeout_s: float | None,
    warn: Warn | None,
    pulse: Pulse,
) -> Iterator[JobRecord]:
    deadline = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
    pending = set(ids)
    cursor: Cursor | None = None
    while pending:
        pulse()
        left = max(0, deadline - time.monotonic())
        if cursor and len(pending) > _MANY:
            # The pause lets many ended jobs be fetched together, which costs far less.
            time.sleep(min(left, _BATCHING_S))
        changes = cursor.read(left) if cursor and left else None
        # The cursor is made before the states are read, so that no change is missed.
        cursor = cursor or store.events.cursor()
        if changes is None:
            order = sorted(pending)
            changes = dict(zip(order, store.jobs.states(order), strict=True))
        candidates = [
            id for id in changes if id in pending and changes[id] in (*FINAL_STATES, None)
        ]
        ended = [job for job in store.jobs.get_all(candidates) if job.ended]
        deadlock = None if ended else deadlocks.note_wait(pending, warn)
        for job in sorted(ended, key=lambda job: job.finished_at or 0):
            pending.remove(job.id)
            yield job
        # The caller may have used up the time, so all jobs are read once more before a timeout.
        if pending and not left:
            raise timed_out(pending, timeout_s, deadlock)


def timed_out(
    pending: Collection[int], timeout_s: float | None, deadlock: str | None = None
) -> TimeoutError:
    which = f"Job {min(pending)}" if len(pending) == 1 else count(len(pending), "job")
    message = f"{which} did not end within {timeout_s:g} s, and will go on."
    return TimeoutError(f"{message} {deadlock}" if deadlock else message)
