import pytest

from vramq.broker.model.attempts import Member
from vramq.gpu_worker.spool import Found, Operation, decide


def member(**fields):
    return Member(host="a", queue="gpu0@a", phase="claimed", **{"spool_id": "ours"} | fields)


CASES = {
    "first delivery": (Found.FRESH, member(), Operation.START),
    "stale delivery": (Found.FRESH, None, Operation.CLEAN_UP),
    "cancelled after the claim": (Found.FRESH, member(stop="x"), Operation.RECORD_UNSTARTED),
    "wiped spool": (Found.FRESH, member(spool_id="older"), Operation.RECORD_LOST),
    "wiped spool, cancelled": (Found.FRESH, member(spool_id="o", stop="x"), Operation.RECORD_LOST),
    "given up before it started": (Found.FRESH, member(abandoned=True), Operation.RECORD_LOST),
    "duplicate, or adoption": (Found.HELD, member(), Operation.WATCH),
    "may yet be adopted": (Found.HELD, member(abandoned=True), Operation.WATCH),
    "cancelled while running": (Found.HELD, member(stop="x"), Operation.STOP),
    "unknown to the store": (Found.HELD, None, Operation.WATCH),
    "ended": (Found.EXITED, None, Operation.RECORD),
    "supervisor killed": (Found.ORPHANED, member(), Operation.RECORD_LOST),
}


@pytest.mark.parametrize(("found", "wanted", "operation"), CASES.values(), ids=CASES)
def test_decide(found, wanted, operation):
    assert decide(found, "ours", wanted) is operation
