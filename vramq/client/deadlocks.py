"""Inside a job: tells the scheduler which jobs it waits for, and warns if that is a deadlock."""

import os
import time
import warnings
from collections.abc import Callable, Collection
from weakref import WeakKeyDictionary

from broker.store import Store, waits

# Shorter waits are not worth a write.
_FIRST_NOTE_S = 1
_CHECK_INTERVAL_S = 1
# A waiting client comes by at least every two seconds. After a longer gap, its job was working.
_LONGEST_GAP_S = 4
_MOST_IDS = 20

Warn = Callable[[str], None]


class _Wait:
    """This process's current wait on one store, which its threads share."""

    def __init__(self) -> None:
        self.seen_at = time.monotonic()
        self.note_at = self.check_at = self.seen_at + _FIRST_NOTE_S
        self.ids: set[int] = set()
        self.cause: str | None = None


_waits: WeakKeyDictionary[Store, _Wait] = WeakKeyDictionary()


def is_inside_a_job() -> bool:
    return "VRAMQ_TOKEN" in os.environ


def note_wait(store: Store, ids: Collection[int], warn: Warn | None = None) -> str | None:
    """Call this again and again while waiting for the jobs. It does nothing outside a job.

    If the wait is a deadlock, it warns once, and returns the cause.
    """
    if not (ids and is_inside_a_job()):
        return None
    now, wait = time.monotonic(), _waits.get(store)
    if wait is None or now - wait.seen_at > _LONGEST_GAP_S:
        wait = _waits[store] = _Wait()
    wait.seen_at = now
    wait.ids |= {min(ids), max(ids)} if len(ids) > _MOST_IDS else set(ids)
    if now >= wait.note_at:
        awaited, wait.ids, wait.note_at = wait.ids, set(), now + waits.REPEAT_S
        store.waits.note(os.environ["VRAMQ_TOKEN"], sorted(awaited)[-_MOST_IDS:])
    if now >= wait.check_at:
        wait.check_at, deadlock = now + _CHECK_INTERVAL_S, store.waits.deadlock()
        cause = deadlock.describe() if deadlock and any(map(deadlock.involves, ids)) else None
        if cause and not wait.cause:
            (warn or _warn)(cause)
        wait.cause = cause
    return wait.cause


def current_cause(store: Store) -> str | None:
    """The deadlock that `note_wait` has just found, if any."""
    wait = _waits.get(store)
    return wait.cause if wait and time.monotonic() - wait.seen_at <= _LONGEST_GAP_S else None


def _warn(cause: str) -> None:
    warnings.warn(cause, RuntimeWarning, stacklevel=1)
