"""What only the leading scheduler does. Each script checks the lease again."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata

from broker.hosts import Host
from broker.jobs import Placement
from broker.ready import ReadySet
from broker.settings import Settings
from broker.sizing import Growth
from broker.specs import Shape
from broker.store import keys
from broker.store.connection import Connection, as_dict
from broker.store.hosts import parse_host

# Too short lets a slow disk depose a healthy leader; too long delays a spare's takeover.
LEASE_MS = 5000
_HEADS = 64


@dataclass(frozen=True)
class Changes:
    """The hosts and ready sets that changed since the last look. None means gone."""

    afresh: bool
    """The changes start from nothing."""
    more: bool
    hosts: dict[str, Host | None]
    ready_sets: dict[str, ReadySet | None]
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
                "strategy": settings.strategy,
                "version": metadata.version("vramq"),
            }
        )

    def look(self, *, afresh: bool) -> Changes | None:
        """Takes or renews the lease. None if another scheduler holds it."""
        arguments = (self._token, LEASE_MS, int(afresh), self._policy, _HEADS)
        reply = self._connection.script("lead", *arguments)
        if reply is None:
            return None
        afresh, more, hosts, ready_sets, next_timer_ms = reply
        return Changes(
            afresh=bool(afresh),
            more=bool(more),
            hosts={
                name: parse_host(as_dict(row), as_dict(booked)) if row else None
                for name, row, booked in hosts
            },
            ready_sets={row[0]: _ready_set(*row) if row[1] else None for row in ready_sets},
            next_timer_s=None if next_timer_ms is None else next_timer_ms / 1000,
        )

    def commit(self, placements: Sequence[Placement]) -> int:
        """Applies placements in order, up to the first that no longer holds. Returns how many."""
        plan = f"[{','.join(placement.dumps() for placement in placements)}]"
        return int(self._connection.script("commit", self._token, plan, secrets.token_hex(8)))

    def fire_timers(self) -> None:
        self._connection.script("fire_timers", self._token)

    def expire(self) -> bool:
        """True if more jobs may be due."""
        return bool(self._connection.script("expire", self._token))

    def check_hosts(self) -> list[tuple[str, str]]:
        """Returns the hosts whose status changed, each with the new one."""
        return [
            (name, status) for name, status in self._connection.script("check_hosts", self._token)
        ]

    def sleep(self, seconds: float) -> None:
        """Until a wake-up, or for this long."""
        self._connection.command("BLPOP", keys.WAKE, f"{max(seconds, 0.01):.3f}")

    def resign(self) -> None:
        self._connection.script("resign", self._token)


def leader_version(connection: Connection) -> str | None:
    """The vramq version of the leading scheduler, or None if none leads."""
    leads, version = connection.commands([("EXISTS", keys.LEASE), ("HGET", keys.META, "version")])
    return version if leads else None


def dissent(connection: Connection) -> list[str]:
    """A warning, if a spare scheduler would lead with other settings."""
    fields = (connection.command("GET", keys.DISSENT) or "").split()
    names = {"keep_ms": "keep_for", "offline_after_ms": "offline_after_s"}
    differing = sorted(names.get(field, field) for field in fields if field != "degraded_after_ms")
    fix = "Only the leader's count, so give every scheduler the same."
    return [f"The schedulers differ in {', '.join(differing)}. {fix}"] if differing else []


def ready_set_of(connection: Connection, job_id: int) -> ReadySet | None:
    """The set in which a queued job waits, or would were it not held."""
    row = connection.script("describe_set", job_id)
    return _ready_set(*row) if row else None


def _ready_set(id: str, size: int, heads: list[str], shape: str, learned: int | None) -> ReadySet:
    priority, _, vram_mb, least_mb, avoid = id.split(":", 4)
    growth = Growth(int(vram_mb), int(least_mb)) if vram_mb else None
    ids = [int(head) for head in heads]
    return ReadySet(
        id, int(priority), Shape.loads(shape), ids, size, learned, growth, avoid or None
    )
