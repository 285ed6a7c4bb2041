"""Drives the store by hand, in the parts of scheduler and worker."""

import contextlib
import itertools
from dataclasses import replace
from unittest import mock

from tests.support import builders
from vramq.broker.config.settings import load_settings
from vramq.broker.model import constants
from vramq.broker.model.attempts import Outcome
from vramq.broker.model.hosts import Reading
from vramq.broker.model.policy import Policy
from vramq.broker.store import cluster_state, keys, scripts
from vramq.broker.store.hosts import HostIdentity
from vramq.broker.store.leader import Leader
from vramq.scheduler import planner

_FOREVER_MS = 10 * 365 * 86400 * 1000


@contextlib.contextmanager
def lasting_lease():
    """The lease of a store that is opened in this block does not run out, however slow we are."""
    scripts.load.cache_clear()
    try:
        with (
            mock.patch.object(constants, "LEASE_MS", _FOREVER_MS),
            mock.patch.object(cluster_state, "LEASE_MS", _FOREVER_MS),
        ):
            yield
    finally:
        scripts.load.cache_clear()


class Rig:
    def __init__(self, store, **settings):
        self.store = store
        self.command = store.connection.command
        self.settings = load_settings(**{"heartbeat_s": 600, "offline_after_s": 3600} | settings)
        self.leader = Leader(store.connection, self.settings)
        self._ports = itertools.count(20000)

    def host_id(self, name="a"):
        return HostIdentity(name, f"identity-{name}")

    def join(self, name="a", cards=(24,), **fields):
        self.store.hosts.register(self.host_id(name), builders.inventory(name, cards, **fields))
        self.beat(name)

    def beat(self, name="a"):
        self.store.hosts.heartbeat(self.host_id(name), Reading())

    def submit(self, **options):
        return self.store.submissions.submit([builders.new_job(**options)])[0].id

    def whole_plan(self):
        self.leader.look(afresh=True)
        cluster = self.store.cluster_state.current()
        return planner.plan(replace(cluster, policy=Policy(strategy="first-fit", order="fifo")))

    def plan(self):
        return self.whole_plan().placements

    def place(self):
        plan = self.whole_plan()
        return self.leader.commit(plan.placements, plan.preemptions, plan.reservations)

    def fire(self, timer):
        self.leader.look(afresh=True)
        for timers in (keys.TIMERS, keys.DELAYS):
            self.command("ZADD", timers, "XX", 0, timer)
        self.leader.fire_timers()

    def uptime(self):
        self.leader.look(afresh=True)
        return int(self.command("HGET", keys.META, "uptime_ms"))

    def pass_uptime(self, seconds):
        """As if the queue had run for so much longer. What is then due fires or expires."""
        self.command("HSET", keys.META, "uptime_ms", self.uptime() + round(1000 * seconds))
        self.leader.fire_timers()
        while self.leader.expire():
            pass

    def job(self, job_id):
        return self.store.jobs.get(job_id)

    def member(self, job_id, attempt=0):
        """Of the given attempt, or else of the last."""
        return self.job(job_id).attempts[attempt - 1].members[0]

    def claim(self, member, spool_id="spool"):
        host_id = self.host_id(member.host)
        return self.store.members.claim(
            host_id, member.token, spool_id, next(self._ports), "/no/log"
        )

    def finish(self, member, cause="exited", exit_code=0, **extras):
        reason = None if (cause, exit_code) == ("exited", 0) else f"{cause} {exit_code}"
        outcome = Outcome(cause=cause, exit_code=exit_code, reason=reason)
        self.store.members.finish(self.host_id(member.host), member.token, outcome, **extras)

    def start(self, job_id):
        self.place()
        self.claim(self.member(job_id))
        return self.member(job_id)

    def run(self, **options):
        """Returns the id and the member of a job that is now running."""
        job_id = self.submit(**options)
        return job_id, self.start(job_id)

    def cancel(self, job_id):
        return self.store.control.cancel([self.job(job_id)], by="ada")[0]

    def silence(self, name="a", seconds=4000, leading_s=4000):
        """As if the host had been silent, and the scheduler leading, for so long."""
        self.leader.look(afresh=True)
        now = self.store.connection.now()
        self.command("ZADD", keys.HEARTBEATS, "XX", now - seconds * 1000, name)
        self.command("HSET", keys.META, "leading_since", now - leading_s * 1000)
        self.leader.check_hosts()
