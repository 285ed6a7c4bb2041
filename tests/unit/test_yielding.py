"""Resumable jobs, the quick lane and understated limits, over simulated time."""

from dataclasses import replace

import pytest

from tests.support.builders import cluster, host, ready
from tests.unit.test_simulator import CARD, replay, spans
from vramq.broker.config import validation
from vramq.broker.errors import InputError
from vramq.broker.model.hosts import OwnerReservation
from vramq.broker.model.specs import Request
from vramq.scheduler import planner
from vramq.scheduler.simulator import report, workload
from vramq.scheduler.simulator.workload import Task

HOUR, DAY = 3600, 86400


def job(name, at, seconds, priority=3, owner="ada", **request):
    return Task(name, at, seconds, Request(**{"time_s": seconds} | request), priority, owner)


LONG, SHORT = job("long", 0, DAY, resumable=True), job("short", 60, 600)


def test_a_resumable_job_yields_after_its_turn_and_pays_for_saving_and_restoring():
    simulation = replay([LONG, SHORT])
    assert spans(simulation) == {"long": [(0, 1860), (2460, DAY + 780)], "short": [(1860, 2460)]}
    figures = report.figures(simulation)
    assert (figures["mean_wait_s"], figures["mean_preemptions"]) == ((780 + 1800) / 2, 0.5)


@pytest.mark.parametrize(
    ("first", "second", "policy"),
    [
        (replace(job("long", 0, DAY), preemptible=True), SHORT, {}),
        (LONG, job("short", 60, DAY / 3), {}),
        (LONG, replace(SHORT, priority=2), {}),
        (LONG, SHORT, {"order": "fifo"}),
        (replace(LONG, deadline_s=2 * DAY), SHORT, {}),
        (LONG, job("short", 60, 600, requeues=True), {}),
    ],
    ids=["would start over", "not much shorter", "less urgent", "fifo", "deadline", "a chain"],
)
def test_a_job_does_not_yield(first, second, policy):
    earlier = job("earlier", 0, 0.5 * DAY, 5)
    later = [replace(each, submit_s=each.submit_s + DAY) for each in (first, second)]
    later[0] = replace(later[0], deadline_s=first.deadline_s and first.deadline_s + DAY)
    assert len(spans(replay([earlier, *later], **policy))["long"]) == 1


def test_turns_grow_and_the_yields_are_capped():
    stream = [job(f"s{n}", n * HOUR, 60) for n in range(1, 1500)]
    runs = spans(replay([job("long", 0, 60 * DAY, resumable=True), *stream]))["long"]
    assert len(runs) == 5
    assert all(end - start >= 1800 * 2**n for n, (start, end) in enumerate(runs[:-1]))


def test_urgent_jobs_preempt_at_once_and_only_so_often():
    stream = [job(f"u{n}", n * 600, 60, priority=5) for n in range(1, 40)]
    simulation = replay([LONG, *stream])
    assert spans(simulation)["u1"] == [(660, 720)]
    assert report.figures(simulation)["max_preemptions"] <= 20


def test_a_job_that_has_waited_long_does_not_yield():
    tasks = [job("first", 0, 20 * DAY, 5), LONG, replace(SHORT, submit_s=20.1 * DAY)]
    assert len(spans(replay(tasks))["long"]) == 1


def test_without_limits_a_job_that_has_run_long_yields_to_a_new_one():
    tasks = [job("long", 0, 3 * DAY, time_s=None, resumable=True), job("new", DAY, 60, time_s=None)]
    assert spans(replay(tasks))["new"] == [(DAY + 60, DAY + 120)]


@pytest.mark.parametrize(
    ("order", "priority", "first"),
    [("smart", 4, "urgent"), ("quick", 4, "short"), ("quick", 5, "urgent")],
)
def test_the_quick_lane_passes_priority_4_but_not_5(order, priority, first):
    tasks = [job("runs", 0, HOUR), job("urgent", 1, 2 * DAY, priority), job("short", 2, 600, 1)]
    assert spans(replay(tasks, order=order))[first][0][0] == HOUR


def test_a_job_in_the_quick_lane_is_not_preempted_by_those_that_it_passed():
    tasks = [replace(job("short", 0, 600, 1), preemptible=True), job("urgent", 1, 2 * DAY, 4)]
    assert spans(replay(tasks, order="quick"))["short"] == [(0, 600)]


@pytest.mark.parametrize("order", ["smart", "quick"])
def test_an_understated_limit_soon_gains_nothing(order):
    liars = [job(f"liar{n}", 0, 2 * DAY, owner="eve", time_s=600) for n in range(8)]
    honest = job("honest", 11 * DAY, 6 * HOUR)
    later = [replace(each, submit_s=11 * DAY) for each in liars[6:]]
    found = spans(replay([*liars[:6], *later, honest], order=order))
    assert found["honest"][0][0] == 12 * DAY


def test_a_gang_holds_all_its_hosts_and_yields_as_one():
    hosts = [*CARD, workload.host("b", [24576])]
    simulation = replay([job("gang", 0, DAY, nodes=2, resumable=True), SHORT], hosts)
    assert spans(simulation) == {"gang": [(0, 1860), (2460, DAY + 780)], "short": [(1860, 2460)]}
    assert [member.host for member in simulation.jobs[1].runs[1].members] == ["a", "b"]


def test_the_files_keep_what_is_resumable_and_what_is_a_gang(tmp_path):
    tasks = [job("gang", 0, DAY, nodes=2, resumable=True), SHORT]
    workload.write_jobs(tasks, tmp_path / "jobs.csv")
    assert workload.read_jobs(tmp_path / "jobs.csv") == tasks


@pytest.mark.parametrize(
    ("given", "stored"),
    [("USR1@2m", "USR1@120s"), (" sigusr2 @ 1h ", "USR2@3600s"), ("10", "USR1@60s")],
)
def test_a_signal_is_read_as_people_write_it(given, stored):
    assert validation.normalised_notice(given) == validation.normalised_notice(stored) == stored


@pytest.mark.parametrize("given", ["KILL@1m", "USR1@120", "USR1@0s", "USR1@2d", "B:USR1@1m", ""])
def test_a_signal_that_cannot_work_is_refused(given):
    with pytest.raises(InputError):
        validation.parse_notice(given)


def test_an_owner_at_their_cap_keeps_no_other_from_preempting():
    tasks = [
        job("own", 0, DAY),
        replace(job("victim", 0, DAY, 1, "cy"), preemptible=True),
        job("capped", 60, 60, 5),
        job("bobs", 60, HOUR, 5, "bob"),
    ]
    found = spans(replay(tasks, [workload.host("a", [24576] * 2)], max_gpus_per_owner=1))
    assert found["bobs"][0][0] == 60


@pytest.mark.parametrize(("notice_s", "starts"), [(None, True), (HOUR, False)])
def test_a_resumable_job_starts_before_a_reservation_only_if_it_gets_a_turn(notice_s, starts):
    kept = OwnerReservation(
        id=1, owner="bob", made_by="root", cards=["a0"], begin_at=HOUR * 1000, until_at=DAY * 1000
    )
    waiting = ready(1, resumable=True, signal=notice_s and f"USR1@{notice_s}s")
    plan = planner.plan(cluster([replace(host(), reserved=[kept])], [waiting]))
    assert bool(plan.placements) == starts


def test_a_switch_may_be_written_as_pandas_writes_it(tmp_path):
    (tmp_path / "jobs.csv").write_text("job_id,submit_s,duration_s,resumable\na,0,1,1.0\nb,0,1,0.0")
    tasks = workload.read_jobs(tmp_path / "jobs.csv")
    assert [task.request.resumable for task in tasks] == [True, None]
