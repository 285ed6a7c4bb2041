"""Redis's time of day steps both ways. Nothing is erased, ended or left waiting for that."""

import contextlib

import pytest

from tests.support import builders, invariants
from tests.support.clocks import DAY
from tests.support.processes import until
from tests.support.rig import Rig
from vramq.broker.model.attempts import Outcome
from vramq.broker.model.specs import Dependencies
from vramq.broker.store import Store, keys, leader
from vramq.broker.store.job_changes import Change
from vramq.broker.store.members import Report
from vramq.scheduler.beat import Loop

STEPS = pytest.mark.parametrize("step", [400 * DAY, -400 * DAY], ids=["ahead", "behind"])


@pytest.fixture
def rig(new_redis, clock):
    with contextlib.closing(Store(new_redis(variables=clock.variables).url)) as store:
        rig = Rig(store)
        rig.join()
        yield rig
        invariants.check(store)


def schedule(rig):
    loop = Loop(rig.store, rig.settings)
    loop._leader = rig.leader
    while loop.run_pass() == 0:
        pass


@STEPS
def test_a_step_erases_nothing(rig, clock, step):
    before, member = rig.run(vram="auto")
    rig.finish(member)
    learned = rig.command("KEYS", keys.RUN_TIME + "*")
    clock.set_off_by(step)
    assert abs(rig.store.connection.now() - rig.job(before).finished_at) > 399_000 * DAY
    rig.beat()
    meanwhile, member = rig.run(gpus=0)
    rig.finish(member)
    schedule(rig)
    clock.set_off_by(0)
    schedule(rig)
    assert rig.store.jobs.states([before, meanwhile]) == ["complete"] * 2
    assert rig.command("EXISTS", *learned) == len(learned) == 2
    rig.pass_uptime(31 * DAY)
    assert rig.store.jobs.states([before, meanwhile]) == [None] * 2


def test_a_step_ahead_passes_no_deadline_until_it_has_lasted(rig, clock, monkeypatch):
    running, _ = rig.run(deadline="1h", vram="1G")
    later = rig.submit(begin="1h", vram="1G")
    clock.set_off_by(40 * DAY)
    rig.beat()
    schedule(rig)
    assert rig.store.jobs.states([running, later]) == ["running", "queued"]
    monkeypatch.setattr(leader, "_DOUBTED_MS", -1)
    schedule(rig)
    assert rig.store.jobs.states([running, later]) == ["stopping", "starting"]


def test_a_spare_that_takes_over_at_a_step_doubts_it_too(rig, clock):
    running, _ = rig.run(deadline="1h")
    spare = Rig(rig.store)
    assert spare.leader.look(afresh=True) is None
    clock.set_off_by(40 * DAY)
    schedule(spare)
    assert (rig.leader.look(afresh=False), rig.job(running).state) == (None, "running")


@STEPS
def test_what_was_begun_under_a_wrong_clock_goes_on(rig, clock, step):
    clock.set_off_by(step)
    rig.beat()
    first, member = rig.run()
    job = builders.new_job()._replace(dependencies=Dependencies(after=[first]))
    [(second, _)] = rig.store.submissions.submit([job])
    third = rig.submit(priority=1)
    rig.finish(member)
    clock.set_off_by(0)
    rig.beat()
    schedule(rig)
    assert rig.store.jobs.states([second, third]) == ["starting", "queued"]


def test_after_a_step_back_a_new_scheduler_leads_and_notices_a_silent_host(rig, clock):
    schedule(rig)
    clock.set_off_by(-3600)
    assert leader.leader_version(rig.store.connection) is None
    successor = Rig(rig.store, heartbeat_s=0.05, offline_after_s=0.2).leader
    assert successor.look(afresh=True)
    assert rig.leader.look(afresh=False) is None
    until(lambda: successor.look(afresh=False) and ("a", "offline") in successor.check_hosts())


@pytest.mark.parametrize("is_reported", [False, True])
def test_a_suspension_is_no_run_time(rig, clock, is_reported):
    job_id, member = rig.run(time="1h", resumable=True)
    clock.set_off_by(8 * 3600)
    rig.beat()
    if is_reported:
        rig.store.members.report(rig.host_id(), member.token, Report(), ran_ms=600_000)
        ran_s = rig.job(job_id).attempts[0].run_time_at(rig.store.connection.now())
        assert ran_s == pytest.approx(600, abs=60)
        assert rig.store.control.update([rig.job(job_id)], Change(time_s=300)) == ["past_limit"]
    assert rig.store.control.update([rig.job(job_id)], Change(time_s=7200)) == [None]
    outcome = Outcome(cause="exited", exit_code=0, ran_ms=900_000)
    rig.store.members.finish(rig.host_id(), member.token, outcome)
    assert rig.job(job_id).attempts[0].run_time_s == 900
    assert rig.command("HGET", keys.RUN_TIME + "all", "mean_ms") == "900000"


def test_retention_shortens_only_when_someone_says_so(store):
    def kept_days(**settings):
        rig = Rig(store, **settings)
        rig.leader.look(afresh=True)
        rig.leader.resign()
        return store.jobs.kept_for() / DAY

    assert [kept_days(), kept_days(keep_for="365d"), kept_days()] == [30, 365, 365]
    assert kept_days(keep_for="30d") == 30
