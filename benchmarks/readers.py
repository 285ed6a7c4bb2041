"""`why`, the pages and the metrics, behind 500 and behind 50,000 jobs that all differ."""

import multiprocessing
import random
import time
from statistics import median

from benchmarks import stack
from benchmarks.dashboard import uncached_ms
from benchmarks.stack import row, seconds
from tests.support.processes import until

OWNERS = ("ada", "bo", "cy")


def unlike(number, rng):
    return {
        "command": ["true"],
        "owner": OWNERS[number % len(OWNERS)],
        "time": f"{600 + number}s",
        "vram": rng.randrange(13_000, 24_000),
    }


def reload(site, path, pause_s):
    while True:
        site.flower(path)
        time.sleep(pause_s)


def usual_ms(site):
    def spaced(action):
        # The pause outlasts the server's cache, and does not keep step with the pages.
        return 1000 * median(time.sleep(0.7) or seconds(action) for _ in range(21))

    return {
        "ls": spaced(lambda: site.run("ls")),
        "/metrics": spaced(lambda: site.flower("/metrics")),
    }


def measure(site, job_id):
    why_ms = 1000 * median(seconds(lambda: site.run("why", job_id)) for _ in range(9))
    paths = {"/gpus": "/gpus", "A job's page": f"/job/{job_id}"}
    paths |= {path: path for path in ("/timeline", "/metrics")}
    took = {name: uncached_ms(lambda p=path: site.flower(p)) for name, path in paths.items()}
    return {"why": why_ms} | took


with stack.running("8x24G") as site:
    site.up(cards="8x24G", flower=True)
    rng = random.Random(1)
    site.client.submit_many([{"command": ["sleep", "2h"], "vram": "20G", "time": "3h"}] * 8)
    until(lambda: site.store.jobs.counts()["running"] == 8)
    last = site.client.submit_many([unlike(n, rng) for n in range(500)])[-1]
    short = measure(site, last.id)
    last = site.client.submit_many([unlike(n, rng) for n in range(500, 50_000)])[-1]
    until(lambda: site.store.cluster_state.current(is_hurried=True).ready_count == 50_000, 120)
    for name, ms in measure(site, last.id).items():
        figures = f"{ms:.0f} ms, against {short[name]:.0f} ms behind 500: {ms / short[name]:.2f}x"
        row(f"{name}, behind 50,000", figures, "at most 2x")

    alone = usual_ms(site)
    for how, pause_s in (("as a browser does", 2), ("with no pause", 0)):
        paths = ("/gpus", "/timeline", f"/job/{last.id}", "/jobs")
        readers = [multiprocessing.Process(target=reload, args=(site, p, pause_s)) for p in paths]
        try:
            for each in readers:
                each.start()
            for name, ms in usual_ms(site).items():
                figures = f"{ms:.0f} ms, against {alone[name]:.0f} ms: {ms / alone[name]:.2f}x"
                row(f"{name}, while four pages reload {how}", figures, "at most 2x")
        finally:
            for each in readers:
                each.kill()
