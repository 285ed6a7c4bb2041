"""Full disks, floods, expiry, and the stated limits."""

import itertools
import os
import subprocess

import psutil
import pytest

import vramq
from tests.support.processes import until
from vramq.broker.store import keys

pytestmark = pytest.mark.failures


def test_a_full_log_disk_loses_no_job(new_site, new_redis, new_namespace, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    space = new_namespace("--mount", setup=f"mount -t tmpfs -o size=8m none {disk}")
    site = new_site(prefix=space.prefix, VRAMQ_URL=new_redis().url, VRAMQ_HOME=disk / "home")
    site.spawn("scheduler")
    site.spawn("worker", "--fake-gpus", "1x24G")
    bystander = site.gated()
    bystander.started()
    flood = site.submit("head", "-c", "100M", "/dev/zero")
    assert (flood.wait(60).state, "the disk on lab was full" in flood.info().reason) == (
        "complete",
        True,
    )
    # The budget frees the log, but it can do nothing about other files.
    until(lambda: site.store.jobs.get(flood.id).attempts[0].members[0].is_log_cut)
    # A log that was cut while its job ran has grown again, and would be freed to make room below.
    space.run(f"rm -f {disk}/home/hosts/*/*/logs/{flood.id}[!0-9]*")
    space.run(f"cat /dev/zero > {disk}/filler 2> /dev/null || truncate -s -400K {disk}/filler")

    waiting = site.gated()
    bystander.exit(7)
    assert bystander.job.wait(60).exit_code == 7
    until(lambda: "is full" in (site.json("workers")["workers"][0]["reason"] or ""))
    assert (waiting.starts(), waiting.job.info().state) == ([], "queued")
    space.run(f"rm {disk}/filler")
    waiting.exit()
    assert (waiting.job.wait(60).state, len(waiting.starts())) == ("complete", 1)


def test_a_full_disk_under_the_private_redis_loses_no_job(new_site, new_namespace, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    space = new_namespace("--mount", setup=f"mount -t tmpfs -o size=8m none {disk}")
    site = new_site(prefix=space.prefix, VRAMQ_HOME=disk / "home").up()
    try:
        site.run("submit", "--begin", "1h", "true")
        redis = site.json("status")["processes"][1]
        site.run("submit", "--wait", "head", "-c", "100M", "/dev/zero")
        assert site.json("status")["processes"][1] == redis
        space.run(f"rm -f {disk}/home/hosts/*/*/logs/*")

        space.run(f"cat /dev/zero > {disk}/filler 2> /dev/null || true")
        refused = site.run("submit", "--env", f"PADDING={'x' * 100_000}", "true", status=1)
        assert f"The disk under {disk}/home is full" in refused.stderr
        space.run(f"rm {disk}/filler")
        site.run("submit", "--wait", "true")
        assert site.json("show", 1)["state"] == "queued"
    finally:
        site.run("down", "--kill")


def test_a_redis_that_refuses_writes_loses_no_job(lab):
    running = lab.gated()
    running.started()
    lab.store.connection.command("CONFIG", "SET", "maxmemory", 1)
    try:
        before = lab.store.jobs.last_id()
        assert "refuses writes" in lab.run("submit", "true", status=1).stderr
        running.exit(7)
        assert "refuses writes" in lab.run("doctor", status=1).stdout
        assert lab.store.jobs.last_id() == before
    finally:
        lab.store.connection.command("CONFIG", "SET", "maxmemory", 0)
    assert (running.job.wait(60).exit_code, len(running.starts())) == (7, 1)
    lab.barrier()


def test_a_job_that_prints_a_gigabyte_grows_no_daemon(lab):
    lab.submit("true").result(60)
    pids = [process["pid"] for process in lab.json("status")["processes"]]
    before = [psutil.Process(pid).memory_info().rss for pid in pids]
    job = lab.submit("sh", "-c", "yes '10%|#| 1/10 [' | head -c 1000000000")
    job.result(150)
    log = lab.store.jobs.get(job.id).attempts[0].members[0].log
    try:
        follower = lab.spawn("logs", job.id, stdout=subprocess.PIPE)
        assert sum(map(len, iter(lambda: follower.stdout.read(1 << 20), b""))) == 10**9
        follower.stdout.close()
        after = [psutil.Process(pid).memory_info().rss for pid in pids]
        assert max(b - a for a, b in zip(before, after, strict=True)) < 20 << 20
    finally:
        os.unlink(log)


def test_jobs_and_their_logs_expire_but_never_while_live(new_site):
    site = new_site(VRAMQ_KEEP_FOR="2s").up()
    quiet = site.gated()
    quiet.started()
    jobs = site.client.submit_many([{"command": ["echo", n], "vram": "1G"} for n in range(300)])
    until(lambda: site.store.jobs.states([job.id for job in jobs]) == [None] * 300)
    until(lambda: len(list(site.home.path.glob("hosts/*/*/logs/*"))) == 1)
    assert quiet.job.logs() == "attempt 1 began\n"
    assert len(site.store.connection.command("KEYS", keys.BLOB + "*")) == 2
    assert "has expired" in site.run("show", jobs[0].id, status=2).stderr


def test_what_is_within_the_limits_runs(lab):
    assert lab.submit("true", *["x" * 100_000] * 10).result(60) is None
    assert lab.submit("true", env={f"V{n}": "x" * 100_000 for n in range(9)}).result(60) is None
    text = "x" * (15 << 20)
    assert lab.client.call("builtins:str", [text]).result(60) == text


def test_what_is_beyond_them_is_refused(lab):
    before = lab.store.jobs.last_id()
    for action, message in [
        (lambda: lab.submit("echo", "x" * (128 << 10)), "over 128 KiB"),
        (lambda: lab.submit("echo", *["x" * 100_000] * 11), "over 1 MiB"),
        (lambda: lab.submit("echo", *["x"] * 400_000), "over 1 MiB"),
        (lambda: lab.submit("true", env={f"V{n}": "x" * 100_000 for n in range(11)}), "over 1 MiB"),
        (lambda: lab.submit("true", env={"V": "x" * (128 << 10)}), "over 128 KiB"),
        (lambda: lab.client.call("builtins:len", ["x" * (16 << 20)]), "over 16 MiB"),
        (lambda: lab.client.submit_many(itertools.repeat({"command": "true"})), "over 1,000,000"),
    ]:
        with pytest.raises(vramq.InputError, match=message):
            action()
    assert lab.store.jobs.last_id() == before
    with pytest.raises(vramq.JobError, match="over 16 MiB"):
        lab.client.call("operator:mul", ["x", 17 << 20]).result(60)
