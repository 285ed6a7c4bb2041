"""The place in the queue that the pages and `why` give is the one in which jobs really start."""

from datetime import timedelta

import pytest

from tests.support.builders import new_jobs, service
from vramq.broker.store.cluster_state import ClusterStates
from vramq.broker.store.hosts import Hosts
from vramq.scheduler import planner, start_order
from vramq.views.why import describe_wait

pytestmark = pytest.mark.usefixtures("_lasting_lease")


def sweep(rig, size, **options):
    params = "n=" + ",".join(map(str, range(size)))
    jobs = new_jobs(["echo", "{n}"], param=params, **{"time": "1h"} | options)
    return [receipt.id for receipt in rig.store.submissions.submit(jobs)]


def listed(rig):
    pages = (service(rig.store).overview(skip).ready for skip in (0, 50, 100))
    return sorted({(entry.position, job.id) for page in pages for job, entry in page})


def real_order(rig, running):
    """Runs the whole queue on the one card, with the real planner."""
    order = []
    while True:
        rig.finish(running)
        placements = planner.plan(rig.store.cluster_state.current()).placements
        if not placements:
            return order
        assert rig.leader.commit(placements) == 1
        order.append(placements[0].job)
        rig.claim(running := rig.member(order[-1]))


@pytest.mark.parametrize(
    "later",
    [
        [{"owner": "bob", "time": "3h"}],
        [{"owner": "bob"}, {"owner": "bob"}, {"owner": "cy", "time": "5h"}],
        [{"owner": "ada", "cpus": 2}, {"owner": "ada"}, {"owner": "bob", "priority": 2}],
    ],
    ids=["another owner's longer job", "several owners", "a job between two parts of a set"],
)
def test_jobs_start_in_the_order_that_was_shown(rig, later):
    _, running = rig.run(owner="ada")
    sweep(rig, 60, owner="ada")
    others = [id for options in later for id in sweep(rig, 2, **options)]
    shown = listed(rig)
    for position, job in shown:
        if job in others and position > 1:
            said = describe_wait(service(rig.store).explain(job))["reasons"]
            assert said[1].startswith(f"It comes after {position - 1} job")
    assert shown == list(enumerate(real_order(rig, running), 1))


def test_far_back_the_place_is_called_rough(rig, monkeypatch):
    monkeypatch.setattr(start_order, "LONGEST_ORDER", 10)
    rig.run()
    sweep(rig, 60)
    last = rig.submit(priority=2)
    said = describe_wait(service(rig.store).explain(last))["reasons"]
    assert said[1] == "It comes after about 60 jobs: 60 of higher priority."


def start_during_next_read(rig, monkeypatch, job, step):
    """Has the job start just before that step of reading the cluster state."""

    def start_and_read(*arguments):
        monkeypatch.undo()
        rig.start(job)
        return getattr(*step)(*arguments)

    rig.leader.look(afresh=True)
    monkeypatch.setattr(*step, start_and_read)


def start_by_submit(asked, id):
    wait = asked.expected_start(id)
    return wait and wait.until


def start_by_why(asked, id):
    return asked.explain(id).estimated_start


def start_by_timeline(asked, id):
    return {each.job.id: each.at for each in asked.timeline(timedelta(hours=1)).starts}.get(id)


@pytest.mark.parametrize("start", [start_by_submit, start_by_why, start_by_timeline])
def test_a_job_that_starts_while_the_queue_is_read_does_not_wait_for_itself(
    rig, monkeypatch, start
):
    first, _ = sweep(rig, 2)
    start_during_next_read(rig, monkeypatch, first, (Hosts, "all"))
    assert start(service(rig.store), first) is None
    assert rig.job(first).state == "running"


@pytest.mark.parametrize("start", [start_by_submit, start_by_why])
@pytest.mark.parametrize(
    "step",
    [(ClusterStates, "_read_sets"), (Hosts, "all"), (ClusterStates, "policy")],
    ids=["before the sets", "before the hosts", "after the hosts"],
)
def test_the_job_behind_it_waits_for_it_once(rig, monkeypatch, start, step):
    first, second = sweep(rig, 2)
    start_during_next_read(rig, monkeypatch, first, step)
    expected = start(service(rig.store), second)
    assert expected == pytest.approx(rig.job(first).info().started_at.timestamp() + 3600, abs=60)


def test_expected_starts_take_turns_as_the_queue_does(rig):
    rig.run(owner="ada", time="2h")
    for owner in ("ada", "bob"):
        sweep(rig, 10, owner=owner)
    expected = service(rig.store).timeline(timedelta(hours=1)).starts
    assert [each.job.id for each in expected] == [job for _, job in listed(rig)]
    assert [each.job.owner for each in expected[:4]] == ["bob", "ada", "bob", "ada"]
