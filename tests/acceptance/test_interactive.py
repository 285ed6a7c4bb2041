"""`vramq run`."""

import os
import signal
import sys

import psutil
import pytest

from tests.support.processes import alive, until
from tests.support.site import JOBS
from tests.support.terminal import Terminal


def last(lab):
    return lab.client.job(lab.store.jobs.last_id())


def test_a_shell_gets_its_card_the_terminal_and_ctrl_c(lab):
    terminal = Terminal(lab, "run", "--vram", "10G", "--", "bash", "--norc")
    terminal.shows("for up to 8h00m")
    terminal.type("echo $CUDA_VISIBLE_DEVICES/$VRAMQ_VRAM_MB; python -c 'breakpoint()'\n")
    terminal.shows("0/10240")
    terminal.shows("(Pdb)")
    terminal.type("import time; print(6 * 7); time.sleep(600)\n")
    terminal.shows("42")
    terminal.type("\x03")
    terminal.shows("KeyboardInterrupt")
    assert last(lab).info().state == "running"
    terminal.type("c\nexit 3\n")
    assert (terminal.process.wait(60), last(lab).wait(60).exit_code) == (3, 3)
    assert "interactive" in lab.run("retry", last(lab).id, status=1).stderr


def test_it_waits_its_turn_and_ctrl_c_cancels_that(lab):
    lab.gated(gpus=2, vram=None).started()
    terminal = Terminal(lab, "run", "true")
    terminal.shows("waits its turn")
    terminal.type("\x03")
    assert (terminal.process.wait(60), last(lab).wait(60).state) == (130, "cancelled")


@pytest.mark.parametrize("ending", ["the caller", "its child", "cancel", "time"])
def test_nothing_outlives_the_booking(lab, tmp_path, ending):
    options = ["--grace", "0.5s", "--time", "4s" if ending == "time" else "1h"]
    caller = lab.spawn("run", *options, "--", sys.executable, JOBS / "family.py", tmp_path / "pids")
    until((tmp_path / "pids").exists)
    if ending == "cancel":
        last(lab).cancel()
    elif ending != "time":
        child = psutil.Process(caller.pid).children()[0].pid
        os.kill(child if ending == "its child" else caller.pid, signal.SIGKILL)
    info = last(lab).wait(60)
    assert (info.state, info.attempts) == (
        {"cancel": "cancelled", "time": "timed_out"}.get(ending, "failed"),
        1,
    )
    killed = {"the caller": -signal.SIGKILL, "its child": 128 + signal.SIGKILL}
    assert caller.wait(60) == killed.get(ending, 128 + signal.SIGTERM)
    until(lambda: not any(alive(int(pid)) for pid in (tmp_path / "pids").read_text().split()))


@pytest.mark.slow
def test_its_vram_counts_as_its_own(new_site, nvml, gate):
    nvml.set_cards({})
    site = new_site(**nvml.variables).up(cards=None)
    caller = site.spawn("run", "--vram", "8G", "--", *nvml.command(5000, gate))
    until(lambda: site.store.jobs.last_id() and last(site).info().peak_vram_mb == 5000)
    assert site.json("gpus")[0]["outside_mb"] == 0
    gate.touch()
    assert (caller.wait(60), last(site).info().state) == (0, "complete")


def test_a_suspended_command_is_still_ended_with_its_job(lab, tmp_path):
    caller = lab.spawn(
        "run", "--shell", f"echo $$ > {tmp_path}/pid; exec sleep 600", process_group=0
    )
    pid = int(until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
    os.killpg(caller.pid, signal.SIGTSTP)
    until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    last(lab).cancel()
    until(lambda: not alive(pid))
    caller.send_signal(signal.SIGCONT)
    assert caller.wait(60) == 128 + signal.SIGTERM
