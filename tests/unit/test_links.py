from itertools import combinations

import pytest

from tests.support.builders import cluster, host, ready
from vramq.broker.model.hosts import Link
from vramq.scheduler import planner


def linked(size, nvlinks=(), near=(), **fields):
    """Cards are far apart, unless a pair is `near` on PCIe or has NVLinks."""
    links = [
        Link(*pair, 10 if pair in near else 50, dict(nvlinks).get(pair, 0))
        for pair in combinations(range(size), 2)
    ]
    return host(cards=[24] * size, links=links, **fields)


BRIDGED = {(0, 2): 4, (1, 3): 4}
# Description: hosts, ready sets, and the cards that each job must get.
CASES = {
    "an NVLink beats a near pair": (
        [linked(3, {(0, 2): 1}, [(0, 1)])],
        [ready(1, gpus=2)],
        ["a0 a2"],
    ),
    "more NVLinks win": ([linked(3, {(0, 1): 1, (1, 2): 2})], [ready(1, gpus=2)], ["a1 a2"]),
    "then the PCIe tree decides": ([linked(4, near=[(1, 3)])], [ready(1, gpus=2)], ["a1 a3"]),
    "only free cards count": (
        [linked(4, BRIDGED, booked=[24])],
        [ready(1, gpus=2)],
        ["a1 a3"],
    ),
    "a host with an NVLink wins": (
        [linked(2), linked(4, BRIDGED, name="b")],
        [ready(1, gpus=2)],
        ["b0 b2"],
    ),
    "a job does not wait for a link": (
        [linked(4, BRIDGED, booked=[24, 24])],
        [ready(1, gpus=2)],
        ["a2 a3"],
    ),
    "a small job takes the unlinked card": ([linked(3, {(0, 1): 4})], [ready(1)], ["a2"]),
    "small jobs break up one pair, not two": ([linked(4, BRIDGED)], [ready(1, 2)], ["a0", "a2"]),
    "and so do shared ones": ([linked(4, BRIDGED)], [ready(1, 2, vram="4G")], ["a0", "a2"]),
    "a desktop does not change that": (
        [linked(4, BRIDGED, outside=[0, 0.2], booked=[24])],
        [ready(1)],
        ["a2"],
    ),
    "a host of many cards is planned too": (
        [linked(64, {(0, 9): 1})],
        [ready(1, gpus=2)],
        ["a0 a9"],
    ),
}


@pytest.mark.parametrize(("hosts", "sets", "expected"), CASES.values(), ids=CASES)
def test_cards_are_chosen_by_their_links(hosts, sets, expected):
    placements = planner.plan(cluster(hosts, sets)).placements
    members = [member for placement in placements for member in placement.members]
    assert [" ".join(booking.uuid for booking in m.bookings) for m in members] == expected
