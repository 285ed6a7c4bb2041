import json

import pytest

from tests.support import builders
from vramq.broker.model.attempts import Progress
from vramq.broker.store import keys
from vramq.broker.store.job_changes import Change
from vramq.broker.store.leader import Leader
from vramq.broker.store.members import PortTakenError, Report
from vramq.scheduler import planner


def test_a_job_from_queue_to_end(rig):
    job_id = rig.submit(vram="8G")
    assert rig.job(job_id).state == "queued"
    rig.place()
    member = rig.member(job_id)
    assert (rig.job(job_id).state, rig.store.hosts.find("a").booked["a0"]) == ("starting", 8192)
    assert rig.claim(member).spec.command == ["true"]
    assert rig.job(job_id).state == "running"
    rig.finish(member)
    info = rig.job(job_id).info()
    assert (info.state, info.exit_code, info.reason) == ("complete", 0, None)
    assert (info.host, info.gpus, info.vram_mb, info.attempts) == ("a", [0], 8192, 1)
    assert rig.store.hosts.find("a").booked == {}


def test_a_knock_carries_only_the_id_and_the_token(rig):
    job_id, member = rig.run(env={"SECRET": "hunter2"})
    [wake] = rig.command("LRANGE", keys.CELERY + "gpu0@a", 0, -1)
    assert json.loads(json.loads(wake)["body"]) == [[job_id, member.token], {}, {}]
    assert "hunter2" not in wake


def test_a_plan_does_not_start_what_was_cancelled_or_held_since(rig):
    ids = [rig.submit(vram="1G"), rig.submit(vram="1G")]
    plan = rig.plan()
    rig.cancel(ids[0])
    rig.store.control.hold([rig.job(ids[1])])
    assert [rig.leader.commit([placement]) for placement in plan] == [0, 0]


def test_a_deposed_leader_cannot_commit(rig):
    rig.submit()
    plan = rig.plan()
    spare = Leader(rig.store.connection, rig.settings)
    assert spare.look(afresh=True) is None
    rig.command("DEL", keys.LEASE)
    assert spare.look(afresh=False).afresh
    assert (rig.leader.commit(plan), spare.commit(plan)) == (0, 1)


def test_the_first_claim_stands(rig):
    _, member = rig.run()
    assert rig.claim(member, "another spool").member == member


def test_two_members_never_share_a_port(rig):
    _, member = rig.run(vram="1G")
    other = rig.submit(vram="1G")
    rig.place()
    with pytest.raises(PortTakenError):
        rig.store.members.claim(rig.host_id(), rig.member(other).token, "s", member.port, "/log")
    assert rig.job(other).state == "starting"


def test_a_repeated_or_stale_finish_does_nothing(rig):
    job_id, first = rig.run(retries=5)
    rig.finish(first, exit_code=3)
    rig.start(job_id)
    rig.finish(first, exit_code=0)
    assert rig.claim(first) is None
    assert (rig.job(job_id).state, len(rig.job(job_id).attempts)) == ("running", 2)


def test_each_cause_has_its_own_budget(rig):
    job_id = rig.submit(retries=1)
    for cause in ("lost", "lost", "exited", "lost"):
        rig.finish(rig.start(job_id), cause, 1)
        assert rig.job(job_id).state == "queued"
    rig.finish(rig.start(job_id), "exited", 7)
    assert (rig.job(job_id).state, rig.job(job_id).exit_code) == ("failed", 7)


def test_a_time_limit_is_not_retried(rig):
    job_id, member = rig.run(retries=3)
    rig.finish(member, "time_limit", 143)
    assert rig.job(job_id).state == "timed_out"


@pytest.mark.parametrize(
    ("cause", "exit_code", "state"),
    [
        ("stopped", 0, "cancelled"),
        ("exited", 1, "cancelled"),
        ("lost", None, "cancelled"),
        ("exited", 0, "complete"),
    ],
)
def test_a_cancel_beats_a_requeue_but_not_a_finished_job(rig, cause, exit_code, state):
    job_id, member = rig.run(retries=3)
    rig.cancel(job_id)
    assert rig.job(job_id).state == "stopping"
    assert rig.store.hosts.find("a").booked["a0"]
    assert rig.store.members.report(rig.host_id(), member.token, Report()).stop
    rig.finish(member, cause, exit_code)
    assert rig.job(job_id).state == state


def test_cancelling_before_the_claim_counts_no_attempt(rig):
    job_id = rig.submit()
    rig.place()
    member = rig.member(job_id)
    rig.cancel(job_id)
    assert rig.claim(member) is None
    info = rig.job(job_id).info()
    assert (info.state, info.attempts, info.reason) == ("cancelled", 0, "cancelled by ada")


def test_progress_is_only_a_claim(rig):
    job_id, member = rig.run()
    rig.finish(member, exit_code=1, report=Report(progress=Progress(fraction=1)))
    assert (rig.job(job_id).state, rig.job(job_id).progress) == ("failed", 1)


def test_a_repeated_retry_runs_the_job_once_more(rig):
    job_id, member = rig.run()
    rig.finish(member, exit_code=1)
    seen = rig.job(job_id)
    assert rig.store.control.retry([seen]) == [None]
    rig.finish(rig.start(job_id))
    rig.store.control.retry([seen])
    assert (rig.job(job_id).state, len(rig.job(job_id).attempts)) == ("complete", 2)


def test_begin_survives_hold_and_a_change_of_priority(rig):
    job = rig.job(rig.submit(begin="1h"))
    control = rig.store.control
    control.hold([job])
    control.update([job], Change(priority=5))
    control.release([job])
    rig.leader.look(afresh=True)
    rig.leader.fire_timers()
    assert rig.plan() == []
    assert rig.job(job.id).info().reason.startswith("begins at")


def test_the_first_member_to_fail_stops_the_others_and_speaks_for_the_attempt(rig):
    rig.join("b")
    job_id = rig.submit()
    [placement] = rig.plan()
    [here] = placement.members
    booking = here.bookings[0].model_copy(update={"uuid": "b0"})
    there = here.model_copy(update={"host": "b", "queue": "gpu0@b", "bookings": [booking]})
    rig.leader.commit([placement.model_copy(update={"members": [here, there]})])
    first, second = (rig.claim(member).member for member in rig.job(job_id).attempts[0].members)

    rig.finish(second, exit_code=9)
    assert rig.job(job_id).state == "running"
    assert rig.member(job_id).stop
    rig.finish(first, "stopped", 143)
    assert (rig.job(job_id).state, rig.job(job_id).exit_code) == ("failed", 9)


def test_a_reader_learns_when_events_were_dropped(rig):
    rig.submit()
    cursor = rig.store.events.cursor()
    job_id = rig.submit()
    assert cursor.read() == {job_id: "queued"}
    rig.submit()
    rig.submit()
    rig.command("XTRIM", keys.EVENTS, "MAXLEN", 1)
    assert cursor.read() is None


def test_a_cancel_beats_a_preemption(rig):
    victim, member = rig.run(preemptible=True)
    rig.submit(priority=5)
    rig.place()
    assert (rig.job(victim).state, rig.member(victim).stop) == ("stopping", "preempted")
    rig.cancel(victim)
    rig.finish(member, "stopped", 143)
    assert rig.job(victim).state == "cancelled"


def test_a_stale_plan_preempts_for_nobody(rig):
    victim, _ = rig.run(preemptible=True)
    urgent = rig.submit(priority=5)
    plan = rig.whole_plan()
    rig.cancel(urgent)
    rig.leader.commit([], plan.preemptions)
    assert (len(plan.preemptions), rig.job(victim).state) == (1, "running")


def test_a_reservation_outlives_its_leader(rig):
    rig.run(vram="8G")
    large = rig.submit(deadline="90m", time="1h")
    rig.submit(vram="8G")
    plan = planner.plan(rig.store.cluster_state.current())
    rig.leader.commit(plan.placements, reservations=plan.reservations)
    assert [each.job for each in rig.store.cluster_state.current().reservations] == [large]


def test_the_time_that_a_requeued_job_ran_does_not_count_as_waiting(rig):
    job_id, member = rig.run(retries=1)
    hour_ms, key = 3_600_000, f"{keys.JOB}{job_id}"
    attempt = json.loads(rig.command("HGET", key, "attempt:1"))
    # It waited for one hour, and then ran for five.
    attempt["placed_at"] -= 5 * hour_ms
    submitted_at = attempt["placed_at"] - hour_ms
    rig.command("HSET", key, "attempt:1", json.dumps(attempt), "submitted_at", submitted_at)
    rig.finish(member, exit_code=1)
    cluster = rig.store.cluster_state.current()
    assert round((cluster.now - cluster.ready_sets[0].heads[0].since) / 3600) == 1


@pytest.mark.parametrize("ending", [("exited", 0), ("exited", 1), ("stopped", 143)])
def test_a_requeued_job_runs_again_however_it_exits_unless_it_is_cancelled(rig, ending):
    job_id, member = rig.run()
    assert rig.store.control.requeue([rig.job(job_id)], by="ada") == [None]
    rig.finish(member, *ending)
    assert (rig.job(job_id).state, rig.job(job_id).reason) == (
        "queued",
        "attempt 1: requeued by ada",
    )
    assert rig.job(job_id).attempts[0].cause == "stopped"

    member = rig.start(job_id)
    rig.store.control.requeue([rig.job(job_id)], by="ada")
    rig.cancel(job_id)
    assert rig.store.control.requeue([rig.job(job_id)], by="ada") == ["stopping"]
    rig.finish(member, "stopped", 143)
    assert rig.job(job_id).state == "cancelled"


def test_an_attempt_takes_only_so_many_signals(rig):
    job = rig.job(rig.run()[0])
    assert rig.store.control.signal([job] * 201, 10, None) == [None] * 200 + ["flooded"]
    assert rig.member(job.id).signals == [(10, "")] * 200


def test_every_job_of_a_large_sweep_knows_the_first(rig):
    rig.submit()
    job = builders.new_job(group="g", max_running=1)._replace(params={"index": "0"})
    ids = [receipt.id for receipt in rig.store.submissions.submit([job] * 600)]
    assert {job.first_id for job in rig.store.jobs.get_all(ids)} == {ids[0]}
