"""Order, deadlines, preemption and `why`, on a running stack with two 24 GiB cards."""

import pytest

from tests.support.processes import until


def fill(lab, **options):
    jobs = [lab.gated(vram=None, **options) for _ in range(2)]
    for each in jobs:
        each.started()
    return jobs


def start_order(lab, jobs):
    infos = lab.client.wait(jobs, 60)
    return [infos.index(info) for info in sorted(infos, key=lambda info: info.started_at)]


def test_short_work_goes_first_by_its_time_or_by_like_jobs(lab, tmp_path):
    lab.submit("true", cwd=tmp_path).result(60)
    first, _ = fill(lab)
    jobs = [lab.submit("true", vram=None, time=time) for time in ("9h", "1h")]
    jobs.append(lab.submit("true", vram=None, cwd=tmp_path))
    assert "It comes after 2 jobs" in lab.run("why", jobs[0].id).stdout
    first.exit()
    assert start_order(lab, jobs) == [2, 1, 0]


def test_a_flood_does_not_bury_another_owners_job(lab):
    first, _ = fill(lab, owner="third")
    flood = lab.client.submit_many([{"command": ["true"], "time": "1m", "owner": "flood"}] * 80)
    other = lab.submit("true", vram=None, time="1h", owner="other")
    first.exit()
    assert start_order(lab, [other, *flood]).index(0) < 40


@pytest.mark.slow
def test_fifo_and_caps_are_settings_that_why_knows(new_site):
    site = new_site(VRAMQ_ORDER="fifo", VRAMQ_MAX_GPUS_PER_OWNER=1).up()
    first = site.gated(vram=None)
    first.started()
    jobs = [site.submit("true", vram=None, time=time) for time in ("9h", "1h")]
    assert site.submit("true", owner="other").wait(60).state == "complete"
    assert "Even alone" in site.run("submit", "--gpus", 2, "true", status=2).stderr
    assert "would hold 2 GPUs, over the cap of 1" in site.run("why", jobs[0].id).stdout
    first.exit()
    assert start_order(site, jobs) == [0, 1]


def test_a_job_past_its_deadline_times_out_queued_or_running(new_site):
    site = new_site().up()
    assert site.json("status")["deadline_hit_rate"] is None
    site.submit("true", deadline="1h").result(60)
    running = site.gated(gpus=2, vram=None, deadline="4s")
    running.started()
    queued = site.submit("true", begin="1h", deadline="1s")
    for job, attempts in ((queued, 0), (running.job, 1)):
        info = job.wait(60)
        assert (info.state, info.reason, info.attempts) == (
            "timed_out",
            "passed its deadline",
            attempts,
        )
    assert site.json("status")["deadline_hit_rate"] == 1 / 3
    running.exit()
    site.run("retry", running.job.id)
    assert (running.job.wait(60).state, running.job.info().deadline) == ("complete", None)


def test_a_deadline_at_risk_is_flagged_everywhere(lab, tmp_path):
    fill(lab, time="5h", cwd=tmp_path)
    safe = lab.run("submit", "--parsable", "--time", "1h", "--deadline", "2d", "--", "sleep", 1)
    risky = lab.run("submit", "--parsable", "--time", "1h", "--deadline", "3h", "--", "sleep", 1)
    assert (safe.stderr, "not expected to meet its deadline" in risky.stderr) == ("", True)
    assert [job["id"] for job in lab.json("ls") if job["at_risk"]] == [int(risky.stdout)]
    assert lab.json("status")["deadlines_at_risk"] == [int(risky.stdout)]
    assert "deadline at risk" in lab.run("ls").stdout
    assert "1 job may miss a deadline" in lab.run("status").stdout


def test_a_preempted_job_saves_its_work_and_runs_again_under_its_id(lab, tmp_path):
    script = "trap 'echo saved; exit 0' TERM; [ $VRAMQ_ATTEMPT = 1 ] || exit 0; "
    script += "touch up; sleep 600 & wait"
    lab.gated(vram=None).started()
    spared = lab.gated(vram="4G", preemptible=True)
    victim = lab.submit("sh", "-c", script, vram="20G", preemptible=True, cwd=tmp_path)
    spared.started()
    until((tmp_path / "up").exists)
    urgent = lab.submit("true", vram="16G", priority=5)
    assert (urgent.wait(60).state, victim.wait(60).attempts) == ("complete", 2)
    assert (victim.info().state, victim.logs(), len(spared.starts())) == ("complete", "saved\n", 1)
    assert f"preempted by job {urgent.id}" in lab.run("show", victim.id).stdout


def test_why_and_dry_run_give_cards_and_a_start(lab, tmp_path):
    last = lab.store.jobs.last_id()
    assert (
        "would start now on lab:0" in lab.run("submit", "--dry-run", "--vram", "8G", "true").stdout
    )
    assert (
        "would start now" in lab.run("submit", "--dry-run", "--begin", "2020-01-01", "true").stdout
    )
    assert (
        "No card holds" in lab.run("submit", "--dry-run", "--vram", "99G", "true", status=2).stderr
    )
    assert lab.store.jobs.last_id() == last
    # A wait of days is shown in whole hours, so this one reads the same for half an hour.
    for time in ("5d", "2d3h30m"):
        lab.gated(vram=None, time=time, cwd=tmp_path).started()
    job = lab.submit("true", vram="8G", time="1m")
    for text in (lab.run("why", job.id).stdout, lab.run("submit", "--dry-run", "true").stdout):
        assert f"lab gpu0 has 0.0 GiB: 24.0 booked by job {last + 1}." in text
        assert "Feasible cards: lab:0, lab:1. Suggested: lab:1." in text
        assert "Estimated start: in 2d03h," in text
    assert lab.json("why", job.id)["suggested"] == ["lab:1"]
    assert "lab gpu0 had 24.0 GiB free" in lab.json("show", last + 1)["rationale"]


def test_place_overrides_the_planner_but_not_capacity(lab):
    lab.gated(vram="20G").started()
    job = lab.submit("true", vram="8G", begin="1h")
    assert "lab gpu0 has 4.0 GiB" in lab.run("place", job.id, "lab:0", status=1).stderr
    assert "needs 1 GPU" in lab.run("place", job.id, "lab:0,1", status=2).stderr
    lab.run("place", job.id, "lab:1")
    assert (job.wait(60).state, job.info().gpus) == ("complete", [1])
    assert "with `vramq place`" in lab.json("show", job.id)["rationale"]
    assert "Only a queued job" in lab.run("place", job.id, "lab:1", status=1).stderr
