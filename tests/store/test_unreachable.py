"""A job whose folder is away on a host, as in an outage of NFS."""

from pathlib import Path

import pytest

from tests.support.builders import service
from vramq.views.why import describe_wait


def fail_to_reach(rig, job_id):
    member = rig.start(job_id)
    rig.finish(member, "unreachable", 126)
    return member.host


def test_it_waits_says_why_and_then_runs_as_its_first_attempt(stage, tmp_path):
    (folder := tmp_path / "nfs").mkdir()
    stage.place(["sh", "-c", "echo $VRAMQ_ATTEMPT"], cwd=folder, retries=0)
    folder.rmdir()
    stage.wake().join()
    rig, job = stage.rig, stage.job()
    assert (job.state, job.attempts, rig.plan()) == ("queued", [], [])
    assert job.info().reason.startswith(f"it waits: cannot enter {folder} on a: No such file")
    reasons = " ".join(describe_wait(service(rig.store).explain(job.id))["reasons"])
    assert (str(folder) in reasons, "tried again for five minutes" in reasons) == (True, True)

    folder.mkdir()
    rig.pass_uptime(15)
    rig.place()
    stage.token = rig.member(job.id).token
    stage.wake().join()
    assert (stage.job().state, Path(rig.member(job.id).log).read_text()) == ("complete", "1\n")


@pytest.mark.parametrize(("existed", "state"), [(True, "queued"), (False, "failed")])
def test_it_waits_for_the_folder_of_its_program_if_that_ever_existed(
    stage, tmp_path, existed, state
):
    (folder := tmp_path / "env").mkdir()
    stage.place([folder / "python" if existed else folder / "mistyped" / "python"])
    folder.rmdir()
    stage.wake().join()
    assert (stage.job().state, f"{folder}" in stage.job().reason) == (state, True)


def test_a_folder_that_can_never_be_entered_fails_at_once(stage, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    stage.place(["true"], cwd=folder)
    folder.rmdir()
    folder.touch()
    stage.wake().join()
    assert (stage.job().state, "Not a directory" in stage.job().reason) == ("failed", True)


def test_it_goes_elsewhere_and_other_jobs_go_on(rig):
    rig.join("b")
    rig.join("c")
    job_id = rig.submit()
    assert [fail_to_reach(rig, job_id) for _ in "ab"] == ["a", "b"]
    other = rig.submit(priority=1)
    rig.place()
    assert (rig.member(job_id).host, rig.member(other).host) == ("c", "a")


def test_it_fails_after_five_minutes_whatever_its_retries(rig):
    job_id, waited_s = rig.submit(retries=3), 0
    while fail_to_reach(rig, job_id) and not rig.job(job_id).ended:
        while rig.job(job_id).unreachable_on:
            rig.pass_uptime(1)
            waited_s += 1
    assert (rig.job(job_id).state, len(rig.job(job_id).attempts)) == ("failed", 1)
    assert 250 < waited_s < 340


def test_a_gang_waits_as_a_whole(rig):
    rig.join("b")
    job_id = rig.submit(nodes=2)
    rig.place()
    first, second = rig.job(job_id).attempts[0].members
    rig.claim(first), rig.claim(second)
    rig.finish(second, "unreachable", 126)
    rig.finish(first, "stopped", 143)
    assert (rig.job(job_id).state, rig.job(job_id).unreachable_on, rig.plan()) == (
        "queued",
        "b",
        [],
    )
