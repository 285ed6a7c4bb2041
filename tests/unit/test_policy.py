"""Order, reservations, fair share, deadlines and preemption, as tables."""

import pytest

from tests.support.builders import busy_host, cluster, host, ready, running
from vramq.broker.model.cluster_state import QueuePosition, Reservation, Starts
from vramq.scheduler import explanations, forecast
from vramq.scheduler.planner import plan
from vramq.views.reasons import sentences

HOUR, DAY = 3600, 86400

# Description: the sets that compete for one card, what else holds, and the job that gets it.
ORDER = {
    "priority beats size": ([ready(1, time="1m"), ready(2, time="9d", priority=4)], {}, 2),
    "short before long": ([ready(1, time="9h"), ready(2, time="1h")], {}, 2),
    "small before large": ([ready(1, vram="20G"), ready(2, vram="13G")], {}, 2),
    "by like jobs' run times": ([ready(1, took=9 * HOUR), ready(2, took=HOUR)], {}, 2),
    "waiting raises a job": (
        [ready(1, time="9h"), ready(2, time="1h", since=20 * DAY)],
        {"now": 20 * DAY},
        1,
    ),
    "but never above a higher priority": (
        [ready(1), ready(2, priority=4, since=900 * DAY)],
        {"now": 900 * DAY},
        2,
    ),
    "fifo": ([ready(1, time="9h"), ready(2, time="1h")], {"policy": {"order": "fifo"}}, 1),
    "a flood buries nobody": (
        [ready(1, size=10_000, took=1), ready(20_000, time="1h", owner="bo")],
        {"starts": {"ada": Starts(40)}},
        20_000,
    ),
    "a deadline at risk moves up": (
        [ready(1, time="1h"), ready(2, time="2h", due=2.5 * HOUR)],
        {},
        2,
    ),
    "a distant one does not": ([ready(1, time="1h"), ready(2, time="2h", due=9 * DAY)], {}, 1),
    "one that cannot make it spoils no other's chance": (
        [ready(1, time="2h", due=HOUR), ready(2, time="1h", due=1.5 * HOUR)],
        {},
        2,
    ),
    "the nearest deadline first": (
        [ready(1, time="1h", due=3 * HOUR), ready(2, time="2h", due=2.5 * HOUR)],
        {},
        2,
    ),
}


def placed(result):
    return [placement.job for placement in result.placements]


@pytest.mark.parametrize(("sets", "fields", "winner"), ORDER.values(), ids=ORDER)
def test_order(sets, fields, winner):
    assert placed(plan(cluster([host()], sets, **fields))) == [winner]


def test_owners_with_like_jobs_take_turns():
    sets = [ready(1, 2, 3, 4), ready(5, 6, 7, 8, owner="bo")]
    assert placed(plan(cluster([host(cards=[24] * 4)], sets))) == [1, 5, 2, 6]


@pytest.mark.parametrize("cap", [{"max_gpus_per_owner": 1.5}, {"max_vram_per_owner": 36 << 10}])
def test_a_cap_counts_running_and_newly_placed_jobs_and_only_that_owners(cap):
    hosts = [busy_host(running(9, {"a0": 12}), cards=[24] * 4)]
    sets = [ready(1, 2, 3, vram="12G"), ready(4, owner="bo")]
    result = plan(cluster(hosts, sets, policy=cap))
    assert (sorted(placed(result)), list(result.capped)) == ([1, 2, 4], ["3:1"])


# A job for both cards has waited ten hours, and a smaller one has just come.
# Description: the job on the first card, the smaller one's options, and whether it may start.
RESERVING = {
    "with no limits, nothing passes": ({}, {}, False),
    "nor does a limit help when the wait is unknown": ({}, {"time": "1m"}, False),
    "what ends in time is backfilled": ({"ends_by": 12 * HOUR}, {"time": "1h"}, True),
    "what does not, waits": ({"ends_by": 12 * HOUR}, {"time": "3h"}, False),
    "a guess is not enough to backfill": ({"ends_by": 12 * HOUR}, {"took": 60}, False),
    "a higher priority passes": ({}, {"priority": 4}, True),
    "nothing idles beside a job that was there first": ({"since": -DAY}, {}, True),
}


@pytest.mark.parametrize(("blocker", "options", "starts"), RESERVING.values(), ids=RESERVING)
def test_reserving(blocker, options, starts):
    hosts = [busy_host(running(9, {"a0": 24}, **{"since": 9 * HOUR} | blocker), cards=[24, 24])]
    sets = [ready(1, gpus=2), ready(2, since=10 * HOUR, **options)]
    assert placed(plan(cluster(hosts, sets, now=10 * HOUR, usual_run_s=HOUR))) == [2] * starts


def test_a_young_job_gets_no_reservation_and_an_old_reservation_stays_put():
    hosts = [busy_host(running(9, {f"{n}0": 24}), name=n, cards=[24, 24]) for n in "ab"]
    sets = [ready(1, gpus=2), ready(2, 3)]
    assert placed(plan(cluster(hosts, sets, now=60, usual_run_s=HOUR))) == [2, 3]
    kept = [Reservation(job=1, hosts=["b"], cards=["b0", "b1"], overdue=True)]
    result = plan(cluster(hosts, sets, now=60, usual_run_s=HOUR, reservations=kept))
    assert ([p.members[0].host for p in result.placements], result.reservations) == (["a"], kept)


def yielding(job, gib, **fields):
    return running(job, {"a0": gib}, preemptible=True, **fields)


# Description: the jobs on one card, the GiB that a job of priority 4 needs, and its victims.
PREEMPTION = {
    "the fewest": ([yielding(1, 4), yielding(2, 4), yielding(3, 16)], 8, [3]),
    "as many as it takes": ([yielding(1, 8), yielding(2, 8), running(3, {"a0": 8})], 16, [1, 2]),
    "the least urgent": ([yielding(1, 12), yielding(2, 12, priority=1)], 12, [2]),
    "the youngest": ([yielding(1, 12, since=5), yielding(2, 12)], 12, [1]),
    "none if that would not do": ([yielding(1, 8), running(2, {"a0": 16})], 16, []),
    "none of its own priority": ([yielding(1, 24, priority=4)], 8, []),
    "no more while one is leaving": ([yielding(1, 12, stopping=True), yielding(2, 12)], 12, []),
}


@pytest.mark.parametrize(("jobs", "gib", "victims"), PREEMPTION.values(), ids=PREEMPTION)
def test_preemption(jobs, gib, victims):
    result = plan(cluster([busy_host(*jobs)], [ready(9, vram=f"{gib}G", priority=4)]))
    assert (sorted(each.job for each in result.preemptions), placed(result)) == (victims, [])


def test_room_that_is_being_freed_is_kept_from_smaller_jobs():
    hosts = [busy_host(yielding(1, 12, stopping=True))]
    assert placed(plan(cluster(hosts, [ready(2, priority=4), ready(3, vram="4G")]))) == []


def test_a_start_is_estimated_behind_the_jobs_ahead_even_beyond_the_heads():
    hosts = [busy_host(running(900, {"a0": 24}, ends_by=HOUR))]
    queue = ready(*range(1, 33), size=50, time="2h", took=600)
    last = QueuePosition(queue.id, 49)
    starts = forecast.outlook_for(cluster(hosts, [queue]), [last]).starts
    assert starts[last].at == HOUR + 49 * 600
    unknown = [busy_host(running(900, {"a0": 24}))]
    assert forecast.outlook_for(cluster(unknown, [queue]), [last]).starts == {}


@pytest.mark.parametrize(
    ("deadline", "starts"),
    [
        (HOUR - 1, {3: HOUR}),
        (HOUR + 60, {1: HOUR, 3: HOUR + 60}),
        (HOUR + 660, {1: HOUR, 2: HOUR + 600, 3: HOUR + 660}),
    ],
)
def test_a_job_is_expected_neither_to_start_nor_to_run_after_its_deadline(deadline, starts):
    hosts = [busy_host(running(900, {"a0": 24}, ends_by=HOUR))]
    dated = ready(1, 2, took=600, priority=4, due=deadline)
    state = cluster(hosts, [dated, ready(3, took=600)])
    found = forecast.outlook(state, lambda _: False).starts.values()
    assert {start.placement.job: start.at for start in found} == starts
    why = explanations.explain(state, 2, dated, 1)
    assert ("never to start" in " ".join(sentences(why.reasons))) == (2 not in starts)


def test_a_deadline_is_not_expected_to_pass_behind_a_job_whose_end_is_unknown():
    dated = ready(1, took=600, priority=4, due=DAY)
    state = cluster([busy_host(running(900, {"a0": 24}))], [dated])
    assert not forecast.outlook(state, lambda _: False).too_late


def test_room_is_expected_to_be_kept_only_while_its_job_can_meet_its_deadline():
    hosts = [busy_host(running(900, {"a0": 24}, ends_by=HOUR), cards=(24, 24))]
    state = cluster(hosts, [ready(1, gpus=2, time="25s", priority=4, due=45), ready(2, time="2h")])
    found = forecast.outlook(state, lambda _: False).starts.values()
    assert {start.placement.job: round(start.at) for start in found} == {2: 20}


def test_a_job_kept_off_a_free_card_is_told_for_whom():
    hosts = [busy_host(running(9, {"a0": 24}, since=9 * HOUR, ends_by=12 * HOUR), cards=[24, 24])]
    large, small = ready(1, gpus=2, time="1h"), ready(2, since=10 * HOUR)
    now = cluster(hosts, [large, small], now=10 * HOUR, usual_run_s=HOUR)
    found = explanations.explain(now, 2, small, 0)
    assert sentences(found.obstacles) == [
        "a has room, but is keeping some for job 1. A --time under 2h00m would let it in."
    ]
    assert (found.feasible, found.start.at) == (["a:0", "a:1"], 13 * HOUR)
    assert "Room on a is being kept for it." in sentences(
        explanations.explain(now, 1, large, 0).reasons
    )


def test_nobody_is_preempted_for_room_that_is_kept_for_another():
    jobs = [yielding(1, 24, priority=1, ends_by=60), running(2, {"a1": 24}, ends_by=70)]
    sets = [ready(3, gpus=2, priority=5), ready(4, time="1h", since=40), ready(5, gpus=0)]
    assert plan(cluster([busy_host(*jobs, cards=[24, 24])], sets, now=40)).preemptions == []


def test_a_job_stuck_on_one_host_does_not_use_up_the_reservation_of_another():
    hosts = [
        busy_host(running(8, {"a0": 80}), cards=[80]),
        busy_host(running(9, {"b0": 24}), name="b", cards=[24, 24]),
    ]
    sets = [ready(1, vram="70G"), ready(2, gpus=2), ready(3, since=5 * DAY)]
    result = plan(cluster(hosts, sets, now=5 * DAY))
    assert ([each.job for each in result.reservations], placed(result)) == ([1, 2], [])


def test_room_under_a_cap_is_kept_for_the_owners_urgent_job():
    hosts, cap = [busy_host(running(9, {"a0": 24}), cards=[24] * 8)], {"max_gpus_per_owner": 2}
    sets = [ready(1, gpus=2, priority=5), ready(2), ready(3, owner="bo")]
    assert placed(plan(cluster(hosts, sets, policy=cap, now=60))) == [3]


def test_a_cap_takes_the_card_on_which_the_job_counts_least():
    hosts, cap = [host(cards=[24, 80])], {"max_gpus_per_owner": 0.5}
    assert placed(plan(cluster(hosts, [ready(1, vram="20G")], policy=cap))) == [1]
