import re
from datetime import UTC, datetime

import psutil
import pytest

from tests.support.clocks import Clock
from tests.support.processes import alive, free_port, until

pytestmark = pytest.mark.failures


def statuses(site):
    return {host.name: host.status for host in site.store.hosts.all()}


def test_a_partition_and_its_healing(new_site, new_namespace, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    here = new_namespace("--net")
    there = new_namespace("--net", "--mount", setup=f"mount -t tmpfs none {disk}")
    here.connect(there)
    head = new_site(prefix=here.prefix, VRAMQ_OFFLINE_AFTER_S=6)
    printed = head.run("up", "--listen", "10.7.0.1:6380", "--fake-gpus", "1x24G", "--no-flower")
    [url] = re.findall(r"VRAMQ_URL=(\S+) vramq worker", printed.stdout)
    assert "can run commands as" in printed.stdout
    far = new_site(prefix=there.prefix, VRAMQ_URL=url, VRAMQ_NAME="far", VRAMQ_HOME=disk / "home")
    for wrong, said in {
        re.sub(":[0-9a-f]+@", ":guess@", url): "refused the login",
        url.partition("?")[0]: "has another certificate",
        url.partition("?")[0].replace("rediss", "redis"): "needs the rediss:// URL",
    }.items():
        assert said in far.run("ls", "--url", wrong, status=1).stderr
    worker = far.spawn("worker", "--fake-gpus", "1x24G")
    until(lambda: statuses(head).get("far") == "active")

    big = head.submit("seq", 300_000, host="far")
    big.result(60)
    assert list(disk.iterdir()) == []
    assert big.logs().split() == [str(n) for n in range(1, 300_001)]

    head.run("drain", "lab")
    moves, waits = head.gated(on_lost="requeue"), head.gated()
    stays, ends = (head.gated(host="far", on_lost="requeue") for _ in range(2))
    pids = [gated.started() for gated in (moves, waits, stays, ends)]
    head.run("resume", "lab")

    there.run("ip link set cable down")
    until(lambda: statuses(head)["far"] == "offline")
    second_copy = moves.started(2)
    ends.exit(7)
    assert [g.job.info().state for g in (waits, stays, ends)] == ["running", "queued", "queued"]
    assert "vramq give-up far" in head.run("why", waits.job.id).stdout
    offline_logs = head.run("logs", big.id)
    assert (offline_logs.stdout.split()[-1], "stored end" in offline_logs.stderr) == (
        "300000",
        True,
    )
    assert all(map(alive, pids[:3]))

    there.run("ip link set cable up")
    until(lambda: not alive(pids[0]) and stays.job.info().state == "running")
    assert (ends.job.wait(60).exit_code, alive(second_copy)) == (7, True)
    head.open_gates()
    infos = head.client.wait([gated.job for gated in (moves, waits, stays, ends)], 60)
    assert [(i.host, i.attempts) for i in infos] == [("lab", 2)] + [("far", 1)] * 3
    assert [len(gated.starts()) for gated in (waits, stays, ends)] == [1, 1, 1]
    until(lambda: not any(host.booked for host in head.store.hosts.all()))
    assert worker.poll() is None


def test_two_hosts_with_one_home_folder(new_site, new_namespace, tmp_path):
    spaces = [new_namespace("--uts", setup=f"hostname node{n}") for n in (1, 2)]
    shared = {"VRAMQ_HOME": "", "VRAMQ_NAME": "", "XDG_STATE_HOME": tmp_path}
    one, two = (new_site(prefix=space.prefix, **shared) for space in spaces)
    try:
        for site in (one, two):
            assert site.run("submit", "--gpus", 0, "--parsable", "--wait", "true").stdout == "1\n"
        two.run("down")
        for command in ("up", "down", "ls"):
            refused = two.run(command, env={"VRAMQ_HOME": str(tmp_path / "vramq/node1")}, status=1)
            assert "in use by the host node1" in refused.stderr
        assert one.json("show", 1)["host"] == "node1"
    finally:
        one.run("down"), two.run("down")


def test_a_second_worker_under_a_live_name_is_refused(lab, new_site):
    words = ("worker", "--fake-gpus", "1x8G")
    assert "already runs here" in lab.run(*words, status=1).stderr
    elsewhere = new_site(VRAMQ_URL=lab.home.redis_url)
    assert "A worker named lab is live" in elsewhere.run(*words, status=1).stderr
    lab.barrier()


def test_down_on_a_further_host(new_site):
    head = new_site(VRAMQ_OFFLINE_AFTER_S=3).up()
    far = new_site(VRAMQ_URL=head.home.redis_url, VRAMQ_NAME="far")
    worker = far.spawn("worker", "--fake-gpus", "1x8G")
    gated = head.gated(host="far", force=True)
    pid = gated.started()
    assert "1 job still running" in far.run("down").stdout
    assert (worker.wait(60), head.store.hosts.find("far").reason) == (0, "stopped by vramq down")

    far.up(cards="1x8G")
    head.run("down")
    assert "cannot be told that this host is away" in far.run("down").stdout
    assert "Keep to that URL" in far.run("up", env={"VRAMQ_URL": ""}, status=2).stderr
    head.up()
    far.run("down", "--kill")
    assert (gated.job.wait(60).state, alive(pid)) == ("cancelled", False)


def test_down_kill_spares_a_job_that_has_moved_on(new_site):
    head = new_site().up()
    head.run("drain", "lab")
    far = new_site(VRAMQ_URL=head.home.redis_url, VRAMQ_NAME="far").up()
    gated = head.gated()
    old_copy = gated.started()
    far.run("down")
    head.run("resume", "lab")
    assert "1 job lost" in head.run("give-up", "far").stdout
    new_copy = gated.started(2)
    far.run("down", "--kill")
    assert (alive(old_copy), alive(new_copy), gated.job.info().state) == (False, True, "running")


def test_drain_and_resume_a_card(lab):
    lab.run("drain", "lab:0", "--reason", "fan")
    assert lab.submit("true").wait(60).gpus == [1]
    assert lab.json("gpus")[0]["problem"].endswith(": fan")
    assert "Did you mean lab?" in lab.run("drain", "labb", status=2).stderr
    lab.run("resume", "lab:0")
    assert lab.submit("true").wait(60).gpus == [0]


def test_no_password_shows_in_ps_or_logs(new_site):
    head = new_site().up("--listen", f"127.0.0.1:{free_port()}", "--no-worker", flower=True)
    url, password = head.json("status")["url"], head.home.secret("redis")
    worker = new_site().spawn("worker", "--url", url, "--fake-gpus", "1x8G")
    head.submit("true", no_env=True).result(60)
    for process in psutil.Process().children(recursive=True):
        assert not alive(process.pid) or password not in " ".join(process.cmdline())
    for log in [worker.log, *head.home.path.glob("daemons/*.log")]:
        assert password not in log.read_text()
    for page in ("/broker", "/workers", "/tasks"):
        assert password not in head.flower(page)
    assert password not in head.run("status").stdout + head.run("doctor").stdout
    assert not [path for path in head.home.path.iterdir() if path.stat().st_mode & 0o077]


def test_clocks_and_time_zones_need_not_agree(new_site, new_redis, tmp_path):
    site = new_site(VRAMQ_URL=new_redis().url)

    def off_by(seconds, zone):
        return Clock(tmp_path / zone).set_off_by(seconds).variables | {"TZ": zone}

    scheduler = site.spawn("scheduler", env=off_by(3600, "JST-9"))
    site.spawn("worker", "--fake-gpus", "1x8G", env=off_by(-3600, "PST8"))
    before = datetime.now(UTC).replace(microsecond=0)
    info = site.submit("sleep", 2, time="10m").wait(60)
    assert (info.state, info.attempts) == ("complete", 1)
    assert before <= info.started_at <= info.finished_at <= datetime.now(UTC)
    assert "offline" not in scheduler.log.read_text()
