"""Whether a job joins others on a card: in one plan, and over time in the simulator."""

from dataclasses import replace

import pytest

from tests.support.builders import cluster, host, ready, running
from vramq.broker.model.cluster_state import QueuePosition
from vramq.broker.model.hosts import Host, OwnerReservation
from vramq.broker.model.specs import Request
from vramq.scheduler import explanations, forecast
from vramq.scheduler.planner import plan
from vramq.scheduler.simulator import report, workload
from vramq.scheduler.simulator.engine import Simulation
from vramq.scheduler.simulator.workload import Task
from vramq.views.reasons import sentences

NOW, HOUR = 1000, 3600


def there(percent, card="a0", job=9, gib=4, since=NOW - 60, **fields):
    return running(job, {card: gib}, busy_percent=percent, since=since, **fields)


def new(percent, *ids, vram="4G", **options):
    return ready(*ids or [1], vram=vram, since=NOW, **options)._replace(busy_percent=percent)


def lab(jobs, sets, cards=1, reads=0, **fields):
    found = host(cards=[24] * cards, busy=[reads] * cards)
    for each in jobs:
        found = found.with_running(each)
    return cluster([found], sets, now=NOW, **fields)


def outcome(state):
    """Returns the cards of the jobs that start, and the objections to the others."""
    result = plan(state)
    assert not result.errors
    cards = [each.members[0].bookings[0].index for each in result.placements]
    return cards + [each.objection for some in result.unshared.values() for each in some]


LONG = {"usual_s": 100 * HOUR}
# Description: the cluster, and the outcome.
CASES = {
    "light jobs share": (lab([there(15)], [new(15)]), [0]),
    "up to a full card": (lab([there(15)], [new(40, 1, 2, 3, 4, took=HOUR)]), [0, 0, "watched"]),
    "one at a time, until their kind has had a whole run": (
        lab([there(15)], [new(15, 1, 2)]),
        [0, "watched"],
    ),
    "jobs that have started may be taken past it": (
        lab([there(45, since=0), there(45, job=8, since=0)], [new(15, took=HOUR)]),
        [0],
    ),
    "busy jobs take turns": (lab([there(100)], [new(100)]), ["slower"]),
    "a saturated card is full, whatever its jobs count as": (
        lab([there(10)], [new(100)], reads=99),
        ["slower"],
    ),
    "a card that reports nothing goes by VRAM": (
        cluster([Host(host().inventory).with_running(there(None))], [new(None)], now=NOW),
        [0],
    ),
    "a new kind is watched": (lab([there(None)], [new(5)]), ["watched"]),
    "also within one plan": (lab([], [new(None, 1, 2, 3)], cards=2), [0, 1, "watched", "watched"]),
    "but not for ever": (lab([there(None, since=0)], [new(5)]), [0]),
    "a job that is leaving does not count": (lab([there(100, stopping=True)], [new(100)]), [0]),
    "a much shorter job joins a full card": (lab([there(100, **LONG)], [new(100, took=60)]), [0]),
    "a more urgent job need not be much shorter": (
        lab([there(100, usual_s=1.5 * HOUR)], [new(100, took=HOUR, priority=4)]),
        [0],
    ),
    "which an equal one must be": (
        lab([there(100, usual_s=1.5 * HOUR)], [new(100, took=HOUR)]),
        ["slower"],
    ),
    "a job joins if the next free cards will go to others": (
        lab([there(100)], [new(100, took=HOUR), new(50, 2, vram=None, priority=4, time="9h")]),
        [0],
    ),
    "two jobs do not share to fill a tenth of a card": (lab([there(90)], [new(90)]), ["slower"]),
    "but a long queue does": (lab([there(90)], [new(90, 1, size=20, took=60)]), [0, "watched"]),
    "priority 5 is not slowed": (
        lab([there(100, priority=5, **LONG)], [new(100, took=60, priority=4)]),
        ["urgent"],
    ),
    "nor by a job that is not known": (lab([there(20, priority=5)], [new(None)]), ["urgent"]),
    "but shares what it leaves idle": (lab([there(20, priority=5)], [new(50)]), [0]),
    "a first run may need all of its limit": (
        lab([there(100, ends_by=100 * HOUR)], [new(100, took=60)]),
        ["late"],
    ),
    "unless its owner's jobs have needed only a part of theirs": (
        lab([there(100, **LONG)], [new(100, time="90s")], limit_ratios={"ada": 0.3}),
        [0],
    ),
    "a nearly idle job does not close its card": (
        lab([there(3, ends_by=24 * HOUR)], [new(100, took=60, time="1h")]),
        [0],
    ),
    "a new kind with a limit may join a light job": (
        lab([there(30, ends_by=24 * HOUR)], [new(None, time="1h")]),
        [0],
    ),
    "with nothing to go by, the more urgent job starts": (
        lab([there(100)], [new(None, priority=4)]),
        [0],
    ),
    "a job with no estimate may try to meet its deadline": (
        lab([there(100)], [new(None, due=NOW + 15)]),
        [0],
    ),
    "a job that has outlasted its kind may need all the time to its deadline": (
        lab([there(100, usual_s=30, since=0, deadline=3 * NOW)], [new(100, took=60)]),
        ["late"],
    ),
    "a limit with time to spare": (
        lab([there(100, ends_by=300 * HOUR, **LONG)], [new(100, took=60)]),
        [0],
    ),
    "one with too little": (
        lab([there(100, ends_by=150 * HOUR, **LONG)], [new(100, took=60)]),
        ["late"],
    ),
    "a limit that only ends a turn": (
        lab([there(100, ends_by=HOUR, runs_to_limit=True, **LONG)], [new(100, took=60)]),
        [0],
    ),
    "a neighbour's deadline": (
        lab([there(100, deadline=150 * HOUR, **LONG)], [new(100, took=60)]),
        ["late"],
    ),
    "its own limit": (lab([there(100, **LONG)], [new(100, took=60, time="90s")]), ["late_itself"]),
    "its own deadline, which waiting would miss": (
        lab([there(100, usual_s=HOUR)], [new(100, took=0.6 * HOUR, due=NOW + 1.3 * HOUR)]),
        [0],
    ),
    "the card that slows it least": (
        lab([there(90, **LONG), there(60, "a1", 8, gib=16, **LONG)], [new(60, took=60)], cards=2),
        [1],
    ),
    "every strategy keeps off a card where sharing does not pay": (
        lab([there(100)], [new(100)], cards=2, strategy="best-fit"),
        [1],
    ),
}


@pytest.mark.parametrize(("state", "expected"), CASES.values(), ids=CASES)
def test_plan(state, expected):
    assert outcome(state) == expected


def test_a_job_is_not_slowed_into_another_owners_period():
    state = lab([there(100, ends_by=300 * HOUR, **LONG)], [new(100, took=60, time="10m")])
    period = {"begin_at": 150_000 * HOUR, "until_at": 160_000 * HOUR}
    kept = OwnerReservation(owner="bob", cards=["a0"], made_by="root", **period)
    assert outcome(replace(state, hosts=[replace(state.hosts[0], reserved=[kept])])) == ["late"]


def test_nobody_is_preempted_for_a_card_that_the_job_would_not_share():
    victim = there(10, job=8, gib=18, priority=1, preemptible=True)
    assert not plan(lab([victim, there(100, priority=5)], [new(100)])).preemptions
    assert plan(lab([victim, there(10, priority=5)], [new(50)])).preemptions


def test_a_job_is_preempted_for_its_load_as_for_its_vram():
    victim = there(100, priority=1, preemptible=True, ends_by=HOUR)
    assert [each.job for each in plan(lab([victim], [new(100, priority=5)])).preemptions] == [9]
    unmeasured = victim._replace(busy_percent=None)
    assert not plan(lab([unmeasured], [new(100, priority=5)])).preemptions


def test_why_says_that_sharing_would_not_pay_and_when_the_card_is_free():
    state = lab([there(100, usual_s=HOUR, estimate_s=HOUR)], [new(100, took=HOUR)])
    found = explanations.explain(state, 1, state.ready_sets[0], 0)
    assert sentences(found.obstacles) == [
        "a gpu0 has the VRAM, but sharing it with job 9 would not pay: "
        "its load is 100%, and this job would add 100%."
    ]
    assert found.start.at == NOW - 60 + HOUR


def test_a_forecast_does_not_wait_for_a_measurement():
    state = lab([there(None)], [new(None, 1, 2)])
    second = QueuePosition("3:1", 1)
    assert forecast.outlook_for(state, [second]).starts[second].at == NOW


def replay(tasks, cards=4):
    simulation = Simulation(tasks, [workload.host("a", [81920] * cards)])
    simulation.run()
    return simulation


def sweep(number, percent, seconds=HOUR, **request):
    request = Request(vram_mb=8192, **request)
    return [Task(str(n), 0, seconds, request, gpu_busy=percent / 100) for n in range(number)]


def mean_in_waves(number, at_once, wave_s):
    return sum((n // at_once + 1) * wave_s for n in range(number)) / number


@pytest.mark.parametrize("time_s", [None, 1.2 * HOUR, 10 * HOUR])
@pytest.mark.parametrize("number", [10, 40, 200])
@pytest.mark.parametrize(("percent", "per_card", "margin"), [(100, 1, 1.01), (15, 10, 1.15)])
def test_a_sweep_shares_as_far_as_it_pays(percent, per_card, margin, number, time_s):
    simulation = replay(sweep(number, percent, time_s=time_s))
    slowdown = max(1, min(per_card, number / 4) * percent / 100)
    best_s = mean_in_waves(number, 4 * per_card, HOUR * slowdown)
    assert report.figures(simulation)["mean_completion_s"] <= margin * best_s
    runs = [job.runs[0] for job in simulation.jobs.values()]
    assert max(run.end_s - run.start_s for run in runs) <= (time_s or 2 * HOUR)


def test_a_kind_that_has_become_busier_is_measured_anew():
    light = sweep(1, 10)
    heavy = [replace(task, name=f"h{task.name}", submit_s=2 * HOUR) for task in sweep(20, 100)]
    runs = [job.runs[0] for job in replay(light + heavy, cards=1).jobs.values()]
    assert [round((run.end_s - run.start_s) / HOUR) for run in runs[-10:]] == [1] * 10


def test_time_lost_to_neighbours_counts_as_waiting():
    figures = report.figures(replay(sweep(2, 60, seconds=10_000), cards=1))
    assert figures["mean_wait_s"] == pytest.approx(2000, rel=0.01)


def test_a_short_job_joins_once_its_neighbour_has_proved_long():
    known, short = (
        Task(n, at, 60, Request(vram_mb=1024), gpu_busy=1) for n, at in [("a", 0), ("b", 150)]
    )
    long = Task("long", 100, 20_000, Request(vram_mb=2048), gpu_busy=1)
    assert replay([known, long, short], cards=1).jobs[3].ended_s < 600
