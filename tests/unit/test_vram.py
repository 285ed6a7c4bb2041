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


# Description: the MiB that members a, b and c hold and book on a card of 24000, what is held
# outside, and who must give way.
COLLISIONS = {
    "an overrun into free room": ({"a": (9000, 4000), "b": (0, 15000)}, 0, ""),
    "an overrun into a booking": ({"a": (9001, 4000), "b": (0, 15000)}, 0, "a"),
    "an overrun alone on its card": ({"a": (23000, 4000)}, 2000, ""),
    "an outsider takes the free room": ({"a": (9000, 4000), "b": (0, 15000)}, 500, "a"),
    "an outsider alone is to blame": ({"a": (4000, 4000), "b": (0, 15000)}, 9000, ""),
    "the larger of two is enough": (
        {"a": (5000, 4000), "b": (8000, 4000), "c": (0, 12000)},
        0,
        "b",
    ),
}


@pytest.mark.parametrize(("members", "outside", "expected"), COLLISIONS.values(), ids=COLLISIONS)
def test_who_gives_way(members, outside, expected):
    held = {ord(name): size for name, (size, _) in members.items() if size} | {9: outside}
    owners = {ord(name): name for name in members} | {9: OUTSIDER}
    booked = {name: size for name, (_, size) in members.items()}
    split = Account().settle(Sample(sum(held.values()), held, 0), owners, booked, 0)
    assert split.in_others_room(24000) == set(expected)
