"""On a long queue the planner sees few sets, and must decide as if it saw them all."""

import random
from dataclasses import replace

import pytest

from tests.support.builders import busy_host, cluster, host, ready, running
from vramq.broker.model.cluster_state import Estimates, Reservation
from vramq.broker.model.vram_sizes import Growth
from vramq.scheduler import planner, queue_index, queue_pass
from vramq.scheduler.queue_index import QueueIndex

NOW = 1e6


def indexed(sets):
    index = QueueIndex()
    for each in sets:
        index.put(each.id, each)
    return index


def plan_with(index, state):
    return planner.plan(*index.shortlist(replace(state, ready_sets=())))


def decisions(plan):
    placed = [
        (each.job, each.members[0].host, each.members[0].bookings) for each in plan.placements
    ]
    return placed, plan.preemptions, plan.errors


def random_set(rng, job):
    options = {
        "vram": rng.choice([None, "24G", rng.randrange(1000, 30_000), rng.randrange(1000, 9000)]),
        "gpus": rng.choice([1, 1, 1, 2]),
        "cpus": rng.choice([None, None, rng.randrange(1, 12)]),
        "time": f"{rng.randrange(60, 9000)}s" if rng.random() < 0.7 else None,
        "due": rng.choice([None] * 5 + [NOW + 10 ** rng.uniform(2, 7)]),
        "took": rng.choice([None, None, rng.randrange(1, 5000)]),
        "priority": rng.choice([3, 3, 3, 4]),
    }
    ids = range(job, job + rng.choice([1, 1, 1, 3]))
    return ready(*ids, owner=rng.choice(["ada", "bo"]), since=NOW - rng.uniform(0, 4e5), **options)


def random_host(rng, name):
    jobs = [
        running(
            9000 + 10 * ord(name) + card,
            {f"{name}{card}": rng.randrange(4, 23)},
            priority=rng.choice([2, 3]),
            ends_by=NOW + rng.randrange(100, 9000),
            preemptible=rng.random() < 0.15,
        )
        for card in range(4)
        if rng.random() < 0.7
    ]
    return busy_host(*jobs, name=name, cards=[23.6] * 4)


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(n, marks=pytest.mark.slow) for n in range(10, 40))]
)
def test_the_plan_is_the_one_for_the_whole_queue(seed):
    rng = random.Random(seed)
    hosts = [random_host(rng, name) for name in "ab"]
    sets = [random_set(rng, job) for job in range(1, 4000, 4)]
    policy = {"order": rng.choice(["smart", "fifo", "quick"])}
    policy["max_gpus_per_owner"] = rng.choice([None, 3])
    kept = [Reservation(job=rng.choice(sets).heads[0].id, hosts=["a"], cards=["a0"], overdue=True)]
    state = cluster(hosts, sets, "best-fit", policy, now=NOW, reservations=kept, may_reserve=False)
    index = indexed(sets)
    for _ in range(3):
        whole = planner.plan(state)
        assert decisions(plan_with(index, state)) == decisions(whole)
        started = {placement.ready_set for placement in whole.placements}
        for set_id in started:
            index.put(set_id, None)
        state = replace(state, ready_sets=[s for s in state.ready_sets if s.id not in started])


def test_a_plan_looks_at_few_sets_and_still_finds_the_one_that_fits():
    large = [ready(job, vram=9000 + job, time=f"{60 + job}s") for job in range(1, 5000)]
    state = cluster([host(booked=[20])], [], now=NOW)
    short, walks = indexed([*large, ready(5000, vram=3000, time="9d")]).shortlist(state)
    assert [each.job for each in planner.plan(short, walks).placements] == [5000]
    assert len(short.ready_sets) + sum(len(walk.visited) for walk in walks) < 10


def test_cards_are_reserved_for_an_overdue_job_at_the_back():
    small = [ready(job, vram=2000 + job, time="1m", since=NOW) for job in range(2, 500)]
    large = ready(1, vram=23_000, time="1d", since=NOW - 86400)
    card = busy_host(running(900, {"a0": 10}, since=NOW, ends_by=NOW + 30))
    state = cluster([card], [], now=NOW, usual_run_s=60)
    never = [
        ready(job, vram="100M", mem=9000_000 + job, time="1m", since=1) for job in range(600, 606)
    ]
    plan = plan_with(indexed([large, *small, *never]), state)
    assert ([each.job for each in plan.reservations], plan.placements) == ([1], [])


def test_later_rounds_follow_age_deadlines_and_what_is_learned():
    index = indexed(
        ready(job, vram="20G", time=f"{600 + job}s", since=NOW) for job in range(1, 200)
    )

    def first_at(now):
        state = cluster([host()], [], now=now, may_reserve=False)
        index.sort_some(state)
        return plan_with(index, state).placements[0]

    index.put("3:500", ready(500, vram="20G", time="1h", since=NOW, due=NOW + 864_000))
    index.put("3:501", ready(501, vram="20G", time="2h", since=NOW - 400_000))
    assert [first_at(NOW + days * 86400).job for days in (0, 9, 20)] == [1, 500, 500]
    index.put("3:500", None)
    assert first_at(NOW + 21 * 86400).job == 501

    auto = ready(502, vram="auto", priority=5)
    index.put(auto.id, auto)
    index.learn({queue_index._kind(auto): Estimates(None, 1000, 1000)})
    assert first_at(NOW + 21 * 86400).members[0].bookings[0].vram_mb == 1356


def test_a_faulty_set_in_the_middle_of_a_line_is_the_one_that_is_skipped(monkeypatch):
    members_for = queue_pass.members_for
    monkeypatch.setattr(
        queue_pass,
        "members_for",
        lambda r, spots: members_for(r, spots if r.vram_mb != 5203 else None),
    )
    index = indexed(ready(job, vram=5200 + job) for job in range(1, 200))
    plan = plan_with(index, cluster([host()], []))
    assert ([*plan.errors], [each.job for each in plan.placements]) == (["3:3"], [1, 2])


def test_a_grown_job_with_a_small_learned_size_is_not_hidden_by_larger_ones():
    grown = [
        ready(job, vram="auto")._replace(growth=Growth(24_000, 4000), learned_mb=size_mb)
        for job, size_mb in enumerate([20_000] * 150 + [5000], 1)
    ]
    plan = plan_with(indexed(grown), cluster([host(booked=[12])], []))
    assert [each.job for each in plan.placements] == [151]


def test_a_set_that_cannot_be_ranked_is_reported_and_holds_up_no_other():
    sets = [ready(job, vram=20_000 + job) for job in range(1, 200)]
    plan = plan_with(indexed([ready(300)._replace(ran_s="damaged"), *sets]), cluster([host()], []))
    assert ([*plan.errors], [each.job for each in plan.placements]) == (["3:300"], [1])
