"""Two hosts: one whose daemons are killed, and one that is spared so that its memory can grow.

The spared host and the scheduler reach Redis through a proxy that loses some of its replies.
"""

import contextlib
import random
from collections import Counter

import psutil
import redis

from tests.support.processes import alive, kill, until
from vramq.broker.errors import BrokerError
from vramq.gpu_worker import spool
from vramq.gpu_worker.workspace import job_id_of

CARD_MB = 24576
PATIENCE_S = 120
SHARE_OF_REPLIES_LOST = 0.01
# Each row is one kill. Workers are back soonest, and a dead scheduler's lease stops all starts for
# five seconds, so these shares leave the work time to go on.
VICTIMS = [
    *[("gpu0",), ("gpu1",)] * 4,
    ("gpu0", "gpu1", "cpu"),
    ("gpu1", "api"),
    *[("api",)] * 2,
    *[("agent",), ("redis",)] * 2,
    ("scheduler",),
    ("redis", "gpu0"),
    ("agent", "api"),
    ("up", "redis", "scheduler", "agent", "api"),
]


def answer(question):
    """Asks until the queue is back. Unlike with `until`, the answer may be false."""

    def attempt():
        with contextlib.suppress(BrokerError, redis.ConnectionError, redis.TimeoutError):
            return [question()]

    return until(attempt, PATIENCE_S)[0]


class Cluster:
    def __init__(self, new_site, new_proxy, rng):
        self.lab = new_site()
        self._start_lab()
        self.proxy = new_proxy(self.lab.home.redis_url)
        self._planner = new_site(VRAMQ_URL=self.proxy.url, VRAMQ_KEEP_FOR="2s").up("--no-worker")
        self.spared = new_site(VRAMQ_URL=self.proxy.url, VRAMQ_NAME="spared")
        self.spared.up("--no-scheduler", cards="1x24G")
        self.proxy.loses = lambda _: random.random() < SHARE_OF_REPLIES_LOST
        self.store = self.lab.store
        self.kills = Counter()
        self._rng = rng
        self._deck = []

    def strike(self, spare_scheduler):
        """Kills the first victims in the deck that are alive, so that it seldom has to wait."""
        self._deck = self._deck or self._rng.sample(VICTIMS, len(VICTIMS))

        def first_alive():
            pids = self._pids()
            for row in self._deck:
                roles = [role for role in row if not (spare_scheduler and role == "scheduler")]
                victims = {role: pids.get(role) for role in roles or ["api"]}
                if all(victims.values()):
                    return row, victims
            return None

        row, victims = until(first_alive, PATIENCE_S)
        self._deck.remove(row)
        kill(*victims.values())
        self.kills["+".join(victims)] += 1
        if "up" in victims:
            self._start_lab()

    def kill_a_supervisor(self, may_be_lost):
        """Returns the id of the job that it ran, or None if no job that `may_be_lost` runs."""
        homes = self.lab.home.path, self.spared.home.path
        paths = [path for home in homes for path in home.glob("hosts/*/*/spool/*")]
        for path in self._rng.sample(paths, len(paths)):
            job_id = job_id_of(path.name)
            with contextlib.suppress(KeyError, psutil.NoSuchProcess):
                supervisor = psutil.Process(spool.peek(str(path))["supervisor"])
                if may_be_lost(job_id) and _kill_if_it_holds(supervisor, str(path)):
                    self.kills["supervisor"] += 1
                    return job_id
        return None

    def await_daemons(self):
        roles = {role for row in VICTIMS for role in row}
        until(lambda: self._pids().keys() >= roles, PATIENCE_S)

    def long_lived(self, with_scheduler):
        """Returns the pid of each process that is not being killed, by name."""
        pids = {role: self.spared.home.daemon_pid(role) for role in ("up", "api")}
        pids |= answer(lambda: self.store.hosts.find("spared")).processes
        named = {f"spared {role.removesuffix('@spared')}": pid for role, pid in pids.items()}
        if with_scheduler:
            named["scheduler"] = self._planner.home.daemon_pid("scheduler")
        return named

    def _start_lab(self):
        self.lab.up("--no-scheduler", cards="2x24G")

    def _pids(self):
        sites = dict.fromkeys(("up", "redis", "agent", "api"), self.lab)
        sites["scheduler"] = self._planner
        pids = {role: pid for role, site in sites.items() if (pid := site.home.daemon_pid(role))}
        with contextlib.suppress(BrokerError, psutil.NoSuchProcess):
            for queue, pid in self.store.hosts.find("lab").processes.items():
                # The store may still name a dead worker, whose pid another process could have.
                if alive(pid) and psutil.Process(pid).ppid() == pids.get("agent"):
                    pids[queue.removesuffix("@lab")] = pid
        return pids


def _kill_if_it_holds(supervisor, path):
    """It is suspended first, so that it cannot go on to another job meanwhile."""
    if path not in (file.path for file in supervisor.open_files()):
        return False
    supervisor.suspend()
    until(lambda: supervisor.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE))
    if path not in (file.path for file in supervisor.open_files()):
        supervisor.resume()
        return False
    kill(supervisor.pid)
    return True
