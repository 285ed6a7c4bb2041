"""The daily totals of what jobs have used, which outlast their records."""

import json
from datetime import timedelta

import pytest

from tests.support import builders
from tests.support.processes import until
from vramq.broker.model.attempts import Findings, Observation
from vramq.broker.model.constants import DAY_MS
from vramq.broker.model.hosts import Reading
from vramq.broker.model.jobs import moment
from vramq.broker.store import keys

HOUR_MS = 3_600_000


def amend(rig, job, change):
    field = f"attempt:{len(rig.job(job).attempts)}"
    attempt = json.loads(rig.command("HGET", f"{keys.JOB}{job}", field))
    change(attempt)
    rig.command("HSET", f"{keys.JOB}{job}", field, json.dumps(attempt))


def run_for(rig, hours, **options):
    """Returns the id and the member of a job that has run for so long."""
    job, member = rig.run(**options)
    amend(rig, job, lambda a: a.update(started_at=a["started_at"] - round(hours * HOUR_MS)))
    rig.command("HINCRBY", f"{keys.JOB}{job}", "submitted_at", -round(hours * HOUR_MS))
    return job, member


def usage(rig, since=None, until=None, by="owner", field="gpu_hours"):
    found = builders.service(rig.store).usage(since, until, by)
    return {key: (each.jobs, round(getattr(each, field), 2)) for key, each in found.items()}


def expire_records(rig):
    rig.pass_uptime(31 * 86400)
    assert not any(rig.store.jobs.counts().values())


PERIODS = {
    "all of it": (None, None, 50),
    "an age within its run": (timedelta(hours=30), None, 15),
    "a part of a day": (timedelta(hours=30), timedelta(hours=28), 1),
    "up to a moment": (None, timedelta(hours=90), 5),
}


@pytest.mark.parametrize(("since", "until", "hours"), PERIODS.values(), ids=PERIODS)
def test_a_period_has_the_same_total_before_and_after_the_job_ends(rig, since, until, hours):
    _, member = run_for(rig, 100, vram="12G", owner="ada")
    assert usage(rig, since, until) == {"ada": (1, hours)}
    rig.finish(member)
    assert usage(rig, since, until) == {"ada": (1, hours)}


def test_totals_outlast_the_records_and_the_cards(rig):
    rig.join("b", cards=[("A100", 80)] * 2)
    rig.finish(run_for(rig, 10, vram="40G", gpus=2, owner="ada")[1])
    rig.finish(run_for(rig, 3, vram="12G", host="a", owner="bob")[1])
    rig.finish(run_for(rig, 3, gpus=0, host="a", owner="bob")[1])
    rig.join("b", cards=[])
    expire_records(rig)
    assert usage(rig) == {"ada": (1, 10), "bob": (2, 1.5)}
    assert usage(rig, by="host") == {"b": (1, 10), "a": (2, 1.5)}
    assert usage(rig, by="model") == {"A100": (1, 10), "Card 24": (1, 1.5), "no GPU": (1, 0)}


def test_months_add_up_and_each_is_the_report_between_its_dates(rig):
    rig.finish(run_for(rig, 70 * 24, owner="ada")[1])
    expire_records(rig)
    months = usage(rig, by="month")
    assert sum(hours for _, hours in months.values()) == pytest.approx(70 * 24, abs=0.05)
    _, whole, following, *_ = months
    dates = (moment(0).replace(*map(int, each.split("-"))) for each in (whole, following))
    assert usage(rig, *dates) == {"ada": months[whole]}
    assert (months[whole][0], months[whole][1] % 24) == (1, 0)


def test_a_job_whose_record_is_gone_counts_for_the_whole_of_the_first_day(rig):
    rig.finish(run_for(rig, 100, owner="ada")[1])
    expire_records(rig)
    now = rig.store.connection.now()
    calendar = rig.store.usage.calendar()
    midnight = calendar.midnight(calendar.day_of(now) - 2)
    hours = usage(rig, moment(midnight + DAY_MS // 2))["ada"][1]
    assert hours == pytest.approx((now - midnight) / HOUR_MS, abs=0.02)


def test_every_attempt_counts_but_the_job_only_once(rig):
    job, member = run_for(rig, 2, retries=1, owner="ada")
    rig.finish(member, exit_code=1)
    assert usage(rig) == {"ada": (1, 2)}
    member = rig.start(job)
    amend(rig, job, lambda attempt: attempt.update(started_at=attempt["started_at"] - HOUR_MS))
    rig.finish(member)
    assert usage(rig) == {"ada": (1, 3)}


def test_an_attempt_that_was_lost_and_returns_is_not_counted_twice(rig):
    job, member = run_for(rig, 30, on_lost="requeue", owner="ada")
    rig.silence()
    assert (rig.job(job).state, usage(rig)) == ("queued", {"ada": (1, 30)})
    rig.beat()
    assert (rig.job(job).state, usage(rig)) == ("running", {"ada": (1, 30)})
    rig.finish(member)
    assert usage(rig) == {"ada": (1, 30)}


def test_vram_counts_as_it_was_used_over_time_and_a_card_as_it_was_busy(rig):
    job, member = run_for(rig, 4, vram="12G", owner="ada")

    def hold(gib, hours):
        seen = Observation(cpu_s=0, idle_s=0, charted_mb=gib * 1024)
        found = Findings(peak_vram_mb=10240, busy_percent=25, busy_basis="settled")
        news = {"observations": {member.token: seen}, "findings": {member.token: found}}
        rig.store.hosts.heartbeat(rig.host_id(), Reading(), **news)

        def backdate(attempt):
            attempt["members"][0]["vram_use"][2] -= hours * HOUR_MS

        amend(rig, job, backdate)

    def figures():
        fields = ("booked_gib_hours", "used_gib_hours", "used_gpu_hours", "idle_gpu_hours")
        return [usage(rig, field=field)["ada"][1] for field in fields]

    hold(10, hours=1)
    hold(2, hours=3)
    assert figures() == [48, 16, 0.5, 1.5]
    rig.finish(member)
    expire_records(rig)
    assert figures() == [48, 16, 0.5, 1.5]


def test_a_dead_host_counts_only_until_it_was_last_heard_from(rig):
    run_for(rig, 100, owner="ada")
    rig.silence()
    rig.command("HINCRBY", f"{keys.HOST}a", "last_heartbeat", -70 * HOUR_MS)
    rig.store.hosts.give_up("a")
    assert usage(rig) == {"ada": (1, 30)}
    assert usage(rig, timedelta(hours=80)) == {"ada": (1, 10)}


def test_a_later_attempt_is_listed_though_its_job_started_before_the_period(rig):
    job, member = run_for(rig, 0, gpus=0, retries=1, owner="ada")
    rig.finish(member, exit_code=1)
    since = rig.job(job).attempts[0].finished_at + 1
    until(lambda: rig.store.connection.now() > since)
    rig.finish(rig.start(job))
    assert usage(rig, moment(since)) == {"ada": (0, 0)}
