"""The operations of the leading scheduler. Each script checks the lease again."""

import itertools
import json
import logging
import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from vramq.broker.config.settings import Settings
from vramq.broker.errors import since_boot_s
from vramq.broker.model.cluster_state import (
    Estimates,
    Preemption,
    QueueSummary,
    ReadySet,
    Reservation,
)
from vramq.broker.model.hosts import Host
from vramq.broker.model.placements import Placement
from vramq.broker.store import keys
from vramq.broker.store.cluster_state import (
    is_lease_held,
    parse_cluster,
    parse_estimates,
    parse_ready_set,
)
from vramq.broker.store.connection import Connection, as_dict
from vramq.broker.store.hosts import parse_host
from vramq.broker.store.internal_errors import UNREADABLE, InternalErrors
from vramq.broker.store.usage import day_offset_ms
from vramq.broker.text import summary

log = logging.getLogger(__name__)

_STEP_MS = 2000
# A clock that was wrong is mostly put right within this time. If it was the step that put it right,
# deadlines and --begin are late for this long.
_DOUBTED_MS = 300_000


class TimeOfDay:
    """Follows Redis's clock, but believes a step only once it has lasted for a while.

    Otherwise a clock that is days ahead for a moment would end every job that has a deadline.
    """

    def __init__(self) -> None:
        self._offset_ms = math.inf
        self._stepped_at: float | None = None

    def note(self, now: int) -> None:
        since_boot = 1000 * since_boot_s()
        has_stepped = _STEP_MS < abs(now - since_boot - self._offset_ms) < math.inf
        if has_stepped and self._stepped_at is None:
            self._stepped_at = since_boot
        if not has_stepped or since_boot - (self._stepped_at or 0) > _DOUBTED_MS:
            self._offset_ms, self._stepped_at = now - since_boot, None

    def latest(self) -> int:
        """Returns the latest time that it can believably be."""
        return round(min(self._offset_ms + 1000 * since_boot_s() + _STEP_MS, 2**53))


@dataclass(frozen=True)
class Changes:
    """The hosts and ready sets that changed since the last look. None marks one that is gone."""

    afresh: bool
    """Whether the leader must drop its view and rebuild it from these changes."""
    more: bool
    cluster: dict[str, Any]
    """The other fields of a ClusterState, as they are now."""
    hosts: dict[str, Host | None]
    ready_sets: dict[str, ReadySet | None]
    estimates: dict[str, Estimates]
    """These are by the digest of a kind."""
    next_timer_s: float


class Leader:
    def __init__(self, connection: Connection, settings: Settings) -> None:
        self._connection = connection
        self._id = secrets.token_hex(16)
        self._looks = itertools.count()
        self._time_of_day = TimeOfDay()
        self._summary: QueueSummary | None = None
        self._keep_ms = round(1000 * settings.keep_for)
        beat, offline = settings.heartbeat_s, settings.offline_after_s
        self._policy = json.dumps(
            {
                "heartbeat_s": str(beat),
                "degraded_after_ms": round(1000 * min(max(3 * beat, beat + 3), 0.75 * offline)),
                "offline_after_ms": round(1000 * offline),
                **({"keep_ms": self._keep_ms} if "keep_for" in settings.given else {}),
                "enforce": int(settings.enforce),
                **{name: str(value or "") for name, value in settings.policy()},
                "version": metadata.version("vramq"),
            }
        )

    def look(self, *, afresh: bool, sleep_s: float = 0) -> Changes | None:
        """Waits for work, then takes or renews the lease. Returns None if another holds it."""
        sleep = ("BLPOP", keys.WAKE, f"{max(sleep_s, 0.01):.3f}") if sleep_s > 0 else None
        arguments = (
            self._id,
            next(self._looks),
            int(afresh),
            self._policy,
            self._keep_ms,
            day_offset_ms(),
        )
        reply = self._connection.script("lead", *arguments, after=sleep)
        if reply is None:
            # A step of the clock ends the lease, so a spare must know the time from before it.
            self._time_of_day.note(self._connection.now())
            return None
        afresh, more, (now, *cluster), hosts, ready_sets, kinds, timer_at, delay_ms = reply
        self._time_of_day.note(now)
        if afresh:
            self._summary = None
        now = min(now, self._time_of_day.latest())
        due_in_ms = [float(timer_at or math.inf) - now, math.inf if delay_ms is None else delay_ms]
        return Changes(
            afresh=bool(afresh),
            more=bool(more),
            cluster=parse_cluster(now, *cluster),
            hosts={name: self._host(name, rows) for name, *rows in hosts},
            ready_sets={row[0]: self._ready_set(row) for row in ready_sets},
            estimates={kind: parse_estimates(*row) for kind, *row in kinds},
            next_timer_s=min(due_in_ms) / 1000,
        )

    def commit(
        self,
        placements: Sequence[Placement],
        preemptions: Sequence[Preemption] = (),
        reservations: Sequence[Reservation] | None = None,
    ) -> int:
        """Applies placements in order, up to the first that no longer holds. Returns how many."""
        kept = "" if reservations is None else _listed(reservations)
        plan = (_listed(placements), json.dumps(preemptions), kept)
        return int(self._connection.script("commit", self._id, *plan, secrets.token_hex(8)))

    def tell_summary(self, found: QueueSummary | None) -> None:
        if found != self._summary:
            self._connection.script("summarise", self._id, found.dumps() if found else "")
            self._summary = found

    def fire_timers(self) -> None:
        self._connection.script("fire_timers", self._id, self._time_of_day.latest())

    def expire(self) -> bool:
        """Removes a batch of expired jobs. Returns True if more may be due."""
        return bool(self._connection.script("expire", self._id))

    def check_hosts(self) -> list[tuple[str, str]]:
        """Returns the hosts whose status changed, each with the new one."""
        return [(name, status) for name, status in self._connection.script("check_hosts", self._id)]

    def resign(self) -> None:
        self._connection.script("resign", self._id)

    def _host(self, name: str, rows: Sequence[Sequence[str]]) -> Host | None:
        try:
            return parse_host(*map(as_dict, rows)) if rows[0] else None
        except UNREADABLE:
            log.exception("The record of host %s cannot be read.", name)
            InternalErrors(self._connection).report(
                f"Host {name} gets no jobs, since its record cannot be read. Restart its worker."
            )
            return None

    def _ready_set(self, row: Sequence[Any]) -> ReadySet | None:
        try:
            return parse_ready_set(row) if row[1] else None
        except UNREADABLE as error:
            log.warning("The ready set %s cannot be read (%s).", row[0], summary(error))
            self._connection.script("empty_set", self._id, row[0], "its request cannot be read")
            return None


def leader_version(connection: Connection) -> str | None:
    """Returns the vramq version of the leading scheduler, or None if none leads."""
    left_ms, version = connection.commands([("PTTL", keys.LEASE), ("HGET", keys.META, "version")])
    return version if is_lease_held(left_ms) else None


def settings_mismatch(connection: Connection) -> list[str]:
    """Returns a warning if a spare scheduler has other settings than the leader."""
    fields = (connection.command("GET", keys.SETTINGS_MISMATCH) or "").split()
    names = {"keep_ms": "keep_for", "offline_after_ms": "offline_after_s"}
    differing = sorted(names.get(field, field) for field in fields if field != "degraded_after_ms")
    fix = "Only the leading scheduler's settings apply. Give every scheduler the same settings."
    return [f"The schedulers differ in {', '.join(differing)}. {fix}"] if differing else []


def _listed(models: Sequence[Placement | Reservation]) -> str:
    return f"[{','.join(model.dumps() for model in models)}]"
