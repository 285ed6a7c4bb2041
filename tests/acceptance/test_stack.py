"""`up`, `down`, and the roles in the foreground."""

import json
import os
import shutil
import signal
import stat
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import invariants
from tests.support.processes import alive, free_port, until
from vramq.broker.store.connection import as_dict


def pids(site):
    return {process["pid"]: process["role"] for process in site.json("status")["processes"]}


def test_submit_with_nothing_set_up_starts_the_stack(new_site, tmp_path):
    site = new_site(VRAMQ_HOME=tmp_path / ("a long päth?" * 12) / "home")
    with ThreadPoolExecutor() as pool:
        words = ("submit", "--gpus", 0, "--parsable", "--wait", "true")
        runs = list(pool.map(lambda _: site.run(*words), range(3)))
    assert sorted(run.stdout for run in runs) == ["1\n", "2\n", "3\n"]
    assert any("vramq is up" in run.stderr for run in runs)
    assert stat.S_IMODE(site.home.path.stat().st_mode) == 0o700


def test_up_is_safe_to_repeat_and_down_leaves_nothing(site):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: site.up(flower=True), range(3)))
    first = pids(site)
    roles = {"up": 1, "redis": 1, "scheduler": 1, "agent": 1, "worker": 3, "api": 1, "flower": 1}
    assert Counter(first.values()) == roles
    site.run("up")
    assert pids(site) == first

    sockets = [s for pid in first for s in psutil.Process(pid).net_connections("inet")]
    assert [s.laddr.ip for s in sockets if s.status == "LISTEN"] == ["127.0.0.1"]
    config = as_dict(site.store.connection.command("CONFIG", "GET", "*"))
    wanted = {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}
    assert config.items() >= wanted.items()

    site.run("down")
    until(lambda: not any(map(alive, first)))
    assert "was not running" in site.run("down").stdout


def test_jobs_go_on_through_down_and_up(site):
    site.up()
    ends_meanwhile, goes_on = site.gated(vram="20G"), site.gated(vram="20G")
    waits = site.gated(vram="20G")
    first, second = ends_meanwhile.started(), goes_on.started()
    assert "2 jobs still running" in site.run("down").stdout
    ends_meanwhile.exit(7)
    until(lambda: not alive(first))
    site.up()
    assert ends_meanwhile.job.wait(60).exit_code == 7
    waits.started()
    assert (goes_on.starts(), alive(second), goes_on.job.info().state) == (
        [second],
        True,
        "running",
    )


@pytest.mark.parametrize("already_down", [False, True])
@pytest.mark.slow
def test_down_kill_cancels_the_running_jobs_and_keeps_the_queue(site, already_down):
    site.up(cards="1x24G")
    running, queued = site.gated(vram=None), site.gated(vram=None)
    pid = running.started()
    if already_down:
        site.run("down")
    site.run("down", "--kill")
    assert (alive(pid), queued.starts()) == (False, [])
    # An implicit start brings back the same cards.
    site.run("submit", "--vram", "24G", "true")
    assert running.job.info().state == "cancelled"
    queued.started()


@pytest.mark.slow
def test_up_with_other_options_applies_them(site):
    site.up("--no-worker", cards=None)
    job = site.submit("true")
    site.up(cards="1x8G")
    assert job.wait(60).state == "complete"


@pytest.mark.slow
def test_up_remembers_options_until_they_are_reset(site):
    site.up("--capability", "models=llama,mistral")
    waiter = site.client
    site.barrier()
    printed = site.run("up", "--no-flower", "--listen", f"127.0.0.1:{free_port()}").stdout
    assert "Options in force: --" in printed
    waiter.submit(["true"], require={"models": "llama,mistral"}).result(60)
    site.run("up", "--reset", "--no-flower", env={"VRAMQ_FAKE_GPUS": "1x80G"})
    [host] = site.store.hosts.all()
    assert (len(host.inventory.cards), host.inventory.capabilities) == (1, {})


@pytest.mark.slow
def test_an_implicit_start_keeps_to_the_cards_of_the_last_up(site):
    site.run("up", "--fake-gpus", "2x24G", "--no-flower", env={"CUDA_VISIBLE_DEVICES": "1"})
    site.run("down")
    assert site.run("submit", "--follow", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "1\n"


@pytest.mark.slow
def test_no_change_of_options_strands_a_job(new_site, tmp_path):
    site = new_site(XDG_CONFIG_HOME=tmp_path).up()
    pid = site.gated().started()
    assert "Give --name lab until" in site.run("up", "--name", "other", status=2).stderr
    assert "back in force" in site.run("up", "--devices", 5, status=2).stderr
    site.barrier()
    site.up("--no-worker")
    assert "No host that could run it is online" in site.run("submit", "true").stderr
    site.run("down", "--kill")
    assert not alive(pid)

    site.up("--no-worker")
    (tmp_path / "vramq").mkdir()
    (tmp_path / "vramq" / "config.toml").write_text("typo = ")
    assert "vramq is down" in site.run("down").stdout


def test_a_failed_up_says_why_and_leaves_nothing(site):
    failed = site.run("up", "--fake-gpus", "1x8G", "--devices", "3", status=2)
    assert "this host has no GPU '3'" in failed.stderr
    assert not any(map(site.home.daemon_pid, ["up", "redis", "scheduler", "agent", "flower"]))


def test_settings_come_from_the_users_file(new_site, tmp_path):
    (tmp_path / "vramq").mkdir()
    (tmp_path / "vramq" / "config.toml").write_text(
        'fake_gpus = "2x16G"\nstrategy = "best-fit"\nmax_jobs = 9\n[capabilities]\nzone = "east"'
    )
    site = new_site(XDG_CONFIG_HOME=tmp_path, VRAMQ_MAX_JOBS=2).up(cards=None)
    first, second, third = (site.gated(require={"zone": "east"}) for _ in range(3))
    first.started(), second.started()
    assert [gated.job.info().gpus for gated in (first, second, third)] == [[0], [0], []]

    listing = site.json("workers")
    assert (listing["total"], listing["active"], listing["offline"]) == (1, 1, 0)
    [worker] = listing["workers"]
    expected = {"worker_id": "lab", "status": "active", "gpu_count": 2, "gpu_memory_total": 32768}
    expected |= {"active_jobs": 2, "max_concurrent_jobs": 2, "load_factor": 1}
    assert worker.items() >= (expected | {"capabilities": {"zone": "east"}}).items()
    assert 0 < worker["memory_percent"] < 100
    expected = {"total_workers": 1, "active_workers": 1, "total_gpus": 2, "queue_length": 1}
    expected |= {"total_active_jobs": 2, "average_load_factor": 1, "used_gpu_memory_mb": 2048}
    assert site.json("status").items() >= expected.items()
    assert [card["free_mb"] for card in site.json("gpus")] == [14336, 16384]
    for view in ("status", "workers", "gpus", "ls"):
        assert "simulated" in site.run(view).stdout.lower()


def test_roles_in_the_foreground_on_a_supplied_redis(new_site, new_redis):
    # A user's own Celery settings must not reach our daemons.
    site = new_site(VRAMQ_URL=new_redis().url + "?db=3", CELERY_BROKER_URL="memory://")
    job = site.python("import os; print(os.environ['CUDA_VISIBLE_DEVICES'])", gpus=2)
    assert not site.home.path.exists()
    scheduler = site.spawn("scheduler")
    pinned = {"CUDA_VISIBLE_DEVICES": "3,1"}
    worker = site.spawn("worker", "--fake-gpus", "4x8G", "--name", "gpu1", env=pinned)
    job.result(60)
    assert (job.logs(), job.info().host) == ("1,3\n", "gpu1")
    assert "processes" not in site.json("status")

    for process in (worker, scheduler):
        process.terminate()
        assert process.wait(60) == 0
        assert "Traceback" not in process.log.read_text()
    status = site.json("status")
    assert (status["offline_workers"], status["scheduler_running"]) == (1, False)


@pytest.mark.failures
def test_five_thousand_tiny_jobs_under_a_low_limit_on_open_files(new_site):
    site = new_site(prefix=["sh", "-c", 'ulimit -n 128 && exec "$@"', "sh"]).up()
    jobs = site.client.submit_many([{"command": ["true"], "vram": "1G"}] * 5000)
    assert Counter(info.state for info in site.client.wait(jobs, 170)) == {"complete": 5000}
    invariants.check(site.store)
    assert len(json.loads(site.run("ls", "--json").stdout)) == 20


@pytest.mark.parametrize("is_made_again", [False, True])
@pytest.mark.slow
def test_the_daemons_exit_when_their_state_folder_is_removed(site, is_made_again):
    site.up(flower=True)
    pids = [process["pid"] for process in site.json("status")["processes"]]
    site.home.path.rename(site.folder / "removed")
    shutil.rmtree(site.folder / "removed")
    if is_made_again:
        site.up()
    until(lambda: not any(map(alive, pids)))
    site.run("submit", "--gpus", 0, "--wait", "true")


@pytest.mark.slow
def test_the_redis_of_a_removed_folder_leaves_the_socket_of_its_successor(site):
    site.up()
    old = {role: site.home.daemon_pid(role) for role in ("up", "redis")}
    os.kill(old["up"], signal.SIGSTOP)
    try:
        site.home.path.rename(site.folder / "removed")
        site.up()
        redis = site.home.daemon_pid("redis")
    finally:
        os.kill(old["up"], signal.SIGCONT)
    until(lambda: not any(map(alive, old.values())))
    assert (site.home.redis_socket.exists(), site.home.daemon_pid("redis")) == (True, redis)
