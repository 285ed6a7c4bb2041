"""Promise 5: a record that cannot be read, or planned for, holds up no other job."""

import contextlib

import pytest

from tests.support.builders import service
from tests.support.processes import until
from tests.support.rig import Rig
from vramq.broker.store import Store, keys
from vramq.broker.store.members import Report
from vramq.scheduler import queue_pass
from vramq.scheduler.beat import Loop
from vramq.views import cluster_views, details, job_views, overview
from vramq.views.why import describe_wait


@pytest.fixture
def rig(_shared_redis):
    """Its store is not checked at the end, since these tests damage it."""
    _shared_redis.client.flushall()
    with contextlib.closing(Store(_shared_redis.url)) as store:
        rig = Rig(store)
        rig.join()
        rig.loop = Loop(store, rig.settings)
        rig.loop._leader = rig.leader
        yield rig


def schedule(rig):
    rig.loop._view_is_whole = False
    for _ in range(5):
        rig.loop.run_pass()


def look_at_everything(rig, *ids):
    store = rig.store
    assert cluster_views.status(service(store).status(), [])["total_workers"] == len(
        overview.describe(service(store).overview()).hosts
    )
    for job in store.jobs.get_all(ids):
        assert (
            job_views.row(job, 0)[0]
            == details.describe(service(store).details(job.id)).json["id"]
            == job.id
        )
        assert describe_wait(service(store).explain(job.id))["reasons"]


def shape_key(rig, job_id):
    return keys.BLOB + rig.command("HGET", f"{keys.JOB}{job_id}", "shape")


DAMAGE = {
    "shape is gone": lambda rig, id: rig.command("DEL", shape_key(rig, id)),
    "shape is no JSON": lambda rig, id: rig.command("SET", shape_key(rig, id), "{"),
    "shape is wrong": lambda rig, id: rig.command(
        "SET", shape_key(rig, id), '{"kind": "k", "request": {"gpus": "many"}}'
    ),
    **{
        field: lambda rig, id, field=field: rig.command("HSET", f"{keys.JOB}{id}", field, "junk")
        for field in ("priority", "attempt", "submitted_at", "state", "deadline")
    },
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_job_is_set_aside_and_reported_and_can_be_cancelled(rig, damage):
    bad, good = rig.submit(vram="2G", priority=5), rig.submit(vram="1G")
    damage(rig, bad)
    look_at_everything(rig, bad, good)
    schedule(rig)
    look_at_everything(rig, bad, good)
    assert (rig.job(good).state, rig.job(bad).state) == ("starting", "queued")
    assert rig.job(bad).info().reason.startswith("set aside, since its ")
    assert overview.describe(service(rig.store).overview()).alarm.startswith(
        f"Job {bad} was set aside"
    )

    assert (rig.cancel(bad), rig.job(bad).state) == (None, "cancelled")
    rig.command("HSET", keys.META, "keep_ms", -1)
    rig.leader.expire()
    assert rig.store.jobs.find([bad]) == []


@pytest.mark.parametrize("words", [["DEL"], ["SET", "junk"]])
def test_a_job_whose_hash_is_gone_holds_up_no_job_of_its_set(rig, words):
    bad, good = rig.submit(vram="24G"), rig.submit(vram="24G")
    rig.command(words[0], f"{keys.JOB}{bad}", *words[1:])
    schedule(rig)
    look_at_everything(rig, good)
    assert rig.job(good).state == "starting"


RUNNING_DAMAGE = {
    "attempt": ("HSET", "attempt:1", "{"),
    "no members": ("HSET", "attempt:1", '{"members": []}'),
    "hash is gone": ("DEL",),
    "no hash": ("SET", "junk"),
}


@pytest.mark.parametrize("words", RUNNING_DAMAGE.values(), ids=RUNNING_DAMAGE)
def test_a_running_job_with_a_damaged_record_keeps_its_card_until_it_ends(rig, words):
    bad, member = rig.run(vram="20G")
    other, other_member = rig.run(vram="1G")
    rig.command(words[0], f"{keys.JOB}{bad}", *words[1:])
    look_at_everything(rig, other)
    rig.join()
    assert rig.store.members.report(rig.host_id(), member.token, Report()) is None
    rig.finish(other_member)
    assert (rig.store.hosts.find("a").booked["a0"], rig.job(other).state) == (20480, "complete")
    rig.finish(member)
    assert rig.store.hosts.find("a").booked == {}
    assert rig.store.internal_errors.recent()[0].startswith(f"Job {bad} has a damaged record.")


@pytest.mark.parametrize("field", ["attempt:1", "attempt"])
def test_a_running_job_with_a_damaged_record_can_be_cancelled(rig, field):
    bad, member = rig.run()
    rig.command("HSET", f"{keys.JOB}{bad}", field, "{")
    look_at_everything(rig, bad)
    assert rig.cancel(bad) is None
    assert rig.store.members.report(rig.host_id(), member.token, Report()).stop == "cancelled"
    rig.finish(member, "stopped", 143)
    assert (rig.job(bad).state, rig.store.hosts.find("a").booked) == ("cancelled", {})


def test_a_job_whose_attempt_was_damaged_while_it_ran_fails(rig):
    bad, member = rig.run()
    rig.command("HSET", f"{keys.JOB}{bad}", "attempt:1", "{")
    rig.finish(member)
    assert rig.job(bad).state == "failed"


def test_a_job_ends_although_its_shape_is_gone(rig):
    job, member = rig.run()
    rig.command("DEL", shape_key(rig, job))
    rig.finish(member)
    assert rig.job(job).state == "complete"


def test_a_damaged_host_is_reported_and_the_others_go_on(rig):
    rig.join("b")
    rig.command("HSET", keys.HOST + "a", "inventory", "{")
    job = rig.submit()
    schedule(rig)
    look_at_everything(rig, job)
    assert rig.member(job).host == "b"
    assert rig.store.internal_errors.recent()[0].startswith("Host a gets no jobs")


def test_a_bug_in_planning_for_one_set_is_logged_and_reported(rig, monkeypatch, caplog):
    choose = queue_pass.choose_spots
    monkeypatch.setattr(
        queue_pass, "choose_spots", lambda r, *rest: 1 / 0 if r.model else choose(r, *rest)
    )
    bad, good = rig.submit(vram="1G", model="x", priority=5), rig.submit(vram="1G")
    schedule(rig)
    look_at_everything(rig, bad, good)
    assert (rig.job(bad).state, rig.job(good).state) == ("queued", "starting")
    [error] = rig.store.internal_errors.recent()
    assert error.startswith(f"The scheduler skips job {bad}, since planning for it fails (ZeroDiv")
    assert caplog.text.count("Traceback") == 1
    assert "ZeroDivisionError" in describe_wait(service(rig.store).explain(bad))["reasons"][1]


def test_a_timer_that_fails_is_kept_and_the_others_fire(rig):
    job = rig.submit(begin="0.001s")
    rig.command("ZADD", keys.TIMERS, 0, "notify:7", 1, "begin:999", 2, "deadline:999")
    until(lambda: schedule(rig) or rig.job(job).state == "starting")
    assert rig.command("ZRANGE", keys.DELAYS, 0, -1) == ["notify:7"]
    assert "could not update the timer notify:7" in rig.store.internal_errors.recent()[0]


@pytest.mark.parametrize("words", [["DEL"], ["SET", "junk"]])
def test_a_slot_passes_over_a_job_whose_hash_is_gone(rig, words):
    first, member = rig.run(group="g", max_running=1)
    bad, good = (rig.submit(group="g", max_running=1) for _ in range(2))
    rig.command(words[0], f"{keys.JOB}{bad}", *words[1:])
    rig.finish(member)
    assert (rig.job(first).state, rig.job(good).is_ready) == ("complete", True)


def test_a_job_whose_assignment_is_damaged_can_be_stopped(rig):
    job, member = rig.run()
    rig.command("HSET", keys.MEMBERS + "a", member.token, "{")
    assert (rig.cancel(job), rig.member(job).stop) == (None, "cancelled")
