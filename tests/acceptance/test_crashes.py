"""kill -9 of each daemon, under running jobs."""

import functools
import os
import pty
import re
import signal

import psutil
import pytest

from tests.support import invariants
from tests.support.processes import alive, kill, until
from vramq.broker.store import keys
from vramq.broker.store.leader import leader_version
from vramq.broker.transport.celery_app import create_app

pytestmark = pytest.mark.failures

DAEMONS = ["up", "redis", "scheduler", "agent"]


def daemon_pids(site):
    return [pid for role in DAEMONS if (pid := site.home.daemon_pid(role))]


@pytest.mark.parametrize("victim", [*DAEMONS, "worker"])
def test_a_job_outlives(lab, victim):
    running = lab.gated(gpus=2, vram=None)
    pid = running.started()
    queued = lab.gated(vram=None)
    others = set(daemon_pids(lab))
    target = lab.worker_pid("gpu0@lab") if victim == "worker" else lab.home.daemon_pid(victim)
    kill(target)
    if victim == "up":
        lab.run("up")
    until(lambda: len(daemon_pids(lab)) == len(DAEMONS))
    assert others - {target} <= set(daemon_pids(lab))
    assert alive(pid)

    running.exit(7)
    info = running.job.wait(60)
    assert (info.exit_code, info.attempts, running.starts()) == (7, 1, [pid])
    assert running.job.logs() == "attempt 1 began\nattempt 1 ended\n"
    queued.started()


def test_with_every_daemon_dead_jobs_end_truly_and_time_limits_hold(site):
    site.up()
    ends, goes_on, cancelled = site.gated(), site.gated(), site.gated()
    # Only a waiter that has read its job waits on through an outage. It then follows the events.
    waiter = site.spawn("wait", ends.job.id, "--url", f"{site.home.redis_url}?client_name=waiter")
    clients = functools.partial(site.store.connection.command, "CLIENT", "LIST")
    until(lambda: re.search("name=waiter .* cmd=xread", clients()))
    overruns = site.gated(time="3s")
    pids = [gated.started() for gated in (ends, goes_on, cancelled, overruns)]
    kill(*daemon_pids(site))
    ends.exit(7)
    until(lambda: not alive(pids[0]) and not alive(pids[3]))
    until(lambda: "Still waiting" in waiter.log.read_text())

    site.up()
    assert (ends.job.wait(60).exit_code, overruns.job.wait(60).state) == (7, "timed_out")
    assert waiter.wait(60) == 7
    cancelled.job.cancel()
    assert cancelled.job.wait(60).state == "cancelled"
    assert (goes_on.starts(), alive(pids[1]), alive(pids[2])) == ([pids[1]], True, False)


def test_redis_restarts_twice_during_a_job(lab):
    gated = lab.gated()
    gated.started()
    # An earlier test may have killed a worker, which the host lists until its next heartbeat.
    until(lambda: all(map(alive, lab.store.hosts.find("lab").processes.values())))
    workers = lab.store.hosts.find("lab").processes
    for _ in range(2):
        kill(until(lambda: lab.home.daemon_pid("redis")))
    gated.exit(3)
    assert (gated.job.wait(60).exit_code, len(gated.starts())) == (3, 1)
    lab.submit("true").result(60)
    assert lab.store.hosts.find("lab").processes == workers
    until(lambda: not lab.store.connection.command("LLEN", keys.CELERY + "gpu0@lab"))


def test_repeated_knocks_start_a_job_once(lab):
    gated = lab.gated()
    gated.started()
    token = lab.store.jobs.get(gated.job.id).attempts[0].members[0].token
    with create_app(lab.home.redis_url) as app:
        for _ in range(10):
            app.send_task("vramq.monitor", [gated.job.id, token], queue="gpu0@lab")
    until(lambda: not lab.store.connection.command("LLEN", keys.CELERY + "gpu0@lab"))
    gated.exit()
    assert (gated.job.wait(60).state, len(gated.starts())) == ("complete", 1)


def test_a_killed_supervisors_job_is_gone_before_the_next_attempt(lab):
    script = """if [ $VRAMQ_ATTEMPT = 1 ]; then echo $$ > draft; mv draft pid; exec sleep 600; fi
! grep -s sleeping /proc/$(cat pid)/status"""
    job = lab.submit("sh", "-c", script)
    until((lab.folder / "pid").exists)
    kill(lab.supervisor_of(int((lab.folder / "pid").read_text())))
    info = job.wait(60)
    assert (info.state, info.attempts) == ("complete", 2)


def test_a_worker_that_stops_consuming_is_replaced_and_no_other(lab):
    frozen, sound = lab.worker_pid("gpu0@lab"), lab.worker_pid("gpu1@lab")
    os.kill(frozen, signal.SIGSTOP)
    assert lab.submit("true", gpus=2).wait(90).state == "complete"
    assert (alive(frozen), alive(sound)) == (False, True)


def test_after_a_reboot_jobs_are_lost_not_failed(site):
    site.up()
    jobs = {policy: site.gated(on_lost=policy) for policy in ("requeue", "wait", "fail")}
    pids = [gated.started() for gated in jobs.values()]
    kill(*daemon_pids(site))
    kill(*map(site.supervisor_of, pids))
    kill(*pids)
    site.up()
    assert jobs["fail"].job.wait(60).reason == "host lab lost its supervisor"
    for policy in ("requeue", "wait"):
        jobs[policy].started(2)
        jobs[policy].exit()
        assert jobs[policy].job.wait(60).state == "complete"
    assert len(jobs["fail"].starts()) == 1


def test_closing_the_terminal_ends_nothing(site):
    master, terminal = pty.openpty()
    site.prefix = ["setsid", "--ctty", "sh", "-c", '"$@"; exec sleep 600', "sh"]
    shell = site.spawn("up", "--no-worker", "--no-flower", stdin=terminal, stdout=terminal)
    until(lambda: site.home.daemon_pid("up"))
    other_master, other = pty.openpty()
    site.prefix = ["setsid", "--ctty"]
    worker = site.spawn("worker", "--fake-gpus", "1x8G", stdin=other, stdout=other, stderr=other)
    site.prefix = []
    gated = site.gated()
    pid, daemons = gated.started(), daemon_pids(site)
    for fd in (terminal, other, master, other_master):
        os.close(fd)
    shell.wait(60)
    site.barrier()
    assert (daemon_pids(site), alive(pid), worker.poll()) == (daemons, True, None)
    gated.exit()
    assert (gated.job.wait(60).state, gated.starts()) == ("complete", [pid])


def test_a_spare_scheduler_takes_over_from_a_paused_one(new_site, new_redis):
    site = new_site(VRAMQ_URL=new_redis().url)
    first = site.spawn("scheduler")
    until(lambda: leader_version(site.store.connection))
    spare = site.spawn("scheduler", "--strategy", "best-fit")
    site.spawn("worker", "--fake-gpus", "1x24G")
    until(lambda: "The schedulers differ in strategy" in spare.log.read_text())
    site.submit("true").result(60)

    psutil.Process(first.pid).suspend()
    try:
        jobs = site.client.submit_many([{"command": ["sleep", "0.05"], "vram": "12G"}] * 40)
        jobs[0].result(60)
    finally:
        psutil.Process(first.pid).resume()
    assert {(info.state, info.attempts) for info in site.client.wait(jobs, 60)} == {("complete", 1)}
    until(lambda: "Standing by" in first.log.read_text())
    invariants.check(site.store)


@pytest.mark.parametrize("snapshot", [False, True])
def test_a_redis_that_forgets_a_job_does_not_end_it(new_site, new_redis, snapshot):
    server = new_redis()
    site = new_site(VRAMQ_URL=server.url)
    assert "does not persist" in site.run("up", "--fake-gpus", "1x24G", "--no-flower").stderr
    if snapshot:
        server.client.save()
    pid = site.gated().started()
    server.kill()
    server.start()
    site.submit("sleep", 4).result(60)
    assert alive(pid)
