"""Hosts that fall silent, return, leave, or are drained."""

import pytest

from tests.support import builders
from tests.support.clocks import DAY
from vramq.broker.errors import Error
from vramq.broker.model.hosts import Reading
from vramq.broker.store import keys
from vramq.broker.store.hosts import HostIdentity, UnregisteredError
from vramq.client import calls
from vramq.service.models import Principal
from vramq.service.warm_calls import process_job


def status(rig, name="a"):
    return rig.store.hosts.find(name).status


def test_registered_active_degraded_offline_active(rig):
    rig.store.hosts.register(rig.host_id("b"), builders.inventory("b"))
    seen = [status(rig, "b")]
    for step in (rig.beat, lambda b: rig.silence(b, 2000), rig.silence, rig.beat):
        step("b")
        seen.append(status(rig, "b"))
    assert seen == ["registered", "active", "degraded", "offline", "active"]


def test_a_degraded_host_keeps_its_jobs_but_not_those_it_never_claimed(rig):
    running, _ = rig.run(vram="1G")
    unclaimed = rig.submit(vram="1G")
    rig.place()
    rig.silence(seconds=2000)
    assert (rig.job(running).state, rig.job(unclaimed).state) == ("running", "queued")
    assert (rig.job(unclaimed).attempts, rig.plan()) == ([], [])


def test_a_new_leader_waits_a_full_timeout(rig):
    job_id, _ = rig.run()
    rig.silence(seconds=90000, leading_s=3000)
    assert (status(rig), rig.job(job_id).state) == ("degraded", "running")


@pytest.mark.parametrize(
    ("on_lost", "while_offline", "after_reboot"),
    [("requeue", "queued", "queued"), ("wait", "running", "queued"), ("fail", "failed", "failed")],
)
def test_on_lost(rig, on_lost, while_offline, after_reboot):
    job_id, member = rig.run(on_lost=on_lost)
    rig.silence()
    assert rig.job(job_id).state == while_offline
    assert rig.store.hosts.find("a").booked["a0"]
    rig.finish(member, "lost", None)
    assert (rig.job(job_id).state, rig.store.hosts.find("a").booked) == (after_reboot, {})


def test_by_default_a_job_waits_for_its_host_and_says_so(rig):
    job_id, member = rig.run()
    rig.join("b")
    rig.silence()
    assert (rig.job(job_id).state, rig.plan()) == ("running", [])
    assert rig.job(job_id).info().reason.endswith("gone for good: vramq give-up a")
    rig.beat()
    assert rig.job(job_id).info().reason is None
    rig.finish(member)
    assert (rig.job(job_id).state, len(rig.job(job_id).attempts)) == ("complete", 1)


@pytest.mark.parametrize("on_lost", ["wait", "fail"])
@pytest.mark.parametrize("is_given_up", [False, True])
def test_no_retry_starts_a_copy_beside_one_that_may_still_run(rig, on_lost, is_given_up):
    job_id, member = rig.run(on_lost=on_lost)
    rig.silence()
    rig.cancel(job_id)
    assert rig.store.control.retry([rig.job(job_id)]) == ["may_still_run"]
    if is_given_up:
        rig.store.hosts.give_up("a")
    else:
        rig.finish(member, "stopped", 143)
    assert rig.store.control.retry([rig.job(job_id)]) == [None]


@pytest.mark.parametrize("deadline_first", [False, True])
def test_a_deadline_lets_no_job_start_beside_one_that_is_cut_off(rig, deadline_first):
    job_id, _ = rig.run(deadline="1h", group="g", max_running=1)
    rig.submit(group="g", max_running=1)
    rig.join("b")
    steps = [lambda: rig.fire(f"deadline:{job_id}"), rig.silence]
    for step in steps if deadline_first else reversed(steps):
        step()
    assert (rig.job(job_id).state, rig.job(job_id).awaited_host, rig.plan()) == (
        "stopping",
        "a",
        [],
    )
    rig.cancel(job_id)
    assert (rig.job(job_id).state, len(rig.plan())) == ("cancelled", 1)


def test_a_pool_replaces_a_warm_process_whose_host_is_offline(rig):
    request, _ = calls.warm_request("json:dumps", {"vram": "8G"})
    warm_job = process_job(Principal.current(), request)
    rig.store.calls.queue(warm_job, [("abc-1", "[[], {}]")], None)
    rig.start(1)
    rig.store.calls.take(warm_job.shape.request.pool, 1, "join", "", "")
    rig.join("b")
    rig.silence()
    rig.pass_uptime(0)
    assert [placement.members[0].host for placement in rig.plan()] == ["b"]


def test_a_job_is_requeued_three_times_at_most(rig):
    job_id = rig.submit(vram="1G", on_lost="requeue")
    for name in "bcde":
        rig.join(name)
    for name in "abcd":
        assert rig.start(job_id).host == name
        rig.silence(name)
    info = rig.job(job_id).info()
    assert (info.state, info.attempts, info.reason) == ("failed", 4, "host d went offline")


@pytest.mark.parametrize("placed_again", [False, True])
@pytest.mark.parametrize("finishes_first", [False, True])
def test_a_host_that_returns_keeps_what_nobody_claimed(rig, placed_again, finishes_first):
    job_id, member = rig.run(on_lost="requeue")
    rig.silence()
    if placed_again:
        rig.join("b")
        rig.place()
        newer = rig.member(job_id)
    if not finishes_first:
        rig.beat()
        assert rig.job(job_id).state == "running"
    rig.finish(member, result=b"42")
    info = rig.job(job_id).info()
    assert (info.state, info.attempts, info.host) == ("complete", 1, "a")
    assert rig.store.jobs.result(job_id) == 42
    assert not placed_again or rig.claim(newer) is None


def test_a_host_that_returns_too_late_must_stop_its_copy(rig):
    job_id, older = rig.run(on_lost="requeue")
    rig.silence()
    rig.join("b")
    newer = rig.start(job_id)
    rig.beat()
    assert rig.member(job_id, 1).stop == "superseded"
    rig.finish(older, result=b"1")
    assert rig.job(job_id).state == "running"
    rig.finish(newer, result=b"2")
    assert (rig.job(job_id).info().host, rig.store.jobs.result(job_id)) == ("b", 2)


@pytest.mark.parametrize("on_lost", ["requeue", "wait"])
@pytest.mark.parametrize("cancel_first", [False, True])
def test_a_cancel_takes_effect_though_the_host_is_offline(rig, on_lost, cancel_first):
    job_id, _ = rig.run(on_lost=on_lost)
    steps = [lambda: rig.cancel(job_id), rig.silence]
    for step in steps if cancel_first else reversed(steps):
        step()
    assert "was cancelled by ada. It may still run on a" in rig.job(job_id).ending()
    assert rig.job(job_id).state == "cancelled"
    rig.beat()
    assert (rig.job(job_id).state, bool(rig.member(job_id).stop)) == ("cancelled", True)


@pytest.mark.parametrize(("away", "state"), [(True, "running"), (False, "queued")])
def test_only_an_away_host_keeps_its_jobs_for_good(rig, away, state):
    job_id, _ = rig.run(on_lost="requeue")
    rig.store.hosts.leave(rig.host_id(), away=away)
    rig.beat()
    rig.silence()
    assert (status(rig), rig.job(job_id).state) == ("offline", state)


def test_a_live_name_or_card_is_refused(rig):
    rival = HostIdentity("a", "another identity")
    with pytest.raises(Error, match="A worker named a is live"):
        rig.store.hosts.register(rival, builders.inventory("a"))
    same_card = builders.inventory("a").model_copy(update={"name": "b"})
    with pytest.raises(Error, match="GPU 0 is served by the worker a"):
        rig.store.hosts.register(rig.host_id("b"), same_card)
    rig.store.hosts.leave(rig.host_id(), away=False)
    rig.store.hosts.register(rig.host_id("b"), same_card)


def test_another_machine_takes_a_name_only_once_its_jobs_are_given_up(rig):
    _, member = rig.run()
    rival, other_machine = HostIdentity("a", "another identity"), builders.inventory()
    for seconds in (2000, 4000):
        rig.silence(seconds=seconds)
        with pytest.raises(Error, match="still has jobs"):
            rig.store.hosts.register(rival, other_machine)
    rig.store.hosts.give_up("a")
    rig.store.hosts.register(rival, other_machine)
    for call in (rig.beat, lambda: rig.finish(member), lambda: rig.claim(member)):
        with pytest.raises(UnregisteredError):
            call()


def test_an_away_host_keeps_its_name_cards_and_jobs_until_it_is_given_up(rig):
    job_id, _ = rig.run(on_lost="wait")
    hosts, renamed = rig.store.hosts, builders.inventory().model_copy(update={"name": "b"})
    assert hosts.give_up("a") is None
    hosts.leave(rig.host_id(), away=True)
    with pytest.raises(Error, match="has jobs on it"):
        hosts.register(rig.host_id("b"), renamed)
    assert (hosts.give_up("a"), rig.job(job_id).state) == (1, "queued")
    hosts.register(rig.host_id("b"), renamed)


def test_a_host_with_a_problem_gives_back_what_it_has_not_claimed(rig):
    job_id = rig.submit()
    rig.place()
    rig.store.hosts.heartbeat(rig.host_id(), Reading(problem="the disk is full"))
    assert (status(rig), rig.job(job_id).state) == ("degraded", "queued")


def test_drain_outlasts_a_restart_and_stale_plans(rig):
    rig.join(cards=[24, 24])
    hosts, job_id = rig.store.hosts, rig.submit()
    stale = rig.plan()
    hosts.drain("a", hosts.find("a").inventory.cards[0], "fan")
    assert rig.leader.commit(stale) == 0
    assert rig.start(job_id).bookings[0].index == 1
    hosts.drain("a", None, "kernel")
    rig.join(cards=[24, 24])
    rig.submit(gpus=0)
    rig.submit()
    assert rig.plan() == []
    hosts.resume("a", None)
    assert rig.place() == 2


def test_expiry_leaves_nothing_of_a_job_or_of_a_host_long_gone(rig):
    rig.leader.look(afresh=True)
    done, member = rig.run(key="k", group="g", vram="1G")
    rig.finish(member, tail=b"output", result=b"1")
    rig.run(on_lost="fail")
    rig.silence()
    assert not rig.leader.expire()
    assert rig.job(done).state == "complete"

    rig.pass_uptime(31 * DAY)
    rig.pass_uptime(91 * DAY)
    rig.leader.look(afresh=False)
    lasting = (keys.META, keys.LEASE, keys.WAKE, keys.EVENTS, keys.LAST, keys.CELERY)
    lasting += (keys.STARTS, keys.TALLIES, keys.USAGE, keys.USAGE_DAYS, keys.USAGE_ROWS)
    assert [name for name in rig.command("KEYS", "*") if not name.startswith(lasting)] == []
    with pytest.raises(Error, match="has expired"):
        rig.job(done)
