"""A job that is stopped gets to save its work, however it was launched and why it is stopped."""

import os
import signal
import sys

import pytest

from tests.support.processes import alive, kill, until
from tests.support.site import JOBS
from vramq.gpu_worker import spool

SAVER = f"{sys.executable} {JOBS / 'saver.py'} ."
WHOLE = "42 after 1 signal"


def start(stage, folder, script, grace="1h"):
    stage.place(["bash", "-c", script], cwd=folder, grace=grace)
    worker = stage.worker()
    monitor = stage.wake(worker)
    until((folder / "ready").exists)
    return worker, monitor


def cancel(stage, worker, monitor):
    stage.rig.cancel(stage.job_id)
    stage.wake(worker)
    monitor.join()


@pytest.mark.parametrize(
    "script",
    [
        f"exec {SAVER} fork",
        f"exec {SAVER} spawn",
        f"exec {SAVER} forkserver",
        f"{SAVER} fork; echo not reached",
        f"({SAVER} fork; true) & wait",
        f"trap 'echo trapped' TERM; ({SAVER} fork; true)",
        f"{SAVER} fork 2>&1 | cat | tee copy",
        f"exec > >(tee copy); {SAVER} fork; true",
        f"timeout 1h {SAVER} fork",
        f"timeout 1h {SAVER} fork; true",
        f"trap 'kill 0' EXIT; {SAVER} fork",
        f"trap 'kill 0' TERM; {SAVER} fork & wait",
    ],
    ids=lambda script: script.replace(SAVER, "saver"),
)
def test_a_cancelled_job_saves_with_its_workers_alive(stage, tmp_path, script):
    cancel(stage, *start(stage, tmp_path, script))
    assert (tmp_path / "checkpoint").read_text() == WHOLE
    assert (stage.job().state, "saving" in stage.log()) == ("cancelled", True)


def test_a_job_saves_when_its_host_shuts_down(stage, tmp_path):
    _, monitor = start(stage, tmp_path, f"{SAVER} fork; true")
    os.kill(spool.peek(stage.file)["supervisor"], signal.SIGTERM)
    monitor.join()
    assert ((tmp_path / "checkpoint").read_text(), stage.job().state) == (WHOLE, "queued")


def test_a_job_saves_when_its_supervisor_is_killed(stage, tmp_path):
    _, monitor = start(stage, tmp_path, f"{SAVER} fork; true")
    kill(spool.peek(stage.file)["supervisor"])
    monitor.join()
    assert ((tmp_path / "checkpoint").read_text(), stage.job().state) == (WHOLE, "queued")


def test_workers_are_signalled_once_their_parent_has_gone(stage, tmp_path):
    code = (
        "import os, signal, time\n"
        "if not os.fork(): open('worker', 'w').write(str(os.getpid())); time.sleep(3600)\n"
        "signal.signal(signal.SIGTERM, lambda *_: os._exit(0))\n"
        "open('ready', 'w'); time.sleep(3600)"
    )
    running = start(stage, tmp_path, f'exec {sys.executable} -c "{code}"')
    worker = int(
        until(lambda: (tmp_path / "worker").exists() and (tmp_path / "worker").read_text())
    )
    cancel(stage, *running)
    assert (stage.job().state, alive(worker)) == ("cancelled", False)


def test_a_job_whose_background_work_was_ended_says_so(stage):
    job = stage.run(["sh", "-c", "sleep 600 & sleep 600 &"])
    assert job.state == "complete"
    assert job.reason.startswith("vramq ended 2 background processes that it left running.")


@pytest.mark.parametrize("command", [f"{SAVER} fork", f"timeout 1h {SAVER} fork"])
def test_a_script_runs_its_trap_after_the_save_and_does_not_go_on(stage, tmp_path, command):
    script = f"trap 'mv checkpoint kept' EXIT; {command}; touch next"
    cancel(stage, *start(stage, tmp_path, script))
    assert ((tmp_path / "kept").read_text(), (tmp_path / "next").exists()) == (WHOLE, False)


def test_a_trap_that_tells_the_trainer_to_stop_runs_within_the_grace_time(stage, tmp_path):
    code = (
        "import signal, time; signal.signal(signal.SIGTERM, lambda *_: None); "
        "open('ready', 'w'); time.sleep(3600)"
    )
    script = f"""trap 'kill -USR1 $!; exit 7' TERM; {sys.executable} -c "{code}" & wait"""
    cancel(stage, *start(stage, tmp_path, script, grace="8s"))
    assert stage.job().exit_code == 7


def test_a_job_that_prints_as_it_saves_does_so_without_its_supervisor(stage, tmp_path):
    save = "seq 60000; touch checkpoint; exit"
    _, monitor = start(stage, tmp_path, f"trap '{save}' TERM; touch ready; sleep 600 & wait")
    kill(spool.peek(stage.file)["supervisor"])
    monitor.join()
    assert (tmp_path / "checkpoint").exists()
    assert stage.log().split() == [str(number) for number in range(1, 60001)]


def test_a_daemon_that_hides_is_ended_before_a_lost_jobs_card_is_offered(stage, tmp_path):
    daemon = "(setsid env -i sh -c 'echo $$ > daemon; exec sleep 600' <&- >&- 2>&- &)"
    script = f"{daemon}; until [ -s daemon ]; do sleep 0.01; done; touch ready; sleep 600"
    _, monitor = start(stage, tmp_path, script)
    kill(spool.peek(stage.file)["supervisor"])
    monitor.join()
    assert (stage.job().state, alive(int((tmp_path / "daemon").read_text()))) == ("queued", False)


@pytest.mark.parametrize(("code", "state"), [(0, "complete"), (3, "failed"), (143, "queued")])
def test_an_exit_that_came_before_a_shutdown_counts(stage, code, state):
    stage.place()
    monitor, pid = stage.wake(), stage.gated.started()
    # The job can be under way before its supervisor has learnt its pid.
    until(lambda: "pid" in spool.peek(stage.file))
    supervisor = spool.peek(stage.file)["supervisor"]
    os.kill(supervisor, signal.SIGSTOP)
    stage.gated.exit(code)
    until(lambda: not alive(pid))
    os.kill(supervisor, signal.SIGTERM)
    os.kill(supervisor, signal.SIGCONT)
    monitor.join()
    assert stage.job().state == state
