"""From what the host has and what the store wants, to the next operation on a member.

A first delivery, a duplicate and a recovery all take this one path.
"""

import enum

from broker.jobs import Member
from gpu_worker.spool import Found


class Operation(enum.Enum):
    START = "hand it to a supervisor"
    WATCH = "pass on its progress"
    STOP = "tell its supervisor to end it"
    RECORD = "store its exit status"
    RECORD_UNSTARTED = "store that it was stopped before it started"
    RECORD_LOST = "end what is left of it, and store that it was lost"
    CLEAN_UP = "remove its spool file"


def decide(found: Found, spool_id: str | None, member: Member | None) -> Operation:
    """`member` is the store's record, or None if it has none. Only HELD and FRESH depend on it."""
    match found:
        case Found.EXITED:
            return Operation.RECORD
        case Found.ORPHANED:
            return Operation.RECORD_LOST
        case Found.HELD:
            # Only a stored intent stops a job. A store that has lost writes must not end it.
            return Operation.STOP if member and member.stop else Operation.WATCH
        case Found.FRESH:
            if member is None:
                return Operation.CLEAN_UP
            if member.spool_id != spool_id or member.abandoned:
                return Operation.RECORD_LOST
            return Operation.RECORD_UNSTARTED if member.stop else Operation.START
