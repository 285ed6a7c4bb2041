from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.builders import cluster, host, ready
from vramq.broker.model import fit
from vramq.broker.model.vram_sizes import Growth
from vramq.scheduler import planner

THREE = [host(cards=[24, 24, 24], booked=[8, 16, 0])]
GROWN = Growth(vram_mb=24576, least_mb=5757)

# Description: strategy, hosts, ready sets, and the cards that each job must get.
CASES = {
    "first-fit takes the first": ("first-fit", THREE, [ready(1, vram="4G")], {1: "a0"}),
    "best-fit takes the tightest": ("best-fit", THREE, [ready(1, vram="4G")], {1: "a1"}),
    "worst-fit takes the roomiest": (
        "worst-fit",
        [host(cards=[24, 24, 80], booked=[8, 0, 8])],
        [ready(1, vram="4G")],
        {1: "a2"},
    ),
    "auto stacks nothing while a card idles": (
        "auto",
        [host(cards=[24, 24])],
        [ready(1, 2, 3, 4, vram="4G")],
        {1: "a0", 2: "a1", 3: "a0", 4: "a1"},
    ),
    "auto packs once idle cards are scarce": (
        "auto",
        [host(cards=[24] * 4, booked=[24, 24, 8])],
        [ready(1, vram="4G")],
        {1: "a2"},
    ),
    "best-fit strands no VRAM for want of cores": (
        "best-fit",
        [
            replace(
                host(name, [24, 24], millicores=cores),
                booked={f"{name}0": 24576, "millicores": 8000},
            )
            for name, cores in (("a", 16000), ("b", 32000))
        ],
        [ready(1, vram="4G", cpus=8)],
        {1: "b1"},
    ),
    "auto packs to keep a whole card for the queue": (
        "auto",
        [host(cards=[24, 24])],
        [ready(1, 2, vram="4G"), ready(3)],
        {1: "a0", 2: "a0", 3: "a1"},
    ),
    "auto does not pack for a job that could not use the room": (
        "auto",
        [host(cards=[24, 24])],
        [ready(1, 2, vram="4G"), ready(3, vram="80G")],
        {1: "a0", 2: "a1"},
    ),
    "auto does not pack for a queue that waits on the job cap": (
        "auto",
        [host(cards=[24, 24], max_jobs=2)],
        [ready(1, 2, 3, vram="4G")],
        {1: "a0", 2: "a1"},
    ),
    "auto spares the large card": ("auto", [host(cards=[80, 24])], [ready(1)], {1: "a1"}),
    "auto spares the empty host": (
        "auto",
        [host("a", [24, 24]), host("b", [24, 24], booked=[24])],
        [ready(1)],
        {1: "b1"},
    ),
    "auto spares a saturated card": (
        "auto",
        [host(cards=[24, 24], booked=[4, 12], busy=[98, 30])],
        [ready(1, vram="4G")],
        {1: "a1"},
    ),
    "also when it packs": (
        "auto",
        [host(cards=[24, 24], booked=[12, 4], busy=[98, 30])],
        [ready(1, vram="4G"), ready(2)],
        {1: "a1"},
    ),
    "a kind not yet measured gets whole cards": (
        "auto",
        [host()],
        [ready(1, 2, vram="auto")],
        {1: "a0"},
    ),
    "a learned size goes where it fits": (
        "auto",
        [host(cards=[16, 24])],
        [ready(1, vram="auto")._replace(learned_mb=23000)],
        {1: "a1"},
    ),
    "a size learned on a card that is gone does not strand a job": (
        "auto",
        [host()],
        [ready(1, vram="auto")._replace(learned_mb=70000)],
        {1: "a0"},
    ),
    "a retry waits for another card than the one it failed on": (
        "auto",
        [host(cards=[24, 24], booked=[0, 24])],
        [ready(1)._replace(avoid="a0")],
        {},
    ),
    "unless there is no other": ("auto", [host()], [ready(1)._replace(avoid="a0")], {1: "a0"}),
    "priority goes first": (
        "auto",
        [host()],
        [ready(1, vram="16G"), ready(2, vram="16G", priority=5)],
        {2: "a0"},
    ),
    "among like jobs, the oldest goes first": (
        "auto",
        [host()],
        [ready(1, 4, vram="8G"), ready(2, 3, vram="8G")],
        {1: "a0", 2: "a0", 3: "a0"},
    ),
    "a job that does not fit hides none that does": (
        "auto",
        [host(booked=[8])],
        [ready(1, vram="20G", priority=5, size=100_000), ready(2, vram="4G", priority=1)],
        {2: "a0"},
    ),
    "a whole card is never shared": (
        "auto",
        [host()],
        [ready(1, priority=4), ready(2, vram="1M")],
        {1: "a0"},
    ),
    "a whole-card job puts up with a desktop": (
        "auto",
        [host(outside=[0.3])],
        [ready(1)],
        {1: "a0"},
    ),
    "as does one that asks for nearly all": (
        "auto",
        [host(outside=[0.3])],
        [ready(1, vram="23.9G")],
        {1: "a0"},
    ),
    "an `auto` job is measured beside an outsider": (
        "auto",
        [host(cards=[24, 24], outside=[13, 6])],
        [ready(1, 2, vram="auto")],
        {1: "a1"},
    ),
    "after running out it gets a whole card": (
        "auto",
        [host()],
        [ready(1, 2, vram="auto")._replace(learned_mb=5000, growth=GROWN)],
        {1: "a0"},
    ),
    "unless a larger peak has been measured since": (
        "auto",
        [host()],
        [ready(1, 2, vram="auto")._replace(learned_mb=7000, growth=GROWN)],
        {1: "a0", 2: "a0"},
    ),
    "a whole-card job does not put up with a notebook": (
        "auto",
        [host(outside=[1.5])],
        [ready(1)],
        {},
    ),
    "outside use is not free": ("auto", [host(outside=[17])], [ready(1, vram="8G")], {}),
    "several GPUs are of one model": (
        "first-fit",
        [host(cards=[24, 80, 24])],
        [ready(1, gpus=2, vram="8G")],
        {1: "a0 a2"},
    ),
    "several GPUs are on one host": ("auto", [host("a"), host("b")], [ready(1, gpus=2)], {}),
    "cores are booked": ("auto", [host()], [ready(1, 2, vram="1G", cpus=9)], {1: "a0"}),
    "RAM is booked": ("auto", [host()], [ready(1, 2, vram="1G", mem="40G")], {1: "a0"}),
    "a CPU-only job counts one core": (
        "auto",
        [host(millicores=2000)],
        [ready(1, 2, 3, gpus=0)],
        {1: "", 2: ""},
    ),
    "a host with full RAM gets nothing": ("auto", [host(ram=91)], [ready(1)], {}),
    "nor does a degraded one": ("auto", [host(status="degraded")], [ready(1)], {}),
    "constraints choose the host": (
        "auto",
        [host("a"), host("b", [("A100", 80)]), host("c", capabilities={"k": "v"}), host("d")],
        [ready(1, host="d"), ready(2, require="k=v"), ready(3, gpu_type="A100")],
        {1: "d0", 2: "c0", 3: "b0"},
    ),
}


def plan(hosts, sets, strategy):
    return planner.plan(cluster(hosts, sets, strategy))


def cards_by_job(result):
    return {
        placement.job: " ".join(booking.uuid for booking in placement.members[0].bookings)
        for placement in result.placements
    }


@pytest.mark.parametrize(("strategy", "hosts", "sets", "expected"), CASES.values(), ids=CASES)
def test_plan(strategy, hosts, sets, expected):
    assert cards_by_job(plan(hosts, sets, strategy)) == expected


def test_bookings_count_while_the_card_still_reads_empty():
    result = plan([host(cards=[46068 / 1024])], [ready(*range(1, 25), vram=2000)], "auto")
    assert len(result.placements) == 23


def test_a_lower_priority_does_not_pass_jobs_beyond_the_heads():
    sets = [ready(1, 2, vram="1G", priority=5, size=100), ready(3, vram="1G")]
    result = plan([host()], sets, "auto")
    assert (list(cards_by_job(result)), result.partial) == ([1, 2], True)


def test_a_multi_gpu_job_goes_to_the_queue_of_its_first_card():
    [placement] = plan([host(cards=[24] * 3, booked=[24])], [ready(1, gpus=2)], "auto").placements
    assert placement.members[0].queue == "gpu1@a"


@given(
    cards=st.lists(st.lists(st.sampled_from([16, 24, 80]), max_size=4), min_size=1, max_size=3),
    jobs=st.lists(
        st.tuples(st.integers(0, 3), st.none() | st.integers(1, 40), st.integers(1, 5)), max_size=25
    ),
    strategy=st.sampled_from(["auto", "first-fit", "best-fit", "worst-fit"]),
)
def test_no_card_is_overbooked_and_no_job_that_fits_is_left(cards, jobs, strategy):
    hosts = [host(name, sizes) for name, sizes in zip("abc", cards, strict=False)]
    sets = [
        ready(id, gpus=gpus, vram=f"{gib}G" if gib and gpus else None, priority=priority)
        for id, (gpus, gib, priority) in enumerate(jobs)
    ]
    result = plan(hosts, sets, strategy)
    assert result.placements == plan(hosts[::-1], sets[::-1], strategy).placements

    booked = Counter()
    for placement in result.placements:
        bookings = placement.members[0].bookings
        assert len({booking.uuid for booking in bookings}) == jobs[placement.job][0]
        booked += {booking.uuid: booking.vram_mb for booking in bookings}
    left = [each.shape.request for each in sets if each.heads[0].id not in cards_by_job(result)]
    for after in result.ledger.hosts.values():
        assert all(booked[card.uuid] <= card.capacity_mb for card in after.inventory.cards)
        for request in left:
            roomy = [c for c in after.inventory.cards if fit.card_has_room(request, after, c)]
            assert not (fit.host_has_room(request, after) and fit.card_groups(request, roomy))
