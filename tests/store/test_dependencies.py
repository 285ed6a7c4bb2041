"""Gates and slots."""

import pytest

from tests.support import builders
from vramq.broker.model.specs import Dependencies
from vramq.broker.store import keys
from vramq.service.models import Selection


def submit(rig, number=1, after=(), after_any=(), after_failure=(), **options):
    needs = Dependencies(after=after, after_any=after_any, after_failure=after_failure)
    needs = needs if needs != Dependencies() else None
    job = builders.new_job(vram="1G", **options)._replace(dependencies=needs)
    return [receipt.id for receipt in rig.store.submissions.submit([job] * number)]


def settle(rig):
    while rig.command("ZCOUNT", keys.DELAYS, "-inf", rig.uptime()):
        rig.leader.fire_timers()


def ready(rig, ids):
    return [job.id for job in rig.store.jobs.get_all(ids) if job.is_ready]


@pytest.mark.parametrize(("code", "strict_state"), [(0, "queued"), (1, "cancelled")])
def test_after_needs_success_and_after_any_only_an_end(rig, code, strict_state):
    first, member = rig.run()
    [strict], [loose] = submit(rig, after=[first]), submit(rig, after_any=[first])
    assert ready(rig, [strict, loose]) == []
    rig.finish(member, exit_code=code)
    [late] = submit(rig, after=[first])
    settle(rig)
    assert [rig.job(id).state for id in (strict, late)] == [strict_state] * 2
    assert ready(rig, [strict, loose, late]) == ([loose] if code else [strict, loose, late])


def test_one_failure_cancels_a_whole_chain_at_once_and_retry_mends_it(rig):
    slow, failing = submit(rig, 2)
    [second] = submit(rig, after=[slow, failing])
    third = submit(rig, 600, after=[second])
    rig.store.control.hold([rig.job(third[0])])
    rig.cancel(failing)
    settle(rig)
    assert rig.store.jobs.counts()["cancelled"] == 602
    assert rig.job(second).reason == f"job {failing}, which it needs, ended as cancelled"

    rig.store.control.retry(rig.store.jobs.get_all([*third, second, failing]))
    settle(rig)
    assert (rig.store.jobs.counts()["cancelled"], ready(rig, [failing, second, *third])) == (
        0,
        [failing],
    )


def test_thousands_wait_for_thousands_at_one_gate(rig):
    first = submit(rig, 3000)
    second = submit(rig, 2000, after_any=first)
    assert len(rig.command("KEYS", keys.GATE + "*")) == 1
    rig.store.control.cancel(rig.store.jobs.get_all(first[1:]), by="ada")
    settle(rig)
    assert ready(rig, second) == []
    rig.cancel(first[0])
    settle(rig)
    assert ready(rig, second) == second
    assert [
        key for name in (keys.GATE, keys.WATCHERS) for key in rig.command("KEYS", name + "*")
    ] == []


def test_a_slot_passes_on_when_its_job_ends_or_is_held(rig):
    ids = submit(rig, 5, group="g", max_running=2, retries=1)
    assert (ready(rig, ids), rig.place()) == (ids[:2], 2)
    rig.claim(rig.member(ids[0]))
    rig.finish(rig.member(ids[0]), exit_code=1)
    assert ready(rig, ids) == ids[:1]
    rig.cancel(ids[1])
    rig.store.control.hold([rig.job(ids[0])])
    rig.store.control.release([rig.job(ids[0])])
    assert ready(rig, ids) == ids[2:4]


def test_the_latest_cap_of_a_group_holds(rig):
    ids = submit(rig, 3, group="g", max_running=1) + submit(rig, 10, group="g", max_running=4)
    assert ready(rig, ids) == ids[:4]
    rig.cancel(ids[0])
    assert ready(rig, ids) == ids[1:5]
    ids += submit(rig, 1, group="g", max_running=2)
    assert ready(rig, ids) == ids[1:3]


def test_a_cap_can_change_by_more_than_one_batch(rig):
    ids = submit(rig, 700, group="g", max_running=1) + submit(rig, 1, group="g", max_running=600)
    settle(rig)
    assert ready(rig, ids) == ids[:600]
    ids += submit(rig, 1, group="g", max_running=3)
    settle(rig)
    assert ready(rig, ids) == ids[:3]


def test_a_retry_after_its_dependency_has_expired_needs_to_have_run_before(rig):
    needed, member = rig.run()
    ran, never_ran = submit(rig, 2, after=[needed])
    rig.cancel(never_ran)
    rig.finish(member)
    settle(rig)
    rig.finish(rig.start(ran), exit_code=1)
    rig.command("ZADD", keys.ENDED, "-inf", needed)
    rig.leader.expire()
    refusals = rig.store.control.retry(rig.store.jobs.get_all([ran, never_ran]))
    assert refusals == [None, "dependency_expired"]
    assert (rig.job(ran).is_ready, rig.job(never_ran).state) == (True, "cancelled")


@pytest.mark.parametrize(("codes", "state"), [((0, 0), "cancelled"), ((1, 0), "queued")])
def test_after_failure_waits_for_all_and_needs_one_to_fail(rig, codes, state):
    (first, one), (second, other) = rig.run(vram="1G"), rig.run(vram="1G")
    [early] = submit(rig, after_failure=[first, second])
    rig.finish(one, exit_code=codes[0])
    settle(rig)
    assert (rig.job(early).state, ready(rig, [early])) == ("queued", [])
    rig.finish(other, exit_code=codes[1])
    [late] = submit(rig, after_failure=[first, second])
    settle(rig)
    assert [rig.job(id).state for id in (early, late)] == [state] * 2
    assert ready(rig, [early, late]) == ([early, late] if state == "queued" else [])


def test_a_job_may_be_held_when_its_dependency_fails_and_then_released(rig):
    [first] = submit(rig)
    [second] = submit(rig, after=[first], if_unmet="hold")
    rig.cancel(first)
    settle(rig)
    assert (
        rig.job(second).info().reason
        == f"held, since job {first}, which it needs, ended as cancelled"
    )
    rig.store.control.release([rig.job(second)])
    assert (ready(rig, [second]), rig.job(second).info().reason) == ([second], None)


def test_jobs_that_are_submitted_held_are_all_held(rig):
    ids = submit(rig, 3, hold=True)
    assert ([rig.job(id).held for id in ids], rig.plan()) == ([True] * 3, [])


def test_the_dependents_of_a_job_are_those_that_its_cancellation_takes(rig):
    [first] = submit(rig)
    [needs], _ = submit(rig, after=[first]), submit(rig, after_any=[first])
    [holds] = submit(rig, after=[needs], if_unmet="hold")
    _, [in_turn] = submit(rig, after=[holds]), submit(rig, after=[needs])
    found = builders.service(rig.store).dependents(Selection([str(first)]))
    assert found == ([needs, in_turn], [holds])
    rig.cancel(first)
    settle(rig)
    assert rig.store.jobs.in_states(["cancelled"]) == [first, needs, in_turn]
    assert rig.job(holds).held


def test_pruning_starts_no_job_that_should_not_run(rig):
    first, member = rig.run()
    [second] = submit(rig, after=[first])
    refusals = rig.store.control.prune(rig.store.jobs.get_all([second, first]), "eve", binds=True)
    assert (refusals, rig.job(first).bound_by) == (["dependent", None], "eve")
    rig.cancel(first)
    rig.finish(member, "stopped", 143)
    settle(rig)
    assert [(j.state, j.pruned) for j in map(rig.job, (first, second))] == [
        ("cancelled", False)
    ] * 2


def test_withdrawn_placements_keep_to_a_cap_that_was_lowered_meanwhile(rig):
    placed = submit(rig, 2, group="g", max_running=2)
    rig.place()
    later = submit(rig, group="g", max_running=1)
    rig.silence()
    assert len(ready(rig, placed + later)) == 1
