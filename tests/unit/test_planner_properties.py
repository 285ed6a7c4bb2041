"""Planning and explaining never raise, on any cluster. If one set makes them, it is skipped."""

import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import builders
from vramq.broker.model.attempts import Booking, Member
from vramq.broker.model.cluster_state import (
    ClusterState,
    Head,
    QueuePosition,
    ReadySet,
    Reservation,
)
from vramq.broker.model.placements import Running, Turn, amounts
from vramq.broker.model.policy import Policy
from vramq.broker.model.specs import Request, Shape
from vramq.broker.model.vram_sizes import Growth
from vramq.scheduler import explanations, forecast, planner, queue_pass
from vramq.views.reasons import sentences

NOW = 1e6
NAMES = "abc"
CARDS = st.sampled_from([f"{name}{index}" for name in NAMES for index in range(3)])
MIB = st.sampled_from([1, 512, 8 << 10, 16 << 10, 24 << 10, 80 << 10, 1 << 30])
SECONDS = st.sampled_from([1e-6, 60, 3600, 3650 * 86400])
OWNERS = st.sampled_from(["ada", "bo"])
POOLS = st.sampled_from([None, None, "pool"])
TURNS = st.builds(
    Turn,
    limit_s=st.none() | SECONDS,
    usual_s=SECONDS,
    ran_s=SECONDS,
    waited_s=SECONDS,
    cards=st.sampled_from([1e-4, 1]),
)


def rarely(strategy):
    return st.one_of(st.none(), st.none(), strategy)


@st.composite
def hosts(draw, name):
    sizes = draw(st.lists(st.sampled_from([0, 0.001, 8, 24, 24, 80]), max_size=3))
    host = builders.host(
        name,
        sizes,
        outside=draw(st.lists(st.sampled_from([0, 0, 7, 100]), max_size=3)),
        status=draw(st.sampled_from(["active"] * 4 + ["degraded", "offline"])),
        max_jobs=draw(st.sampled_from([1, 3, 64])),
    )
    cards = [c.model_copy(update={"exclusive": draw(st.booleans())}) for c in host.inventory.cards]
    host = replace(
        host,
        inventory=host.inventory.model_copy(update={"cards": cards}),
        drained=draw(st.dictionaries(CARDS | st.just("host"), st.just("repair"), max_size=1)),
    )
    for card in draw(st.lists(st.sampled_from(cards), max_size=4)) if cards else []:
        size_mb = min(draw(MIB), card.capacity_mb - host.booked_mb(card))
        if size_mb and host.booked.get("jobs", 0) < host.inventory.max_jobs:
            booking = Booking(uuid=card.uuid, index=card.index, vram_mb=size_mb)
            job, pool = 1000 * (NAMES.index(name) + 1) + len(host.running), draw(POOLS)
            running = Running(
                token=str(job),
                job=job,
                owner=draw(OWNERS),
                priority=draw(st.integers(1, 5)),
                amounts=amounts(Member(host=name, queue="", bookings=[booking])),
                vram_mb=size_mb,
                since=NOW - draw(SECONDS),
                ends_by=NOW + draw(SECONDS | st.just(math.inf)),
                estimate_s=draw(rarely(SECONDS)),
                preemptible=bool(pool) or draw(st.booleans()),
                stopping=draw(st.sampled_from([False, False, True])),
                one_per_card=pool,
                yields_to_equals=bool(pool),
                is_quick=draw(st.booleans()),
                turn=draw(rarely(TURNS)),
            )
            host = host.with_running(running)
    return host


COMMON = {
    "millicores": st.sampled_from([0, 0, 1000, 10**8]),
    "mem_mb": st.sampled_from([0, 0, 1 << 30]),
    "time_s": rarely(SECONDS),
    "resumable": rarely(st.just(True)),
    "requeues": rarely(st.just(True)),
    "model": rarely(st.just("gpt2")),
}
REQUESTS = st.one_of(
    st.builds(Request, vram_mb=rarely(MIB), pool=POOLS),
    st.builds(Request, gpus=st.integers(1, 3), auto=st.just(True), pool=POOLS, **COMMON),
    st.builds(Request, gpus=st.just(0), pool=POOLS, **COMMON),
    st.builds(
        Request,
        gpus=st.integers(1, 3),
        vram_mb=st.none() | MIB,
        nodes=rarely(st.integers(2, 3)),
        host=rarely(st.sampled_from(["a", "gone"])),
        gpu_type=rarely(st.sampled_from(["Card 24", "-", "H100"])),
        **COMMON,
    ),
    st.builds(Request, shard_layers=st.sampled_from([1, 6, 80]), model_size_mb=MIB, **COMMON),
)


@st.composite
def ready_sets(draw, number):
    request, heads = draw(REQUESTS), draw(st.integers(1, 3))
    since = NOW - draw(SECONDS)
    return ReadySet(
        id=str(number),
        priority=draw(st.integers(1, 5)),
        shape=Shape(owner=draw(OWNERS), kind="train", request=request),
        heads=[Head(10 * number + position, since) for position in range(1, heads + 1)],
        size=heads + draw(st.sampled_from([0, 0, 40])),
        learned_mb=draw(rarely(MIB)) if request.auto else None,
        growth=draw(rarely(st.builds(Growth, MIB, MIB))) if request.gpus else None,
        avoid=draw(rarely(CARDS)),
        run_time_s=draw(rarely(SECONDS)),
        deadline=draw(rarely(st.sampled_from([0.001, NOW + 60, 253402214400]))),
    )


@st.composite
def cluster_state(draw):
    reservation = st.builds(
        Reservation,
        job=st.sampled_from([1, 11, 999]),
        hosts=st.lists(st.sampled_from(NAMES), max_size=2),
        cards=st.lists(CARDS, max_size=2),
    )
    policy = st.builds(
        Policy,
        strategy=st.sampled_from(["auto", "auto", "first-fit", "best-fit", "worst-fit"]),
        order=st.sampled_from(["smart", "quick", "fifo"]),
        max_gpus_per_owner=rarely(st.sampled_from([0.01, 1, 2])),
        max_vram_per_owner=rarely(MIB),
    )
    return ClusterState(
        hosts=[draw(hosts(name)) for name in NAMES[: draw(st.integers(0, 3))]],
        ready_sets=[draw(ready_sets(number)) for number in range(draw(st.integers(1, 4)))],
        now=NOW,
        policy=draw(policy),
        reservations=draw(st.lists(reservation, max_size=1)),
        usual_run_s=draw(rarely(SECONDS)),
    )


def errors(cluster):
    yield from planner.plan(cluster).errors.values()
    found = [
        reason
        for turn in explanations.queue_head(cluster, planner.plan(cluster), 50)
        for reason in turn.reasons
    ]
    for ready in cluster.ready_sets:
        explanation = explanations.explain(cluster, ready.heads[0].id, ready, 0)
        found += explanation.reasons + explanation.obstacles
    yield from (AssertionError(text) for text in sentences(found) if "which is a bug" in text)


@settings(max_examples=4 * settings().max_examples)
@given(cluster_state())
def test_planning_and_explaining_never_raise_or_overbook(cluster):
    for error in filter(None, errors(cluster)):
        raise error
    for host in planner.plan(cluster).ledger.hosts.values():
        capacity = host.inventory.capacity()
        assert {key: n for key, n in host.booked.items() if n > capacity[key]} == {}


def test_a_retry_that_avoids_the_only_free_card_holds_up_no_lower_priority():
    cluster = [builders.host("a"), builders.busy_host(builders.running(9, {"b0": 24}), name="b")]
    retry = builders.ready(1, priority=4)._replace(avoid="a0")
    cluster = builders.cluster(cluster, [retry, builders.ready(2)], now=NOW)
    assert not any(errors(cluster))
    assert [placement.job for placement in planner.plan(cluster).placements] == [2]
    assert "a gpu0 is avoided for a while, since the job failed there." in sentences(
        explanations.explain(cluster, 1, retry, 0).obstacles
    )


def test_a_second_warm_process_with_no_card_left_is_explained():
    host = builders.busy_host(builders.running(9, {"a0": 2}, one_per_card="pool"))
    shape = Shape(owner="ada", kind="embed", request=Request(vram_mb=2048, pool="pool"))
    cluster = builders.cluster([host], [builders.ready(1)._replace(shape=shape)])
    [turn] = explanations.queue_head(cluster, planner.plan(cluster), 5)
    assert " ".join(sentences(turn.reasons)) == "a gpu0 already has a warm process of its function."


def test_a_card_of_no_size_is_left_out():
    host = builders.host(cards=(0, 24))
    plan = planner.plan(builders.cluster([host], [builders.ready(1, 2, 3)]))
    assert [p.members[0].bookings[0].index for p in plan.placements] == [1]
    assert host.inventory.broken == ["gpu0: it reports no VRAM"]


@pytest.mark.parametrize("faulty", [[2], [1, 4], [1, 2, 3, 4]])
def test_a_set_that_makes_planning_raise_is_skipped(monkeypatch, faulty):
    choose = queue_pass.choose_spots
    monkeypatch.setattr(
        queue_pass, "choose_spots", lambda r, *rest: 1 / 0 if r.model else choose(r, *rest)
    )
    sets = [builders.ready(n, vram="1G", model="x" if n in faulty else None) for n in range(1, 5)]
    cluster, sound = builders.cluster([builders.host()], sets), {1, 2, 3, 4} - {*faulty}
    plan = planner.plan(cluster)
    assert ({p.job for p in plan.placements}, [*plan.errors]) == (sound, [f"3:{n}" for n in faulty])
    turns = explanations.queue_head(cluster, planner.plan(cluster), 9)
    assert [
        turn.job for turn in turns if "ZeroDivisionError" in " ".join(sentences(turn.reasons))
    ] == faulty
    outlook = forecast.outlook_for(cluster, [QueuePosition(each.id, 0) for each in sets])
    assert {start.placement.job for start in outlook.starts.values()} == sound
