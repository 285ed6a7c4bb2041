"""`exec` and --port on this machine. tests/shared/test_laptop.py goes through ssh."""

import os
import signal
import subprocess

import psutil
import pytest

from tests.support.processes import until
from tests.support.terminal import Terminal
from vramq.commands import ssh

pytestmark = pytest.mark.slow


def test_a_command_gets_the_jobs_cards_variables_and_folder(lab, tmp_path):
    gated = lab.gated(env={"A": "it's"}, cwd=tmp_path)
    script = 'echo "$VRAMQ_JOB_ID $CUDA_VISIBLE_DEVICES $A $(pwd) $(cat)"; echo err >&2; exit 4'
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    process = lab.spawn("exec", gated.job.id, "--", "sh", "-c", script, text=True, **pipes)
    out, err = process.communicate("in", 60)
    card = psutil.Process(gated.started()).environ()["CUDA_VISIBLE_DEVICES"]
    assert (out, process.returncode) == (f"{gated.job.id} {card} it's {tmp_path} in\n", 4)
    assert err.endswith("err\n")
    assert "Cannot start typo" in lab.run("exec", gated.job.id, "typo", status=127).stderr
    gated.exit()
    assert gated.job.wait().state == "complete"
    assert "err" not in gated.job.logs()
    assert "complete" in lab.run("exec", gated.job.id, "true", status=1).stderr


def test_what_it_starts_counts_towards_the_job_and_ends_with_it(new_site, nvml, gate):
    nvml.set_cards({})
    site = new_site(**nvml.variables).up(cards=None)
    gated = site.gated(env=nvml.variables)
    beside = site.spawn("exec", gated.job.id, "--", *nvml.command(600, gate))
    until(lambda: gated.job.info().peak_vram_mb == 600)
    gated.exit()
    assert beside.wait(60) == 128 + signal.SIGTERM
    assert (gated.job.wait().state, gated.job.info().reason) == ("complete", None)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_command_does_not_outlive_exec(lab, number):
    gated = lab.gated()
    beside = lab.spawn("exec", gated.job.id, "--", "sh", "-c", "echo pid $$; exec sleep 600")
    until(lambda: "pid " in beside.log.read_text())
    pid = int(beside.log.read_text().split()[-1])
    beside.send_signal(number)
    until(lambda: not psutil.pid_exists(pid))
    assert gated.job.info().state == "running"


def test_attach_does_not_wait_for_a_job_if_ssh_went_before_it_had_started(site):
    theirs, ours = os.pipe()
    os.close(theirs)
    attach = site.spawn("attach", ssh.encode(["@nobody-listens", "true"]), stdout=ours)
    os.close(ours)
    assert attach.wait(60) == -signal.SIGHUP


def test_a_shell_has_a_terminal_of_its_own(lab):
    gated = lab.gated(env={"SHELL": "/bin/bash", "HOME": str(lab.folder)})
    terminal = Terminal(lab, "exec", gated.job.id)
    terminal.type(
        "echo job $((VRAMQ_JOB_ID + 1000)); stty size; sh -c 'echo $((6*7))z; sleep 600'\n"
    )
    terminal.shows(f"job {gated.job.id + 1000}")
    terminal.shows("24 80")
    terminal.shows("42z")
    terminal.type("\x03")
    terminal.shows("^C")
    terminal.type("exit 5\n")
    assert terminal.status() == 5


def test_in_the_background_of_a_shell_it_leaves_the_terminal_alone(lab):
    gated = lab.gated()
    terminal = Terminal(lab, "run", "--gpus", 0, "--", "bash", "--norc")
    terminal.type(f"vramq exec {gated.job.id} -- expr 6000 + 6 & wait $!; exit\n")
    terminal.shows("6006")
    assert terminal.status() == 0


def test_a_port_is_booked_on_its_host(lab):
    first, second = lab.gated(port=8888), lab.gated(port=8888)
    assert psutil.Process(first.started()).environ()["VRAMQ_PORT"] == "8888"
    lab.gated(port=8889).started()
    assert second.job.info().state == "queued"
    assert "8888" in lab.run("why", second.job.id).stdout
    assert "localhost:8888" in lab.run("forward", first.job.id).stdout
    first.exit()
    second.started()
    assert "--port" in lab.run("forward", lab.gated().job.id, status=2).stderr
