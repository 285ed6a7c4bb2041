"""Cards on which jobs keep failing."""

import pytest

from vramq.broker.store import keys


@pytest.fixture
def rig(rig):
    rig.join(cards=[24, 24])
    return rig


def faults(rig):
    return rig.store.hosts.find("a").faults


def run_to_end(rig, fails_on, **options):
    job_id = rig.submit(retries=3, **options)
    while not rig.job(job_id).ended:
        member = rig.start(job_id)
        rig.finish(member, exit_code=int(member.bookings[0].index in fails_on))
    return rig.job(job_id)


def test_three_jobs_that_fail_there_and_complete_elsewhere_take_a_card_out(rig):
    assert [len(run_to_end(rig, {0}).attempts) for _ in range(4)] == [2, 2, 2, 1]
    assert "jobs 1, 2, 3 failed on it" in faults(rig)["a0"]
    rig.store.hosts.resume("a", None)
    assert run_to_end(rig, set()).info().gpus == [0]


def test_a_broken_sweep_takes_out_nothing(rig):
    assert {run_to_end(rig, {0, 1}).state for _ in range(20)} == {"failed"}
    assert faults(rig) == {}


def test_one_success_clears_a_card(rig):
    for fails_on in ({0}, {0}, set(), {0}, {0}):
        run_to_end(rig, fails_on)
    assert faults(rig) == {}


@pytest.mark.parametrize(("failures", "placed"), [(2, 1), (3, 0)])
def test_a_retry_takes_the_same_card_after_a_while_unless_others_fail_there(rig, failures, placed):
    _, first = rig.run()
    rig.run()
    rig.finish(first)
    for _ in range(failures):
        job_id, member = rig.run(retries=1)
        rig.finish(member, exit_code=1)
    assert rig.plan() == []
    rig.fire(f"forgive:{job_id}")
    assert rig.place() == placed


def test_a_retry_by_hand_proves_nothing(rig):
    for _ in range(3):
        job_id, member = rig.run()
        rig.finish(member, exit_code=1)
        rig.store.control.retry([rig.job(job_id)])
        rig.finish(rig.start(job_id))
        assert rig.job(job_id).info().gpus == [1]
    assert faults(rig) == {}


def test_jobs_that_fail_once_wherever_they_start_give_the_card_back(rig):
    taken_out = []
    for _ in range(8):
        job_id, member = rig.run(retries=1)
        rig.finish(member, exit_code=1)
        rig.finish(rig.start(job_id))
        taken_out.append(len(faults(rig)))
    assert taken_out == [0, 0, 1, 0, 0, 0, 0, 0]


def test_in_shared_mode_one_owners_failures_alone_take_no_card_out(rig):
    rig.command("HSET", keys.META, "shared", 1)
    for _ in range(4):
        run_to_end(rig, {0})
    assert faults(rig) == {}
    run_to_end(rig, {0}, owner="bob")
    assert "failed on it" in faults(rig)["a0"]
