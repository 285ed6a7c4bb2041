"""Planning for jobs of several members, and for models."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.builders import busy_host, cluster, host, ready, request, running
from vramq.broker.model import fit
from vramq.scheduler.planner import plan

MODEL = {"shard_layers": 32, "model_size": "40G"}


def members(hosts, *sets, **fields):
    placements = plan(cluster(hosts, sets, **fields)).placements
    return {
        each.job: [(" ".join(b.uuid for b in m.bookings), m.layers) for m in each.members]
        for each in placements
    }


SHARDS = {
    "in proportion to free VRAM": (
        [host(cards=[24, 24, 24], booked=[0, 8, 16])],
        [("a0", (0, 16)), ("a1", (16, 27)), ("a2", (27, 32))],
    ),
    "on the fewest cards": ([host(cards=[24, 24, 48, 80])], [("a2", (0, 32))]),
    "on one host if it can": (
        [host("a", [40]), host("b", [16] * 3)],
        [("b0", (0, 11)), ("b1", (11, 22)), ("b2", (22, 32))],
    ),
    "else over hosts": ([host("a"), host("b")], [("a0", (0, 16)), ("b0", (16, 32))]),
    "or not at all": ([host("a"), host("b", booked=[8])], None),
}


@pytest.mark.parametrize(("hosts", "expected"), SHARDS.values(), ids=SHARDS)
def test_shards(hosts, expected):
    assert members(hosts, ready(1, **MODEL)).get(1) == expected


@given(
    free=st.lists(st.integers(1, 40), min_size=1, max_size=6),
    layers=st.integers(1, 80),
    gib=st.integers(1, 100),
)
def test_shards_cover_every_layer_once_and_fit_exactly_when_they_could(free, layers, gib):
    model, hosts = {"shard_layers": layers, "model_size": f"{gib}G"}, [host(cards=free)]
    placements = plan(cluster(hosts, [ready(1, **model)])).placements
    assert bool(placements) == (fit.why_never(request(**model), [hosts[0].inventory]) is None)
    for shards in (placement.members for placement in placements):
        assert [n for each in shards for n in range(*each.layers)] == list(range(layers))
        for each in shards:
            share_mb = len(range(*each.layers)) * (gib << 10) / layers
            assert (
                1024
                < share_mb + 1024
                <= each.bookings[0].vram_mb
                <= free[each.bookings[0].index] << 10
            )


def test_of_two_gangs_one_gets_all_and_the_other_nothing():
    found = members([host(name) for name in "abc"], ready(1, 2, nodes=2))
    assert found == {1: [("a0", None), ("b0", None)]}


def test_hosts_are_kept_for_a_gang_that_has_waited():
    hosts = [busy_host(running(9, {"a0": 24}, since=9000)), host("b")]
    sets = [ready(1, nodes=2), ready(2, since=9990)]
    assert members(hosts, *sets, now=10_000, usual_run_s=60) == {}


def test_a_gang_preempts_on_several_hosts():
    hosts = [
        busy_host(running(n, {f"{name}0": 24}, preemptible=n < 9), name=name)
        for n, name in enumerate("abc", 7)
    ]
    result = plan(cluster(hosts, [ready(1, nodes=2, priority=5)]))
    assert sorted(each.job for each in result.preemptions) == [7, 8]


def test_a_model_draws_jobs_to_its_hosts_but_does_not_make_them_wait():
    hosts = [host("a"), replace(host("b"), models=["distilbert/distilgpt2"])]
    assert members(hosts, ready(1, 2, model="DistilGPT2")) == {1: [("b0", None)], 2: [("a0", None)]}
