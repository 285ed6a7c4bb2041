"""A gang whose members meet different fates."""

import pytest


@pytest.fixture
def gang(rig):
    rig.join("b")
    job_id = rig.submit(nodes=2, on_lost="requeue")
    rig.place()
    return job_id, *rig.job(job_id).attempts[0].members


def test_a_lost_host_stops_the_rest_and_the_job_waits_for_those(rig, gang):
    job_id, first, second = gang
    rig.claim(first), rig.claim(second)
    rig.silence("b")
    assert (rig.job(job_id).state, bool(rig.member(job_id).stop)) == ("running", True)
    rig.finish(first, "stopped", 143)
    assert rig.job(job_id).reason == "attempt 1: rank 1: host b went offline"
    rig.beat("b")
    rig.finish(second)
    assert (rig.job(job_id).state, rig.place()) == ("queued", 1)


def test_a_member_that_is_never_claimed_does_not_leave_the_rest_waiting(rig, gang):
    job_id, first, second = gang
    rig.claim(first)
    rig.silence("b", seconds=2000)
    assert (rig.claim(second), bool(rig.member(job_id).stop)) == (None, True)
    rig.finish(first, "stopped", 143)
    assert rig.job(job_id).state == "queued"


def test_the_cause_behind_a_peers_error_decides_what_follows(rig, gang):
    job_id, first, second = gang
    rig.claim(first), rig.claim(second)
    rig.finish(first, exit_code=1)
    rig.finish(second, "bad_gpu", 1)
    assert (rig.job(job_id).state, rig.job(job_id).attempts[0].cause) == ("queued", "bad_gpu")


@pytest.mark.parametrize("reason", ["", "repair"])
def test_resuming_or_draining_a_host_lets_a_starting_gang_run(rig, gang, reason):
    job_id, first, second = gang
    rig.claim(first)
    rig.store.hosts.drain(second.host, None, reason)
    rig.claim(second)
    for member in (first, second):
        rig.finish(member)
    assert (rig.job(job_id).state, len(rig.job(job_id).attempts)) == ("complete", 1)
