"""The scheduler process: a Celery beat whose every tick plans, commits and does maintenance.

Only the scheduler that holds the lease leads, and the others stand by. The leader keeps the cluster
state in memory, reads only what changed, and sleeps until it has work.
"""

import contextlib
import logging
import time
from typing import Any

from celery.beat import Scheduler

from vramq.broker.config.settings import Settings
from vramq.broker.errors import BrokerError, Error, OlderFormatError
from vramq.broker.host.home import Home
from vramq.broker.model.cluster_state import ClusterState, ReadySet
from vramq.broker.model.hosts import Host
from vramq.broker.store import Store, migration, open_store
from vramq.broker.store.leader import Changes, Leader, settings_mismatch
from vramq.broker.store.server_checks import durability_warnings
from vramq.broker.text import id_ranges, summary
from vramq.broker.transport.celery_app import create_app
from vramq.scheduler import deadlocks, planner, queue_summary
from vramq.scheduler.notifier import Notifier
from vramq.scheduler.queue_index import QueueIndex

log = logging.getLogger(__name__)

_MAINTENANCE_INTERVAL_S = 1.0
_STANDBY_S = 0.5
# Each report of how long the passes took costs a synced write, so reports are batched.
_REPORT_INTERVAL_S = 5
# Finding a set that makes the planner raise takes many plans, so it is left out for a while.
_ERROR_PAUSE_S = 30
# The search for a deadlock takes at most this share of the time.
_DEADLOCK_SHARE = 0.05
# A higher share keeps the summary of a long queue fresher, and leaves less time for planning.
_SUMMARY_SHARE = 0.02


class Loop:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._leader = Leader(store.connection, settings)
        self._home = Home(settings.home)
        self._policy = settings.policy()
        self._notifier = Notifier(store, settings)
        self._hosts: dict[str, Host] = {}
        self._queue = QueueIndex()
        self._paused: dict[str, tuple[float, ReadySet]] = {}
        """The sets that are left out for an error, each with the time at which that ends."""
        self._view_is_whole = False
        self._plan_due = False
        self._maintenance_due = self._report_due = self._deadlocks_due = self._sleep_s = 0.0
        self._summary_due = 0.0
        self._passes_s: list[float] = []
        self._status = ""
        self._warnings: list[str] = []

    def step(self) -> None:
        """Sleeps until there is work, and runs one pass. An error from Redis is only logged."""
        try:
            busy_again_in = self.run_pass()
            if busy_again_in is None:
                warnings = settings_mismatch(self._store.connection)
                self._log_status(" ".join(["Standing by: another scheduler leads.", *warnings]))
                time.sleep(_STANDBY_S)
            else:
                self._log_status(f"Leading, with strategy {self._policy.strategy}.")
                self._sleep_s = busy_again_in
        except OlderFormatError:
            self._migrate()
        except BrokerError as error:
            # A lost reply may have held changes, which the store hands out only once.
            self._view_is_whole = False
            self._log_status(str(error))
            time.sleep(_STANDBY_S)

    def _migrate(self) -> None:
        try:
            migration.migrate(self._store.connection.url, self._home, log.info)
        except Error as error:
            self._log_status(str(error))
            time.sleep(_STANDBY_S)

    def run_pass(self) -> float | None:
        """Returns the seconds until there is work again, or None if another scheduler leads."""
        changes = self._update_view()
        if changes is None:
            return None
        # Timers fire first, so that the plan starts no job that is past its deadline.
        if changes.next_timer_s <= 0:
            self._leader.fire_timers()
            return 0
        needs_maintenance = time.monotonic() >= self._maintenance_due
        # Time alone can make a job overdue, or bring its deadline near.
        if self._plan_due or needs_maintenance:
            may_reserve = needs_maintenance or self._policy.has_caps
            self._plan_due = self._plan(changes, may_reserve=may_reserve)
        if needs_maintenance:
            unfinished = self._maintain(changes)
            pause_s = 0 if unfinished else _MAINTENANCE_INTERVAL_S
            self._maintenance_due = time.monotonic() + pause_s
        until_maintenance = self._maintenance_due - time.monotonic()
        return 0 if self._plan_due else min(until_maintenance, changes.next_timer_s)

    def close(self) -> None:
        with contextlib.suppress(BrokerError):
            self._leader.resign()

    def _update_view(self) -> Changes | None:
        """Applies all changes, and returns the last batch, or None if another scheduler leads."""
        sleep_s, self._sleep_s = self._sleep_s, 0
        while changes := self._leader.look(afresh=not self._view_is_whole, sleep_s=sleep_s):
            sleep_s = 0
            if changes.afresh:
                self._hosts.clear()
                self._queue = QueueIndex()
                self._paused.clear()
                self._view_is_whole, self._summary_due = True, 0
                self._warn_once(durability_warnings(self._store.connection))
            for name, host in changes.hosts.items():
                self._hosts.pop(name, None)
                if host:
                    self._hosts[name] = host
            for set_id, ready in changes.ready_sets.items():
                paused = self._paused.pop(set_id, None)
                if paused and ready:
                    self._paused[set_id] = paused[0], ready
                else:
                    self._queue.put(set_id, ready)
            self._queue.learn(changes.estimates)
            self._plan_due |= bool(changes.hosts or changes.ready_sets or changes.estimates)
            if not changes.more:
                return changes
        return None

    def _cluster(self, changes: Changes, *, may_reserve: bool) -> ClusterState:
        """Returns the cluster state without its ready sets."""
        hosts = [*self._hosts.values()]
        return ClusterState(
            hosts, (), policy=self._policy, may_reserve=may_reserve, **changes.cluster
        )

    def _plan(self, changes: Changes, *, may_reserve: bool) -> bool:
        """Plans and commits. Returns True if another plan should follow at once."""
        started = time.monotonic()
        for set_id in [id for id, (until, _) in self._paused.items() if until <= started]:
            self._queue.put(set_id, self._paused.pop(set_id)[1])
        cluster, walks = self._queue.shortlist(self._cluster(changes, may_reserve=may_reserve))
        plan = planner.plan(cluster, walks)
        reservations = None if plan.reservations == cluster.reservations else plan.reservations
        if plan.placements or plan.preemptions or reservations is not None:
            self._leader.commit(plan.placements, plan.preemptions, reservations)
        self._passes_s.append(time.monotonic() - started)
        for set_id, error in plan.errors.items():
            self._pause(self._queue.sets[set_id], error)
        return plan.partial or bool(plan.errors)

    def _pause(self, ready: ReadySet, error: Exception) -> None:
        self._paused[ready.id] = time.monotonic() + _ERROR_PAUSE_S, ready
        self._queue.put(ready.id, None)
        jobs = id_ranges(head.id for head in ready.heads)
        log.error("Planning for job %s failed.", jobs, exc_info=error)
        self._store.internal_errors.report(
            f"The scheduler skips job {jobs}, since planning for it fails ({summary(error)}). "
            "This is a bug in vramq, and the scheduler's log has the traceback."
        )

    def _maintain(self, changes: Changes) -> bool:
        """Does one round of maintenance. Returns True if some work is left."""
        for name, status in self._leader.check_hosts():
            log.warning("Host %s is %s: no heartbeat.", name, status)
        if time.monotonic() >= self._report_due:
            passes_s, self._passes_s = self._passes_s, []
            self._report_due = time.monotonic() + _REPORT_INTERVAL_S
            self._store.counters.add_passes(passes_s)
        cluster = self._cluster(changes, may_reserve=False)
        if time.monotonic() >= self._deadlocks_due:
            self._look_for_deadlock(cluster)
        self._queue.sort_some(cluster)
        if time.monotonic() >= self._summary_due:
            self._summarise(cluster)
        self._notifier.send_due()
        more_to_admit = self._store.submissions.admit_leftovers()
        more_to_expire = self._leader.expire()
        return more_to_admit or more_to_expire

    def _look_for_deadlock(self, cluster: ClusterState) -> None:
        started = time.monotonic()
        sets = map(self._queue.current, self._queue.sets.values())
        found = deadlocks.find(self._store, cluster, sets)
        pause_s = (time.monotonic() - started) / _DEADLOCK_SHARE
        self._store.waits.set_deadlock(found, kept_s=pause_s + 10 * _MAINTENANCE_INTERVAL_S)
        self._deadlocks_due = started + pause_s

    def _summarise(self, cluster: ClusterState) -> None:
        started = time.thread_time()
        try:
            found = queue_summary.summarise(self._queue, cluster)
        except Exception as error:
            # Without a summary the pages are only slow, and jobs must go on starting.
            found = None
            log.exception("The queue cannot be summed up.")
            self._store.internal_errors.report(
                f"The pages are slow, since summing up the queue fails ({summary(error)}). "
                "This is a bug in vramq, and the scheduler's log has the traceback."
            )
        self._summary_due = time.monotonic() + (time.thread_time() - started) / _SUMMARY_SHARE
        self._leader.tell_summary(found)

    def _warn_once(self, warnings: list[str]) -> None:
        if warnings != self._warnings:
            for warning in warnings:
                log.warning("Warning: %s", warning)
        self._warnings = warnings

    def _log_status(self, status: str) -> None:
        if status != self._status:
            self._status = status
            log.info("%s", status)


class PlacingScheduler(Scheduler):
    """A beat scheduler with no schedule. Each tick sleeps until there is work, and runs a pass."""

    def setup_schedule(self) -> None:
        # Beat builds a second instance for its banner, and does not set that one up.
        self._loop: Loop = self.app.conf["vramq_loop"]

    def tick(self, *args: Any, **kwargs: Any) -> float:
        self._loop.step()
        return 0

    def close(self) -> None:
        self._loop.close()


def run(settings: Settings) -> None:
    store = open_store(settings)
    app = create_app(store.connection.url)
    app.conf["vramq_loop"] = Loop(store, settings)
    app.Beat(quiet=True, socket_timeout=0, redirect_stdouts=False).run()
