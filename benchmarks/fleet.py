"""The real scheduler and Redis, under heartbeats from made-up hosts of eight cards."""

import itertools
import multiprocessing
import random
import time
from statistics import median

import psutil

from benchmarks import stack
from benchmarks.stack import row
from tests.support import builders
from tests.support.processes import until
from vramq.broker.model.attempts import Observation
from vramq.broker.model.hosts import CardReading, Reading
from vramq.broker.store import Store
from vramq.broker.store.hosts import HostIdentity

HEARTBEAT_S, SUBMISSIONS, WATCHED_S = 2, 300, 30


def beat(url, hosts, busy_percent=50):
    """Each card is half full of others' work. As with an agent, a change there asks for a plan."""
    store, host_ids = Store(url), [HostIdentity(f"h{n}", f"h{n}") for n in range(hosts)]
    for host_id in host_ids:
        store.hosts.register(host_id, builders.inventory(host_id.name, [24] * 8))
    start = time.monotonic()
    for count, host_id in enumerate(itertools.cycle(host_ids)):
        time.sleep(max(0, start + count * HEARTBEAT_S / hosts - time.monotonic()))
        cards = {
            f"{host_id.name}{n}": CardReading(
                outside_mb=random.randrange(12_000), busy_percent=busy_percent
            )
            for n in range(8)
        }
        reading = Reading(cards=cards, memory_percent=random.uniform(10, 80))
        seen = {f"{n}-1-0-a": Observation(cpu_s=count, idle_s=0, charted_mb=8000) for n in range(8)}
        store.hosts.heartbeat(host_id, reading, replan=random.random() < 0.1, observations=seen)


def placement_delay_ms(site):
    time.sleep(0.05)
    cursor, start = site.store.events.cursor(), time.perf_counter()
    job = site.client.submit(["true"], vram="8G")
    while (cursor.read() or {}).get(job.id) != "starting":
        pass
    delay = time.perf_counter() - start
    job.cancel()
    return 1000 * delay


def measure(hosts):
    with stack.running(cards=None) as site:
        site.run("up", "--no-worker", "--no-flower")
        stack.note_slow_scripts(site)
        beating = multiprocessing.Process(target=beat, args=(site.home.redis_url, hosts))
        beating.start()
        try:
            until(lambda: sum(host.status == "active" for host in site.store.hosts.all()) == hosts)
            daemons = {n: psutil.Process(site.home.daemon_pid(n)) for n in ("redis", "scheduler")}
            for daemon in daemons.values():
                daemon.cpu_percent()
            time.sleep(5 * HEARTBEAT_S)
            load = ", ".join(f"{name} {each.cpu_percent():.0f}%" for name, each in daemons.items())
            delay = median(placement_delay_ms(site) for _ in range(SUBMISSIONS))
            site.run("status")
        finally:
            beating.kill()
        slowest_ms = stack.slowest_script_ms(site)
        doubted = site.home.daemon_file("scheduler", "log").read_text().count("no heartbeat")
    return delay, slowest_ms, doubted, load


def scripts_of_a_real_host():
    """The made-up hosts have no workers, which also ask the store about their jobs."""
    with stack.running("8x24G") as site:
        site.client.submit_many([{"command": ["sleep", "1h"], "vram": "20G"}] * 8)
        until(lambda: site.store.jobs.counts()["running"] == 8)
        time.sleep(HEARTBEAT_S)
        site.store.connection.command("CONFIG", "RESETSTAT")
        time.sleep(WATCHED_S)
        scripts = site.store.connection.command("INFO", "commandstats")["cmdstat_evalsha"]
        return scripts["calls"] / WATCHED_S, scripts["usec"] / 1000 / WATCHED_S


if __name__ == "__main__":
    calls, ms = scripts_of_a_real_host()
    row(
        "A real host with eight long jobs",
        f"{calls:.0f} scripts a second, taking {ms:.2f} ms",
        "none",
    )
    alone = measure(1)[0]
    for hosts in (51, 512, 1250):
        delay, slowest_ms, doubted, load = measure(hosts)
        row(
            f"Submit to placement, {hosts} hosts",
            f"{delay:.1f} against {alone:.1f} ms: {delay / alone:.2f}x",
            "at most 5x",
        )
        row(
            "  Slowest script; hosts falsely doubted",
            f"{slowest_ms:.1f} ms; {doubted}",
            "under 50 ms; 0",
        )
        row("  Share of a core under heartbeats alone", load, "none")
