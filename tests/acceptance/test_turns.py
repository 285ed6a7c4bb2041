"""Jobs that save their work and go on."""

import contextlib
import re
import sys

import pytest

from tests.support.processes import alive, until
from tests.support.site import JOBS, Site

COUNTER = [sys.executable, JOBS / "counter.py"]
# It notes each signal, and ends on SIGTERM. Its `sleep` would die of any signal.
LISTENER = (
    'trap "echo USR1" USR1; trap "echo TERM; exit" TERM; '
    "sleep 600 & echo $!; while :; do wait; done"
)


@pytest.fixture(scope="module")
def _shared_lab(tmp_path_factory):
    with contextlib.closing(Site(tmp_path_factory.mktemp("lab"), VRAMQ_MIN_TURN="1s")) as site:
        yield site.up(cards="1x24G")


@pytest.fixture
def site(lab, tmp_path):
    """Each test has its own folder, so its jobs have their own kind and their own saved work."""
    lab.folder = tmp_path
    return lab


def steps(job):
    return [line for line in job.logs().splitlines() if line.startswith("step")]


def test_a_chain_of_turns_has_one_id_and_one_log(site):
    # The signal comes after a second. The job then exits with 0, which only ends its turn.
    options = ["--time", "10m", "--signal", "USR1@9m59s", "--on-timeout", "requeue"]
    site.run("submit", *options, "--wait", "--", *COUNTER, 3)
    job = site.client.job(site.store.jobs.last_id())
    assert (steps(job), job.info().state) == (["step 1", "step 2", "step 3"], "complete")
    assert "queued again at its time limit" in site.run("show", job.id).stdout


@pytest.mark.parametrize(("resumable", "state"), [(False, "complete"), (True, "timed_out")])
def test_without_requeueing_an_exit_after_the_signal_ends_the_job(site, resumable, state):
    info = site.submit(*COUNTER, 3, time="10m", signal="USR1@9m59s", resumable=resumable).wait(60)
    assert (info.state, info.attempts) == (state, 1)


def test_a_job_that_finishes_within_its_notice_is_complete(site):
    script = 'trap "echo 1 >> $VRAMQ_PROGRESS; exit 0" USR1; while :; do sleep 0.1; done'
    options = {"time": "10m", "signal": "USR1@9m59s", "on_timeout": "requeue"}
    assert site.submit("sh", "-c", script, **options).wait(60).attempts == 1


def test_asking_whether_to_stop_does_not_keep_a_child_alive(site):
    code = (
        "import multiprocessing, time, vramq; vramq.should_stop(); "
        "forks = multiprocessing.get_context('fork'); ready = forks.Event(); "
        "forks.Process(target=lambda: ready.set() or time.sleep(600), daemon=True).start(); "
        "ready.wait()"
    )
    assert site.python(code).wait(60).state == "complete"


def test_a_job_that_starts_over_in_each_turn_is_stopped(site):
    command = ["sh", "-c", "echo 0.3 >> $VRAMQ_PROGRESS; sleep 600"]
    info = site.submit(*command, time="1s", on_timeout="requeue").wait(120)
    assert (info.state, info.reason.startswith("made no progress in 3 turns")) == (
        "timed_out",
        True,
    )


def test_a_resumable_job_yields_to_a_short_one_and_keeps_its_progress(site):
    long = site.submit(*COUNTER, 2, vram=None, time="2d", resumable=True)
    until(lambda: long.info().progress == 0.5)
    short = site.gated(time="10m")
    short.started()
    info = long.info()
    assert (info.state, info.progress) == ("queued", 0.5)
    assert f"yielded to the shorter job {short.job.id}" in info.reason
    assert "in earlier turns" in site.run("why", long.id).stdout
    short.exit()
    assert (long.wait(60).state, steps(long)) == ("complete", ["step 1", "step 2"])


def test_a_preemption_gives_notice_to_listeners_alone_and_a_cancel_cuts_it_short(site):
    job = site.submit("sh", "-c", LISTENER, vram=None, resumable=True, signal="USR1@1h")
    sleeper = int(until(job.logs))
    urgent = site.submit("true", priority=5)
    until(lambda: "USR1" in job.logs())
    assert (alive(sleeper), urgent.info().state) == (True, "queued")
    job.cancel()
    assert (job.wait(60).state, job.logs().split()[1:]) == ("cancelled", ["USR1", "TERM"])
    urgent.result(60)


@pytest.mark.parametrize(
    ("script", "signal", "heard"),
    [(LISTENER, "USR1@1s", ["USR1", "TERM"]), ("echo up; exec sleep 600", "USR1@1h", [])],
    ids=["when the notice has run out", "at once if nobody listens"],
)
def test_a_preempted_job_is_stopped(site, script, signal, heard):
    job = site.submit("sh", "-c", script, vram=None, preemptible=True, signal=signal)
    until(job.logs)
    site.gated(priority=5).started()
    assert (job.info().state, job.logs().split()[1:]) == ("queued", heard)


def test_a_resumable_job_leaves_cards_that_are_reserved_for_another(site):
    job = site.submit(*COUNTER, 2, resumable=True)
    until(lambda: job.info().progress == 0.5)
    site.run("reserve", "lab", "--for", "bob", "--until", "1h")
    until(lambda: job.info().state == "queued")
    assert "since its cards are reserved" in job.info().reason
    site.run("unreserve", site.json("reservations")[0]["id"])


@pytest.mark.slow
def test_submit_says_when_a_start_is_expected(new_site):
    site = new_site().up(cards="1x24G")
    assert site.run("submit", "--time", "2d", "--resumable", "sleep", 600).stderr == ""
    until(lambda: site.client.job(1).info().state == "running")
    said = site.run("submit", "--time", "1m", "true").stderr
    assert re.match("Estimated start: in (2[0-9]m|30m00s)", said)
    assert "much shorter than job 1, which will yield to it" in site.run("why", 2).stdout
