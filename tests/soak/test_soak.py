"""Mixed work on two hosts, under random kills and lost replies. `make soak` is the long run.

The run has several laps. After each, the queue drains and expires, and memory is measured.
"""

import contextlib
import random
import time
from collections import Counter

import pytest

from tests.soak import checks
from tests.soak.cluster import PATIENCE_S, Cluster, answer
from tests.soak.memory import Memory
from tests.soak.work import Piece, Work
from tests.support.processes import until

pytestmark = pytest.mark.failures

KILLS_PER_BACKLOG = 50
KILLS_PER_INSPECTION = 10
KILLS_PER_LOST_JOB = 4
MOST_QUEUED = 400
# The daemons cache up to 4,096 shapes and members. Only a long run has enough work to notice.
CACHE_FILLERS = 4200
LONG_RUN_KILLS = 300


def test_soak(new_proxy, new_site, new_redis, tmp_path, request):
    kills, seed = map(int, request.config.getoption("soak").split(","))
    assert kills >= 20, "Fewer than 20 kills would leave out some victims."
    laps = min(max(kills // 25, 2), 10)
    # A leak in the scheduler shows only if it lives through several laps.
    calm_laps = max(laps // 3, 2) if laps >= 4 else 0
    # Each has its own generator, so that a seed gives the same work whoever is alive to be killed.
    pace, victims, pieces = (random.Random(f"{seed} {use}") for use in ("pace", "kill", "work"))
    cluster, scratch = Cluster(new_site, new_proxy, victims), new_redis()
    history, memory = checks.History(cluster.store), Memory(cluster.store)
    started = time.monotonic()

    def counts():
        history.catch_up()
        return answer(cluster.store.jobs.counts)

    with contextlib.closing(Work(cluster, tmp_path / "work", pieces)) as work:
        if kills >= LONG_RUN_KILLS:
            work.fill_caches(CACHE_FILLERS)
        for lap in range(laps):
            for kill in range(lap * kills // laps, (lap + 1) * kills // laps):
                work.add()
                if kill % KILLS_PER_BACKLOG == 0:
                    work.add(Piece.backlog)
                time.sleep(pace.uniform(0, 0.4))
                cluster.strike(spare_scheduler=lap < calm_laps)
                if kill % KILLS_PER_LOST_JOB == 0:
                    work.lose_a_job()
                if kill % KILLS_PER_INSPECTION == KILLS_PER_INSPECTION // 2:
                    checks.check_invariants(cluster.store, scratch)
                    # On a slow machine, the kills must not outrun the work.
                    work.await_submissions(but=KILLS_PER_BACKLOG)
                    until(lambda: counts()["queued"] < MOST_QUEUED, PATIENCE_S)

            work.await_submissions()
            cluster.await_daemons()
            until(lambda: not any(counts().values()), 2 * PATIENCE_S)
            until(lambda: not list(tmp_path.glob("site*/home/hosts/*/*/s*/*")))
            history.catch_up()
            checks.check_jobs(work, history)
            checks.check_calls(work)
            checks.check_invariants(cluster.store, scratch)
            memory.measure(cluster.long_lived(with_scheduler=lap < calm_laps))
            print(
                f"\nLap {lap + 1} of {laps}: {cluster.kills.total()} kills, {len(work.jobs)} jobs "
                f"and {len(work.calls)} warm calls in {time.monotonic() - started:.0f} s",
                end="",
            )

    preemptions = sum(history.states[id].count("stopping") for id in work.jobs)
    print(f"\nKills: {dict(cluster.kills.most_common())}")
    print(f"Replies lost: {cluster.proxy.lost}")
    print(f"Jobs: {dict(Counter(job.sort for job in work.jobs.values()))}")
    print(f"Pieces of work, by their way in: {dict(Counter(work.routes))}")
    print(f"Preemptions: {preemptions}. Unlike jobs that waited at once: {work.backlogs}")
    print(f"KiB after each lap, for processes as anonymous PSS:\n{memory.table()}")
    assert min(work.backlogs) > 200
    assert cluster.proxy.lost > 0
    memory.check()
