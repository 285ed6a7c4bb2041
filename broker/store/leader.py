"""The operations of the leading scheduler. Each script checks the lease again."""

import json
import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from vramq.broker.cluster_state import Estimates, Preemption, ReadySet, Reservation
from vramq.broker.constants import HEADS
from vramq.broker.hosts import Host
from vramq.broker.placements import Placement
from vramq.broker.settings import Settings
from vramq.broker.store import keys
from vramq.broker.store.cluster_state import parse_cluster, parse_ready_set
from vramq.broker.store.connection import Connection, as_dict
from vramq.broker.store.faults import UNREADABLE, Faults
from vramq.broker.store.hosts import parse_host
from vramq.broker.text import summary

log = logging.getLogger(__name__)

# Too short lets a slow disk depose a healthy leader; too long delays a spare's takeover.
LEASE_MS = 5000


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
    next_timer_s: float | None


class Leader:
    def __init__(self, connection: Connection, settings: Settings) -> None:
        self._connection = connection
        self._token = secrets.token_hex(16)
        beat, offline = settings.heartbeat_s, settings.offline_after_s
        self._policy = json.dumps(
            {
                "heartbeat_s": str(beat),
                "degraded_after_ms": round(1000 * min(max(3 * beat, beat + 3), 0.75 * offline)),
                "offline_after_ms": round(1000 * offline),
                "keep_ms": round(1000 * settings.keep_for),
                "enforce": int(settings.enforce),
                **{name: str(value or "") for name, value in settings.policy()},
                "version": metadata.version("vramq"),
            }
        )

    def look(self, *, afresh: bool, sleep_s: float = 0) -> Changes | None:
        """Waits for work, then takes or renews the lease. Returns None if another holds it."""
        sleep = ("BLPOP", keys.WAKE, f"{max(sleep_s, 0.01):.3f}") if sleep_s > 0 else None
        arguments = (self._token, LEASE_MS, int(afresh), self._policy, HEADS)
        reply = self._connection.script("lead", *arguments, after=sleep)
        if reply is None:
            return None
        afresh, more, cluster, hosts, ready_sets, kinds, next_timer_ms = reply
        return Changes(
            afresh=bool(afresh),
            more=bool(more),
            cluster=parse_cluster(*cluster),
            hosts={name: self._host(name, rows) for name, *rows in hosts},
            ready_sets={row[0]: self._ready_set(row) for row in ready_sets},
            estimates={kind: Estimates(ms and int(ms) / 1000, *mb) for kind, ms, *mb in kinds},
            next_timer_s=None if next_timer_ms is None else next_timer_ms / 1000,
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
        return int(self._connection.script("commit", self._token, *plan, secrets.token_hex(8)))

    def fire_timers(self) -> None:
        self._connection.script("fire_timers", self._token)

    def expire(self) -> bool:
        """Removes a batch of expired jobs. Returns True if more may be due."""
        return bool(self._connection.script("expire", self._token))

    def check_hosts(self) -> list[tuple[str, str]]:
        """Returns the hosts whose status changed, each with the new one."""
        return [
            (name, status) for name, status in self._connection.script("check_hosts", self._token)
        ]

    def resign(self) -> None:
        self._connection.script("resign", self._token)

    def _host(self, name: str, rows: Sequence[Sequence[str]]) -> Host | None:
        try:
            return parse_host(*map(as_dict, rows)) if rows[0] else None
        except UNREADABLE:
            log.exception("The record of host %s cannot be read.", name)
            Faults(self._connection).report(
                f"Host {name} gets no jobs, since its record cannot be read. Restart its worker."
            )
            return None

    def _ready_set(self, row: Sequence[Any]) -> ReadySet | None:
        try:
            return parse_ready_set(row) if row[1] else None
        except UNREADABLE as error:
            log.warning("The ready set %s cannot be read (%s).", row[0], summary(error))
            self._connection.script("empty_set", self._token, row[0], "its request cannot be read")
            return None


def leader_version(connection: Connection) -> str | None:
    """Returns the vramq version of the leading scheduler, or None if none leads."""
    leads, version = connection.commands([("EXISTS", keys.LEASE), ("HGET", keys.META, "version")])
    return version if leads else None


def settings_mismatch(connection: Connection) -> list[str]:
    """Returns a warning if a spare scheduler has other settings than the leader."""
    fields = (connection.command("GET", keys.SETTINGS_MISMATCH) or "").split()
    names = {"keep_ms": "keep_for", "offline_after_ms": "offline_after_s"}
    differing = sorted(names.get(field, field) for field in fields if field != "degraded_after_ms")
    fix = "Only the leading scheduler's settings apply. Give every scheduler the same settings."
    return [f"The schedulers differ in {', '.join(differing)}. {fix}"] if differing else []


def _listed(models: Sequence[Placement | Reservation]) -> str:
    return f"[{','.join(model.dumps() for model in models)}]"
