"""`update`, `retry` with new resources, `cancel --all`, and the filters of listings."""

from datetime import timedelta

import pytest

from tests.store.test_admin_policy import _accounts, lab, submit  # noqa: F401
from tests.support import builders
from vramq.broker.errors import InputError
from vramq.broker.store import keys
from vramq.service.models import JobFilter, Selection, Update


def update(service, job_id, **options):
    return service.update(Selection([str(job_id)]), Update.parse(options)).refused.get(job_id)


@pytest.mark.parametrize(
    ("before", "change"),
    [
        ({}, {"vram": "8G"}),
        ({"vram": "8G"}, {"vram": "auto"}),
        ({"vram": "8G", "cpus": 4}, {"gpus": 2}),
        ({"gpus": 0}, {"gpus": 1, "vram": "2G"}),
        ({"time": "1h", "resumable": True, "signal": "USR1@2m"}, {"time": "3h", "priority": 5}),
        ({"require": {}, "model": "m"}, {"cpus": 0.5, "mem": "1G"}),
    ],
)
@pytest.mark.parametrize("operation", ["update", "retry"])
def test_a_changed_job_is_as_if_submitted_so(store, before, change, operation):
    rig, ada, *_ = lab(store)
    changed, fresh = submit(ada, **before), submit(ada, **before | change)
    if operation == "retry":
        rig.cancel(changed)
    assert getattr(ada, operation)(Selection([str(changed)]), Update.parse(change)).changed == [1]
    first, second = ada.details(changed), ada.details(fresh)
    assert (first.spec, first.job.shape) == (second.spec, second.job.shape)
    assert len(store.cluster_state.current().ready_sets) == 1


def test_a_job_without_cards_drops_its_vram_and_gets_a_core(store):
    _, ada, *_ = lab(store)
    update(ada, submit(ada, vram="8G"), gpus=0)
    assert ada.get(1).shape == ada.get(submit(ada, gpus=0)).shape


def test_a_placed_job_is_placed_again_with_its_new_size(store):
    rig, ada, *_ = lab(store)
    job_id = submit(ada, vram="1G")
    rig.place()
    assert update(ada, job_id, vram="20G") is None
    assert rig.start(job_id).bookings[0].vram_mb == 20 << 10
    assert len(rig.job(job_id).attempts) == 1


def test_new_vram_replaces_what_a_job_had_grown_to(store):
    rig, ada, *_ = lab(store)
    rig.cancel(submit(ada, vram="1G"))
    rig.command("HSET", f"{keys.JOB}1", "grown_mb", 4096, "least_mb", 4096)
    ada.retry(Selection(["1"]), Update.parse({"vram": "2G"}))
    assert rig.start(1).bookings[0].vram_mb == 2048


@pytest.mark.parametrize(
    ("before", "change", "message"),
    [
        ({}, {}, "Say what to change"),
        ({}, {"vram": "99G"}, "Job 2: .* Nothing was changed"),
        ({}, {"gpu_type": "Z9"}, "Job 2: "),
        ({}, {"time": "3h"}, "at most 2h"),
        ({}, {"priority": 5}, "at most 4"),
        ({}, {"deadline": "2001-01-01"}, "has passed"),
        ({}, {"name": "other"}, "name cannot change"),
        ({"gpus": 0}, {"vram": "1G"}, "Job 2: A job with --gpus 0"),
        ({"signal": "USR1@10m"}, {"time": "5m"}, "Job 2: --signal .* needs a longer --time"),
    ],
)
def test_one_bad_change_changes_no_job(store, before, change, message):
    _, ada, *_ = lab(store, max_time="2h", max_priority=4)
    ids = [submit(ada), submit(ada, **before)]
    jobs = ada.find(ids)
    with pytest.raises(InputError, match=message):
        ada.update(Selection(["2", "1"]), Update.parse(change))
    assert ada.find(ids) == jobs


def test_a_running_job_changes_its_time_and_deadline_but_not_its_size(store):
    rig, ada, *_ = lab(store)
    job_id = submit(ada, vram="1G", time="1h", deadline="2h")
    rig.start(job_id)
    assert update(ada, job_id, vram="2G", time="5h") == "running"
    assert update(ada, job_id, time="0.001s") == "past_limit"
    assert rig.member(job_id).time_s is None
    assert update(ada, job_id, time="4h", deadline="5h") is None
    [running] = store.hosts.find("a").running
    job = rig.job(job_id)
    assert rig.member(job_id).time_s == ada.details(job_id).spec.time_s == 4 * 3600
    assert running.ends_by - running.since == pytest.approx(4 * 3600)
    assert rig.command("ZSCORE", keys.TIMERS, f"deadline:{job_id}") == job.deadline
    assert job.deadline - job.submitted_at >= 5 * 3_600_000


def test_asking_for_little_time_and_then_for_more_counts_as_an_overrun(store):
    rig, ada, *_ = lab(store)
    member = rig.start(submit(ada, time="0.001s"))
    update(ada, 1, time="1h")
    rig.finish(member)
    assert float(rig.command("HGET", keys.LIMIT_RATIOS, "ada")) > 1


def test_more_time_must_not_reach_into_another_persons_reservation(store):
    rig, ada, _, eve = lab(store)
    rig.start(submit(ada, time="1h"))
    eve.reserve("a", "bob", timedelta(hours=9), timedelta(hours=3))
    assert update(ada, 1, time="2h") is None
    with pytest.raises(InputError, match="reserved for 'bob'"):
        update(ada, 1, time="4h")


def test_cancelling_all_takes_only_the_callers_live_jobs_in_those_states(store):
    rig, ada, bob, _ = lab(store)
    rig.finish(rig.start(submit(ada)))
    rig.start(submit(ada))
    queued, _ = submit(ada), submit(bob)
    assert ada.cancel(Selection(is_all=True, states=["queued"])).changed == [queued]
    assert ada.cancel(Selection(is_all=True)).changed == [2]
    assert ada.states([1, 2, 3, 4]) == ["complete", "stopping", "cancelled", "queued"]


def test_a_job_that_starts_meanwhile_is_spared(rig):
    job = rig.job(rig.submit())
    rig.start(job.id)
    assert rig.store.control.cancel([job], "ada", spare_started=True) == ["running"]
    assert rig.job(job.id).state == "running"


def test_listings_and_usage_keep_to_their_period_and_owner(store):
    rig, ada, bob, _ = lab(store)
    rig.finish(rig.start(submit(ada)))
    submit(ada), submit(bob)

    def listed(**wanted):
        return [job.id for job in ada.list_jobs(JobFilter(**wanted)).jobs]

    later = rig.job(1).info().finished_at + timedelta(milliseconds=1)
    assert listed(mine=True, since=timedelta(hours=1)) == [1, 2]
    assert listed(since=later) == [2, 3]
    assert (ada.usage(None, later)["ada"].jobs, ada.usage(None, timedelta(hours=1))) == (1, {})
    with pytest.raises(InputError, match="--until must be later"):
        ada.usage(timedelta(days=1), timedelta(days=2))


def between_its_reads(monkeypatch, target, name, action):
    """Does the action once, just before the next call of that method."""
    real, actions = getattr(target, name), [action]

    def interrupted(*arguments, **options):
        if actions:
            actions.pop()()
        return real(*arguments, **options)

    monkeypatch.setattr(target, name, interrupted)


def test_two_updates_at_once_both_hold(rig, monkeypatch):
    job_id = rig.submit(vram="1G")

    def change(**values):
        changes = builders.service(rig.store).update(Selection([str(job_id)]), Update.parse(values))
        assert changes.changed == [job_id]

    between_its_reads(monkeypatch, rig.store.control, "update", lambda: change(time="2h"))
    change(vram="8G")
    request = rig.job(job_id).shape.request
    assert (request.vram_mb, request.time_s, rig.store.jobs.spec(job_id).time_s) == (
        8192,
        7200,
        7200,
    )


@pytest.mark.parametrize("read", ["shape", "spec"])
def test_a_reader_sees_a_job_before_or_after_an_update(rig, monkeypatch, read):
    job_id, service = rig.submit(time="1h"), builders.service(rig.store)
    between_its_reads(
        monkeypatch,
        *((rig.store.connection, "command") if read == "shape" else (rig.store.jobs, "spec")),
        lambda: service.update(Selection([str(job_id)]), Update.parse({"time": "2h"})),
    )
    found = service.details(job_id)
    assert (found.job.damage, found.job.shape.request.time_s, found.spec.time_s) == (
        None,
        7200,
        7200,
    )


def test_a_time_limit_that_cannot_reach_its_host_is_refused(rig):
    job_id, _ = rig.run(time="1h")
    rig.store.hosts.leave(rig.host_id(), away=True)
    changes = builders.service(rig.store).update(Selection(["1"]), Update.parse({"time": "2h"}))
    assert (changes.refused, rig.job(job_id).shape.request.time_s) == ({1: "host_silent"}, 3600)
