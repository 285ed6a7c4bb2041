"""The traces through the real store and scheduler: python -m benchmarks.replay_store FOLDER [NAME].

The simulator still plays the jobs, so shared cards slow them alike and no time limit stops them.
Both sides have the default settings, and no job can be preempted. The scheduler runs only when a
job arrives or ends, as the simulator's planner does, and not every second as the daemon does.
So nearly every pass includes maintenance. Its CPU time leaves out that of Redis.
"""

import contextlib
import ctypes
import json
import logging
import mmap
import os
import subprocess
import sys
import time
from collections import deque
from pathlib import Path
from unittest import mock

from benchmarks import stack
from tests.support import builders
from tests.support.redis_server import RedisServer
from tests.support.rig import Rig, lasting_lease
from vramq.broker.model.placements import Placement
from vramq.broker.store import Store, keys
from vramq.scheduler.beat import Loop
from vramq.scheduler.simulator import report, workload
from vramq.scheduler.simulator.engine import Simulation

ORIGIN_S = 1_700_000_000


@contextlib.contextmanager
def stopped_store():
    """Yields an empty store, and its clock, whose `value` is in microseconds."""
    with stack.scratch_folder() as folder, open(folder / "clock", "w+b") as file:
        shim, source = folder / "set_clock.so", Path(__file__).with_name("set_clock.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, source], check=True)
        file.truncate(8)
        clock = ctypes.c_int64.from_buffer(mmap.mmap(file.fileno(), 8))
        clock.value = ORIGIN_S * 10**6
        with mock.patch.dict(os.environ, LD_PRELOAD=str(shim), CLOCK_FILE=file.name):
            # The allocator's threads would spin, since they sleep until a time by this clock.
            server = RedisServer("--jemalloc-bg-thread", "no")
        with contextlib.closing(server), contextlib.closing(Store(server.url)) as store:
            yield store, clock


class StoreReplay(Simulation):
    """A simulation whose jobs are placed by the real scheduler."""

    def __init__(self, tasks, cluster, store, clock):
        super().__init__(tasks, cluster)
        self.rig, self.clock = Rig(store), clock
        self.loop = Loop(store, self.rig.settings)
        self.future, self.claimed = deque(self.jobs.values()), {}
        self.templates = {level: builders.new_job(priority=level) for level in range(1, 6)}
        self.cpu_s = self.most_sets = 0
        for host in cluster:
            store.hosts.register(self.rig.host_id(host.name), host)
            self.rig.beat(host.name)
        self.names = [host.name for host in cluster]

    def schedule(self):
        self.set_clock()
        # No host may seem silent when the clock jumps.
        beats = [part for name in self.names for part in (self.clock.value // 1000, name)]
        self.rig.command("ZADD", keys.HEARTBEATS, *beats)
        for id in [id for id in self.claimed if self.jobs[id].state == "complete"]:
            self.rig.finish(self.claimed.pop(id))
        while self.future and self.future[0].state != "future":
            self.submit(self.future.popleft())
        self.run_passes()
        for id in map(int, self.rig.command("ZRANGE", keys.STATE + "starting", 0, -1)):
            member = self.claimed[id] = self.rig.member(id)
            assert self.rig.claim(member)
            self.start(Placement(job=id, ready_set="", members=[member], rationale=""))
        self.most_sets = max(self.most_sets, self.rig.command("SCARD", keys.READY_SETS))

    def read_clock(self):
        return ORIGIN_S + self.now

    def set_clock(self):
        self.clock.value = round(self.read_clock() * 10**6)
        # Redis may answer from a cached time for a moment.
        for _ in range(1000):
            if self.rig.store.connection.now() == self.clock.value // 1000:
                return
        raise RuntimeError("Redis does not follow set_clock.c.")

    def submit(self, job):
        new = self.templates[job.task.priority]._replace(shape=job.shape)
        assert self.rig.store.submissions.submit([new])[0].id == job.id

    def run_passes(self):
        with mock.patch.object(time, "monotonic", self.read_clock):
            start = time.process_time()
            while self.loop.run_pass() == 0:
                pass
            self.cpu_s += time.process_time() - start


def mean_wait_h(simulation):
    simulation.run()
    assert all(job.state == "complete" for job in simulation.jobs.values())
    return report.figures(simulation)["mean_wait_s"] / 3600


def compare(folder, name):
    tasks = workload.read_jobs(folder / f"{name}.jobs.csv")
    cluster = workload.read_cluster(folder / f"{name}.cluster.csv")
    # If the lease lapsed at each jump of the clock, each pass would read the whole cluster again.
    with lasting_lease(), stopped_store() as (store, clock):
        replay = StoreReplay(tasks, cluster, store, clock)
        stored_h = mean_wait_h(replay)
    simulated_h = mean_wait_h(Simulation(tasks, cluster))
    print(
        f"{name}: a mean wait of {stored_h:.2f} h, against {simulated_h:.2f} h in the simulator; "
        f"at most {replay.most_sets} ready sets; "
        f"{1000 * replay.cpu_s / len(tasks):.1f} ms of the scheduler's CPU for each job started",
        flush=True,
    )


if __name__ == "__main__":
    # The scheduler would warn that this Redis has no persistence.
    logging.disable(logging.WARNING)
    folder = Path(sys.argv[1])
    for name in sys.argv[2:] or json.loads((folder / "baselines.json").read_text()):
        compare(folder, name)
