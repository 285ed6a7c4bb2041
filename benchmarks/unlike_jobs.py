"""The scheduler's CPU for each job that starts, behind 50,000 jobs that are alike or are not."""

import random
import sys
import time
from statistics import median

import psutil

from benchmarks import stack
from benchmarks.stack import row
from tests.support.processes import until

WAITING, STARTS, TURNS = 50_000, 1500, 3
QUEUES = {
    "time limit": lambda n, rng: {"time": f"{3600 + n}s"},
    "deadline": lambda n, rng: {"deadline": f"{86400 + n}s"},
    "size": lambda n, rng: {"vram": 13_000 + n % 11_000, "mem": f"{100 + n // 11_000}M"},
    "folder": lambda n, rng: {"cwd": f"folders/{n}"},
    "all four": lambda n, rng: {
        "time": f"{rng.randrange(600, 86400)}s",
        "deadline": f"{rng.randrange(10**5, 10**7)}s",
        "vram": rng.randrange(13_000, 24_000),
        "cwd": f"folders/{n}",
    },
}


def cpu_ms_per_job(options_of):
    rng = random.Random(1)
    with stack.running("8x24G") as site:
        jobs = [{"command": ["true"], "vram": "20G"} | options_of(n, rng) for n in range(WAITING)]
        for job in jobs:
            job["cwd"] = site.folder / job.get("cwd", "")
            job["cwd"].mkdir(parents=True, exist_ok=True)
        site.run("drain", "lab")
        site.client.submit_many(jobs)
        site.run("resume", "lab")
        scheduler = psutil.Process(site.home.daemon_pid("scheduler"))

        def after(number):
            until(lambda: time.sleep(0.2) or site.store.jobs.counts()["complete"] >= number, 600)
            return site.store.jobs.counts()["complete"], sum(scheduler.cpu_times()[:2])

        first, cpu_before = after(300)
        last, cpu_after = after(first + STARTS)
        site.run("drain", "lab")
        return 1000 * (cpu_after - cpu_before) / (last - first)


if __name__ == "__main__":
    figures = {name: [] for name in ("alike", *(sys.argv[1:] or QUEUES))}
    for _ in range(1 if sys.argv[1:] else TURNS):
        for name, found in figures.items():
            found.append(cpu_ms_per_job(QUEUES.get(name, lambda n, rng: {})))
    alike = figures.pop("alike")
    row("50,000 alike jobs", f"{median(alike):.2f} ms for each start", "none")
    for name, found in figures.items():
        ratio = median(own / other for own, other in zip(found, alike, strict=True))
        row(f"  Each with its own {name}", f"{median(found):.2f} ms: {ratio:.2f}x", "at most 2x")
