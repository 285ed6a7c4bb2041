"""The pages, with 512 made-up cards, 1,024 jobs on them, and 100,000 that wait."""

import multiprocessing
import time
from statistics import median

from benchmarks import fleet, stack
from benchmarks.stack import row, seconds
from tests.support.processes import until

HOSTS, PLACED, WAITING, SHAPES = 64, 1024, 100_000, 1000


def uncached_ms(action):
    taken = [1]
    for _ in range(5):
        time.sleep(1 + 4 * max(taken))
        taken.append(seconds(action))
    return 1000 * median(taken[1:])


if __name__ == "__main__":
    with stack.running(cards=None) as site:
        site.run("up", "--no-worker")
        # Cards that report no utilisation are shared by VRAM alone, with no job to watch first.
        arguments = site.home.redis_url, HOSTS, None
        beating = multiprocessing.Process(target=fleet.beat, args=arguments)
        beating.start()
        try:
            until(lambda: sum(host.status == "active" for host in site.store.hosts.all()) == HOSTS)
            site.client.submit_many([{"command": ["true"], "vram": "6G"}] * PLACED)
            until(lambda: site.store.jobs.counts()["starting"] == PLACED)
            common = {"command": ["true"], "owner": "ada", "group": "big"}
            jobs = [common | {"vram": 20_000 + n % SHAPES} for n in range(WAITING)]
            last = site.client.submit_many(jobs)[-1]
            paths = ["/gpus", f"/job/{last.id}", "/metrics", "/api/vramq/status", "/tasks"]
            paths += ["/jobs", "/jobs?group=big", "/jobs?owner=nobody", "/timeline"]
            for path in (*paths, "/sweep?owner=ada&group=big"):
                took = uncached_ms(lambda path=path: site.flower(path))
                row(f"GET {path}", f"{took:.0f} ms", "none")
            row("vramq top", f"{uncached_ms(lambda: site.run('top')):.0f} ms", "none")
        finally:
            beating.kill()
