"""The planner over time, and the simulator's own arithmetic."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vramq.broker.errors import InputError
from vramq.broker.model import fit
from vramq.broker.model.placements import amounts
from vramq.broker.model.policy import Policy
from vramq.broker.model.specs import Request
from vramq.scheduler.simulator import report, workload
from vramq.scheduler.simulator.engine import Simulation
from vramq.scheduler.simulator.workload import Task

CARD = [workload.host("a", [24576])]
HALF = Request(vram_mb=12288)


def replay(tasks, cluster=CARD, until=float("inf"), **policy):
    simulation = Simulation(tasks, cluster, Policy(**policy))
    simulation.run(until)
    return simulation


def spans(simulation):
    return {j.task.name: [(r.start_s, r.end_s) for r in j.runs] for j in simulation.jobs.values()}


def test_jobs_slow_each_other_only_while_they_share_a_card():
    simulation = replay([Task("short", 0, 80, HALF), Task("long", 0, 180, HALF)])
    assert spans(simulation) == {"short": [(0, 100)], "long": [(0, pytest.approx(200))]}


def test_figures():
    tasks = [
        Task("first", 0, 100, Request()),
        Task("meets", 10, 100, HALF, priority=4, deadline_s=200),
        Task("misses", 20, 100, Request(), deadline_s=150),
        Task("too large", 30, 100, Request(gpus=2)),
    ]
    assert report.figures(replay(tasks)) == {
        "strategy": "auto",
        "jobs": 4,
        "never_fit": 1,
        "mean_wait_s": pytest.approx(220 / 3),
        "p95_wait_s": pytest.approx(130),
        "max_wait_s": pytest.approx(130),
        "mean_wait_by_priority_s": {"3": pytest.approx(65), "4": 90},
        "mean_completion_s": 145,
        "mean_preemptions": 0,
        "max_preemptions": 0,
        "makespan_s": 200,
        "vram_utilisation": 0.75,
        "allocated_at_end": 0,
        "completion_rate": 0.5,
        "deadline_hit_rate": 0.5,
    }


def test_the_planner_never_sees_a_duration():
    tasks = [Task("long", 0, 900, Request(), kind="x"), Task("short", 0, 1, Request(), kind="y")]
    assert spans(replay(tasks))["long"] == [(0, 900)]


def test_a_preempted_job_starts_over():
    tasks = [Task("low", 0, 100, Request(), preemptible=True), Task("high", 50, 10, Request(), 5)]
    assert spans(replay(tasks)) == {"low": [(0, 50), (60, 160)], "high": [(50, 60)]}


@pytest.mark.parametrize("limits", [True, False])
def test_a_stream_of_small_jobs_does_not_starve_a_large_one(limits):
    small = Request(vram_mb=8192, time_s=1200 if limits else None)
    tasks = [Task(str(n), 200 * n, 600, small) for n in range(500)]
    tasks.append(Task("large", 1000, 7200, Request(gpus=2)))
    [(start, _)] = spans(replay(tasks, [workload.host("a", [24576] * 2)]))["large"]
    assert start < 4 * 3600


def test_one_owners_flood_does_not_bury_anothers_job():
    tasks = [Task(str(n), 0, 10, Request(), owner="flood") for n in range(2000)]
    tasks.append(Task("one", 1, 3600, Request(time_s=7200), owner="other"))
    assert spans(replay(tasks, until=1000))["one"][0][0] < 300


TASKS = st.builds(
    lambda submit_s, duration_s, gpus, gib, cores, limit, priority, owner, yields: Task(
        "job",
        submit_s,
        duration_s,
        Request(
            gpus=gpus, vram_mb=(gib and gpus and gib << 10) or None, millicores=cores, time_s=limit
        ),
        priority,
        owner,
        preemptible=yields,
    ),
    submit_s=st.sampled_from([0, 1, 100, 5000, 500_000]),
    duration_s=st.sampled_from([0, 10, 3000, 600_000]),
    gpus=st.integers(0, 3),
    gib=st.none() | st.integers(1, 40),
    cores=st.sampled_from([0, 1000, 6000]),
    limit=st.sampled_from([None, 60, 700_000]),
    priority=st.integers(1, 5),
    owner=st.sampled_from(["ada", "bo"]),
    yields=st.booleans(),
)


@settings(max_examples=300)
@given(
    tasks=st.lists(TASKS, max_size=25),
    cards=st.lists(st.lists(st.sampled_from([16, 24, 80]), max_size=4), min_size=1, max_size=3),
    strategy=st.sampled_from(["auto", "first-fit", "best-fit", "worst-fit"]),
    order=st.sampled_from(["smart", "fifo"]),
)
def test_any_workload(tasks, cards, strategy, order):
    cluster = [workload.host(f"h{n}", [s << 10 for s in sizes], 8) for n, sizes in enumerate(cards)]
    simulation = Simulation(tasks, cluster, Policy(strategy=strategy, order=order))
    for _ in simulation.steps(float("inf")):
        for host in cluster:
            runs = (
                run for job in simulation.jobs.values() for run in job.runs if run.end_s is None
            )
            booked = sum(
                (Counter(amounts(m)) for r in runs for m in r.members if m.host == host.name),
                Counter(),
            )
            assert booked <= Counter(host.capacity())

    again = replay(tasks, cluster[::-1], strategy=strategy, order=order)
    assert [job.runs for job in again.jobs.values()] == [j.runs for j in simulation.jobs.values()]
    first_starts = {}
    for job in simulation.jobs.values():
        request = job.task.request
        assert (job.state == "complete") == (fit.why_never(request, cluster) is None)
        assert all(
            len({b.uuid for b in run.members[0].bookings}) == request.gpus for run in job.runs
        )
        if job.runs:
            like = (job.task.owner, job.task.priority, request.dumps())
            assert job.runs[0].start_s >= first_starts.get(like, 0)
            first_starts[like] = job.runs[0].start_s


def test_nor_a_job_of_several_gpus():
    tasks = [Task(str(n), 0, 600 + n % 7 * 50, Request(), owner="flood") for n in range(2000)]
    tasks.append(Task("one", 1, 600, Request(gpus=4), owner="other"))
    assert spans(replay(tasks, [workload.host("a", [24576] * 4)], until=9000))["one"][0][0] < 3600


def test_a_row_of_totals_is_no_host(tmp_path):
    (tmp_path / "cluster.csv").write_text("host,gpus,vram_mb\na,4,24576\nTotal,4,24576\n")
    with pytest.raises(InputError, match="line 3: 'Total' looks like a row of totals"):
        workload.read_cluster(tmp_path / "cluster.csv")
