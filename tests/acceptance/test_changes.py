"""Changing jobs, being told of their end, and an Executor's data, through restarts."""

import csv
import os
import signal

import psutil
import pytest

import vramq
from tests.acceptance.test_executor import executor
from tests.support.processes import until


@pytest.mark.transports
def test_the_commands_change_list_and_cancel_jobs(lab):
    running = lab.gated(vram="20G", gpus=2, time="1h", owner="=1+1")
    running.started()
    queued = lab.submit("seq", 5, vram="20G")
    mine = lab.json("ls", "--mine", "--since", "now")
    assert [job["id"] for job in mine] == [queued.id]
    refused = lab.run("update", running.job.id, "--owner", "=1+1", "--vram", "1G", status=1)
    assert "Only its --time, --deadline and --priority" in refused.stderr
    with pytest.raises(vramq.InputError, match="is queued, and was left as it is"):
        queued.retry()
    assert lab.run("cancel", "--all").stdout == f"Cancelled job {queued.id}.\n"
    queued.retry(time="1h")
    assert lab.run("update", queued.id, "--vram", "1G").stdout == f"Updated job {queued.id}.\n"
    assert queued.wait().vram_mb == 1024
    assert lab.run("logs", queued.id, "--tail", 2, "-f").stdout == "4\n5\n"

    shown = lab.json("show", running.job.id)
    assert psutil.Process(running.started()).environ()["MASTER_PORT"] == str(shown["port"])
    assert (os.path.exists(shown["log_path"]), shown["last_error"]) == (True, None)
    running.exit(4)
    running.job.wait()
    running.job.retry(vram="1G")
    assert lab.json("show", running.job.id)["last_error"] == "exited with code 4"
    rows = csv.DictReader(lab.run("usage", "--csv", "--until", "now").stdout.splitlines())
    assert {row["owner"]: row["jobs"] for row in rows}["'=1+1"] == "1"


@pytest.mark.failures
def test_more_time_and_a_message_outlast_the_daemons(site, new_webhook):
    hook = new_webhook()
    site.up()
    extended = site.gated(time="20s", notify=hook.url)
    extended.started()
    witness = site.gated(time="22s")
    witness.started()
    os.kill(site.home.daemon_pid("agent"), signal.SIGKILL)
    extended.job.update(time="1h")
    spool = f"hosts/*/*/spool/{extended.job.id}-*"
    until(lambda: '{"time_s": 3600' in next(site.home.path.glob(spool)).read_text())
    site.run("down")
    until(lambda: not psutil.pid_exists(witness.started()))
    hook.is_open.clear()
    site.up()
    assert (witness.job.wait().state, extended.job.info().state) == ("timed_out", "running")

    extended.exit()
    until(lambda: hook.bodies)
    site.barrier()
    os.kill(site.home.daemon_pid("scheduler"), signal.SIGKILL)
    hook.is_open.set()
    until(lambda: site.json("show", extended.job.id)["notification"]["is_sent"], timeout=120)
    assert hook.bodies[-1]["job"]["state"] == "complete"


@pytest.mark.failures
def test_large_data_travels_between_hosts_outside_redis(new_site):
    head = new_site().up()
    far = new_site(VRAMQ_URL=head.home.redis_url, VRAMQ_NAME="far")
    worker = far.spawn("worker", "--fake-gpus", "1x24G")
    until(lambda: [host.status for host in head.store.hosts.all()] == ["active"] * 2)
    data = os.urandom(200 << 20)
    future = executor(head, host="far").submit(lambda given: given[::-1], data)
    assert future.result() == data[::-1]
    assert head.store.connection.command("INFO", "memory")["used_memory_peak"] < 50 << 20

    worker.terminate()
    until(lambda: head.store.hosts.find("far").status == "offline")
    with pytest.raises(vramq.JobError, match="on far, which is offline"):
        future.job.result()
    far.spawn("worker", "--fake-gpus", "1x24G")
    until(lambda: head.store.hosts.find("far").status == "active")
    assert future.job.result() == data[::-1]

    for site in (head, far):
        next(site.home.path.glob("hosts/*/*/payloads/" + "[0-9a-f]" * 32)).unlink()
    future.job.retry()
    with pytest.raises(vramq.JobError, match="lab no longer has the job's data"):
        future.job.result()
