"""Seconds from kill -9 of a daemon until a new job has run, the worst of three."""

import time

import psutil

from benchmarks import stack
from tests.support.processes import kill, until

ROLES = ["up", "redis", "scheduler", "agent"]


def seconds_to_run_a_job(site, fault):
    # Lets the last restart show in a heartbeat.
    time.sleep(2.5)
    start = time.monotonic()
    fault()
    site.submit("true", gpus=2).result()
    return time.monotonic() - start


with stack.running() as site:
    faults = {role: lambda role=role: kill(site.home.daemon_pid(role)) for role in ROLES[1:]}
    faults["worker"] = lambda: kill(site.worker_pid("gpu0@lab"))
    faults["all"] = lambda: kill(*map(site.home.daemon_pid, ROLES))
    for name, fault in faults.items():
        print(f"{name}: {max(seconds_to_run_a_job(site, fault) for _ in range(3)):.1f} s")

    spare = site.spawn("scheduler")
    until(lambda: "Standing by" in spare.log.read_text())
    leader = psutil.Process(site.home.daemon_pid("scheduler"))
    print(f"paused leader, with a spare: {seconds_to_run_a_job(site, leader.suspend):.1f} s")
