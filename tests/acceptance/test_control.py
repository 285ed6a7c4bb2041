"""Cancel, time limits, and the other ways to steer a job."""

import signal
import sys

import pytest

from tests.support import builders
from tests.support.processes import alive, until
from tests.support.site import JOBS
from vramq.broker.store.hosts import HostIdentity

pytestmark = pytest.mark.transports


def family(lab, tmp_path, *arguments, **options):
    job = lab.submit(sys.executable, JOBS / "family.py", tmp_path / "pids", *arguments, **options)
    until((tmp_path / "pids").exists)
    return job, [int(pid) for pid in (tmp_path / "pids").read_text().split()]


def test_cancel_ends_every_descendant(lab, tmp_path):
    job, pids = family(lab, tmp_path, grace="1s")
    assert lab.run("cancel", job.id).stdout == f"Cancelled job {job.id}.\n"
    assert "was cancelled by" in lab.run("wait", job.id, status=143).stderr
    assert not any(map(alive, pids))


def test_vram_stays_booked_until_the_last_descendant_is_gone(lab, tmp_path):
    job, (*polite, stubborn) = family(lab, tmp_path, grace="1h", gpus=2, vram="20G")
    successor = lab.gated(vram="20G")
    job.cancel()
    until(lambda: not any(map(alive, polite)))
    lab.barrier()
    assert (job.info().state, successor.job.info().state) == ("stopping", "queued")
    lab.submit("kill", "-9", stubborn, gpus=0, vram=None)
    assert job.wait(60).state == "cancelled"
    successor.started()


def test_a_time_limit_ends_every_descendant(lab, tmp_path):
    script = f"trap '' TERM; setsid sleep 600 & echo $! > {tmp_path}/pid; sleep 600"
    info = lab.submit("sh", "-c", script, time="2s", grace="0s").wait(60)
    assert (info.state, info.reason) == ("timed_out", "passed its time limit of 2s")
    assert not alive(int((tmp_path / "pid").read_text()))


def test_what_a_job_leaves_behind_is_ended(lab, tmp_path):
    job, pids = family(lab, tmp_path, "--leave", grace="1s")
    assert job.wait(60).state == "complete"
    assert not any(map(alive, pids))


def test_a_job_may_save_its_work_after_sigterm(lab, tmp_path):
    save = (
        "touch asked; until [ -e go ]; do sleep 0.05; done; sleep 1 && echo whole > saved; exit 0"
    )
    script = f"trap '{save}' TERM; touch ready; while :; do sleep 0.05; done"
    job = lab.submit("sh", "-c", script, cwd=tmp_path)
    until((tmp_path / "ready").exists)
    job.cancel()
    until((tmp_path / "asked").exists)
    (tmp_path / "go").touch()
    assert "was cancelled" in lab.run("wait", job.id, status=1).stderr
    assert (tmp_path / "saved").read_text() == "whole\n"


def test_hold_release_and_update_decide_who_goes_next(lab):
    blocker = lab.gated(gpus=2, vram=None)
    blocker.started()
    first, second, third = (lab.gated(gpus=2, vram=None) for _ in range(3))
    lab.run("hold", first.job.id)
    lab.run("update", third.job.id, "--priority", 5)
    assert "Only a queued job" in lab.run("hold", blocker.job.id, status=1).stderr
    for running, following in ((blocker, third), (third, second)):
        running.exit()
        following.started()
    second.exit()
    second.job.wait(60)
    lab.barrier()
    assert (first.job.info().state, first.job.info().reason) == ("queued", "held")
    lab.run("release", first.job.id)
    first.started()


def test_retry_reopens_the_same_id(lab):
    gated = lab.gated()
    gated.started()
    assert "is running" in lab.run("retry", gated.job.id, status=1).stderr
    gated.exit(4)
    gated.job.wait(60)
    gated.exit(0)
    lab.run("retry", gated.job.id)
    info = gated.job.wait(60)
    assert (info.state, info.attempts, info.exit_code) == ("complete", 2, 0)


def test_ranges_and_groups(lab):
    ids = [lab.submit("true", begin="1h", group="later").id for _ in range(5)]
    lab.run("cancel", f"{ids[0]},{ids[2]}-{ids[3]}")
    states = [job["state"][0] for job in lab.json("ls", "--group", "later")]
    assert states == ["c", "q", "c", "c", "q"]
    assert lab.run("cancel", "--group", "later").stdout == "Cancelled 2 jobs.\n"
    assert "cancelled ones by id" in lab.run("retry", "--group", "later").stderr
    lab.run("retry", f"{ids[0]}-{ids[4]}")
    lab.run("wait", "--group", "later")


def test_another_owners_job_needs_their_name(lab):
    mine, theirs = lab.submit("true", begin="1h"), lab.submit("true", begin="1h", owner="bob")
    refused = lab.run("cancel", mine.id, theirs.id, status=2)
    assert "belongs to 'bob', so nothing was changed" in refused.stderr
    assert (mine.info().state, theirs.info().state) == ("queued", "queued")
    assert lab.json("show", "last")["id"] == mine.id
    lab.run("cancel", "last", "--owner", "bob")
    assert theirs.info().reason == f"cancelled by {mine.info().owner}"


def test_wait_on_several_exits_1_unless_all_completed(lab):
    good, bad = lab.submit("true"), lab.submit("sh", "-c", "exit 3")
    assert f"Job {bad.id} (sh) failed" in lab.run("wait", good.id, bad.id, status=1).stderr
    late = lab.submit("true", begin="1h")
    assert "will go on" in lab.run("wait", late.id, "--timeout", "0.1s", status=124).stderr


def test_ctrl_c_leaves_the_job_running(lab):
    gated = lab.gated()
    follower = lab.spawn(
        "logs", "-f", gated.job.id, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)
    )
    until(lambda: "began" in follower.log.read_text())
    follower.send_signal(signal.SIGINT)
    assert follower.wait(60) == 130
    assert f"Job {gated.job.id} goes on" in follower.log.read_text()
    assert alive(gated.started())


def test_remove_host_says_what_will_go_and_asks_first(lab):
    host_id = HostIdentity("retired", "its identity")
    lab.store.hosts.register(host_id, builders.inventory("retired"))
    lab.store.hosts.leave(host_id, away=True)
    job = lab.submit("true", host="retired")
    refusal = lab.run("remove-host", "retired", status=2).stderr
    assert "This removes retired, with 0 drains and 0 reservations" in refusal
    assert f"Job {job.id} can run only there" in lab.run("remove-host", "retired", "--yes").stdout
    assert "retired" not in lab.run("workers").stdout
    lab.run("update", job.id, "--host", "lab")
    assert job.wait(60).state == "complete"
