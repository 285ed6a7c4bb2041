"""A throwaway stack with the default heartbeat, and ways to time it."""

import contextlib
import os
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from tests.support.site import Site
from vramq.stack.redis_server import find_program

CLOCK = ["date", "+%s.%N"]
os.environ["PATH"] += f":{Path(find_program(print)).parent}"


@contextlib.contextmanager
def scratch_folder():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@contextlib.contextmanager
def running(cards="2x24G", **variables):
    with scratch_folder() as folder:
        site = Site(folder, VRAMQ_HEARTBEAT_S=2, **variables)
        with contextlib.closing(site):
            yield site.up(cards=cards)


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def start_delay_ms(run_clock, times=30):
    """The median time from submitting CLOCK to the time that it prints."""
    delays = []
    for _ in range(times):
        time.sleep(0.05)
        start = time.time()
        delays.append(1000 * (float(run_clock()) - start))
    return median(delays)


def clock_on(site, **options):
    job = site.client.submit(CLOCK, **options)
    job.wait()
    return job.logs()


def processes(site):
    """The daemons, and the supervisors that they keep."""
    daemons = [psutil.Process(each["pid"]) for each in site.json("status")["processes"]]
    return {*daemons, *(child for each in daemons for child in each.children(recursive=True))}


def pss_mb(found):
    return sum(each.memory_full_info().pss for each in found) / 2**20


def note_slow_scripts(site):
    site.store.connection.command("CONFIG", "SET", "slowlog-log-slower-than", 1000)
    site.store.connection.command("CONFIG", "SET", "slowlog-max-len", 100_000)


def slowest_script_ms(site):
    entries = site.store.connection.command("SLOWLOG", "GET", -1)
    return max((entry[2] for entry in entries), default=1000) / 1000


def row(measure, figures, target):
    print(f"{measure:46} {figures:52} target: {target}", flush=True)
