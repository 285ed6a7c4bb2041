"""Two hosts: one whose daemons are killed, and one that is spared so that its memory can grow."""

import contextlib
from collections import Counter

import psutil
import redis

from tests.support.processes import alive, kill, until
from vramq.broker.errors import BrokerError

CARD_MB = 24576
PATIENCE_S = 120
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
    def __init__(self, new_site, rng):
        self.lab = new_site(VRAMQ_KEEP_FOR="2s").up(cards="2x24G")
        self.spared = new_site(VRAMQ_URL=self.lab.home.redis_url, VRAMQ_NAME="spared")
        self.spared.up("--no-scheduler", cards="1x24G")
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
            self.lab.up(cards="2x24G")

    def await_daemons(self):
        roles = {role for row in VICTIMS for role in row}
        until(lambda: self._pids().keys() >= roles, PATIENCE_S)

    def long_lived(self, with_scheduler):
        """Returns the pid of each process that is not being killed, by name."""
        pids = {role: self.spared.home.daemon_pid(role) for role in ("up", "api")}
        pids |= answer(lambda: self.store.hosts.find("spared")).processes
        named = {f"spared {role.removesuffix('@spared')}": pid for role, pid in pids.items()}
        if with_scheduler:
            named["scheduler"] = self.lab.home.daemon_pid("scheduler")
        return named

    def _pids(self):
        roles = ("up", "redis", "scheduler", "agent", "api")
        pids = {role: pid for role in roles if (pid := self.lab.home.daemon_pid(role))}
        with contextlib.suppress(BrokerError, psutil.NoSuchProcess):
            for queue, pid in self.store.hosts.find("lab").processes.items():
                # The store may still name a dead worker, whose pid another process could have.
                if alive(pid) and psutil.Process(pid).ppid() == pids.get("agent"):
                    pids[queue.removesuffix("@lab")] = pid
        return pids
