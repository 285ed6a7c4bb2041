import pytest

from vramq.gpu_worker.agent.attribution import OUTSIDER, Account
from vramq.gpu_worker.agent.devices import Sample

OWNERS = {1: "job", 2: "job", 9: OUTSIDER}

# Description: steps of (second, used, MiB by pid, bookings), then the last outside and excess.
CASES = {
    "a job within its booking": ([(0, 3000, {1: 1000, 2: 2000}, {"job": 4000})], 0, 0),
    "a job beyond its booking": ([(0, 5000, {1: 3000, 2: 2000}, {"job": 4000})], 0, 1000),
    "an outsider beside a job yet to allocate": ([(0, 700, {9: 700}, {"job": 4000})], 700, 0),
    "a job on a card that it did not book": ([(0, 700, {1: 700}, {})], 700, 0),
    "memory of a job that just ended": (
        [(0, 4000, {1: 4000}, {"job": 4000}), (2, 4000, {}, {})],
        0,
        0,
    ),
    "memory that stays long after": (
        [(0, 4000, {1: 4000}, {"job": 4000}), (60, 4000, {}, {})],
        4000,
        0,
    ),
    "no figures: what is beyond the bookings": ([(0, 6000, {}, {"job": 4000})], 2000, 0),
    "no figures: what was there before": (
        [(0, 3000, {}, {}), (2, 5000, {}, {"job": 4000})],
        3000,
        0,
    ),
    "no figures: never more than is used": (
        [(0, 3000, {}, {}), (20, 1000, {}, {"job": 4000})],
        1000,
        0,
    ),
    "a brief dip in outside use": ([(0, 9000, {9: 9000}, {}), (8, 0, {}, {})], 9000, 0),
    "an outsider that has left": ([(0, 9000, {9: 9000}, {}), (11, 0, {}, {})], 0, 0),
    "pids of another namespace": ([(0, 4000, {77: 4000}, {"job": 4000})], 0, 0),
}


@pytest.mark.parametrize(("steps", "outside", "excess"), CASES.values(), ids=CASES)
def test_split(steps, outside, excess):
    account = Account()
    for second, used, processes, booked in steps:
        reading = account.settle(Sample(used, processes, 0), OWNERS, booked, second).reading
    assert (reading.outside_mb, reading.excess_mb) == (outside, excess)
