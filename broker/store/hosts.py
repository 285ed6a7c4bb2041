"""Registers hosts, stores their heartbeats and departures, and reads their records."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from vramq.broker.errors import Error
from vramq.broker.host import accounts
from vramq.broker.model.attempts import Findings, Member, Observation
from vramq.broker.model.constants import DEFAULT_DEGRADED_AFTER_MS
from vramq.broker.model.hosts import (
    WHOLE_HOST,
    Card,
    FileUse,
    Host,
    Inventory,
    OwnerReservation,
    Reading,
    Status,
)
from vramq.broker.model.placements import Assignment, Running
from vramq.broker.model.specs import Model
from vramq.broker.store import keys
from vramq.broker.store.connection import Connection
from vramq.broker.store.internal_errors import UNREADABLE

_BATCH = 1000


class HostIdentity(NamedTuple):
    """A host's name, and the random identity of the state folder that holds that name."""

    name: str
    identity: str


class UnregisteredError(Error):
    """The store does not know this host, or has given its name to another."""

    def __init__(self, host_id: HostIdentity) -> None:
        super().__init__(f"This host is no longer registered as {host_id.name}.")


class Hosts:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def register(self, host_id: HostIdentity, inventory: Inventory) -> None:
        capacity = json.dumps(inventory.capacity())
        refusal = self._connection.script("register", *host_id, inventory.dumps(), capacity)
        match refusal:
            case ["name"]:
                raise Error(
                    f"A worker named {host_id.name} is live, or still has jobs. "
                    "Give this one another --name, "
                    f"or stop that one and `vramq give-up {host_id.name}`."
                )
            case ["card", index, other]:
                raise Error(
                    f"GPU {index} is served by the worker {other}, "
                    "which is live or has jobs on it. "
                    "Stop that one, or choose other cards with --devices."
                )

    def heartbeat(
        self,
        host_id: HostIdentity,
        reading: Reading,
        *,
        replan: bool = True,
        findings: Mapping[str, Findings] | None = None,
        observations: Mapping[str, Observation] | None = None,
        processes: Mapping[str, int] | None = None,
        models: Sequence[str] | None = None,
    ) -> float | None:
        """Returns the seconds between heartbeats, once a scheduler has set them."""
        details = (
            _by_token(findings or {}),
            _by_token(observations or {}),
            json.dumps(processes or {}),
            "" if models is None else json.dumps(models),
        )
        reply = self._connection.script(
            "heartbeat", *host_id, reading.dumps(), int(replan), *details
        )
        if reply is None:
            raise UnregisteredError(host_id)
        return float(reply) if reply else None

    def leave(self, host_id: HostIdentity, *, away: bool) -> None:
        """Records that the agent stops. An `away` host keeps its jobs however long it is gone."""
        self._connection.script("leave", *host_id, int(away))

    def send_all_away(self, reason: str, *, is_restored: bool = False) -> None:
        """Marks every host as away. After a restore, each must register again, and is awaited."""
        self._connection.script("send_away", reason, int(is_restored))

    def new_names(self) -> dict[str, str]:
        """Returns the present name of each host that has been renamed, by its earlier ones."""
        return dict(self._connection.command("HGETALL", keys.RENAMED))

    def awaited(self) -> list[str]:
        return sorted(self._connection.command("SMEMBERS", keys.AWAITED))

    def note_files(self, host_id: HostIdentity, use: FileUse, cut_logs: Sequence[str]) -> None:
        """Stores what the host's files take, and the tokens of the members whose logs were cut."""
        for start in range(0, len(cut_logs) or 1, _BATCH):
            tokens = json.dumps(cut_logs[start : start + _BATCH])
            self._connection.script("note_files", *host_id, use.dumps(), tokens)

    def files_to_remove(self, name: str) -> list[str]:
        """Returns some of the tokens and digests that belonged to jobs which were removed."""
        return list(self._connection.command("SRANDMEMBER", keys.REMOVED + name, _BATCH))

    def note_removed(self, name: str, files: Sequence[str]) -> None:
        self._connection.command("SREM", keys.REMOVED + name, *files)

    def of_identity(self, identity: str) -> set[str]:
        """Returns the names under which a state folder has registered."""
        names = self._names()
        found = self._connection.commands([("HGET", keys.HOST + n, "identity") for n in names])
        return {name for name, its in zip(names, found, strict=True) if its == identity}

    def rename(self, old: Host, new: Inventory) -> None:
        """Gives a host that has not registered yet what admins and drivers have noted of `old`."""
        # A simulated card's UUID holds the name of its host.
        uuids = {a.uuid: b.uuid for a, b in zip(old.inventory.cards, new.cards, strict=True)}
        notes = {"drained": old.drained, "faults": old.faults, "driver_faults": old.driver_faults}
        fields: dict[str, object] = {
            field: {uuids.get(card, card): text for card, text in by_card.items()}
            for field, by_card in notes.items()
        }
        fields["reserved"] = [
            kept.model_dump() | {"cards": [uuids.get(card, card) for card in kept.cards]}
            for kept in old.reserved
        ]
        stored = {field: json.dumps(value) for field, value in fields.items()}
        stored["boot_id"] = old.inventory.boot_id
        self._connection.script("rename", old.name, new.name, json.dumps(stored))

    def give_up(self, name: str, *, remove: bool = False) -> int | None:
        """Returns the number of members on the host, or None if it is live."""
        members: int | None = self._connection.script("give_up", name, int(remove))
        return members

    def drain(self, name: str, card: Card | None, reason: str) -> None:
        self._connection.script("drain", name, card.uuid if card else WHOLE_HOST, reason)

    def resume(self, name: str, card: Card | None) -> None:
        self.drain(name, card, reason="")

    def drained(self, name: str) -> set[str]:
        """Returns the UUIDs of the host's drained cards, and WHOLE_HOST if all of it is."""
        text = self._connection.command("HGET", keys.HOST + name, "drained")
        return set(json.loads(text or "{}"))

    def reading(self, name: str) -> Reading:
        return _reading(self._connection.command("HGET", keys.HOST + name, "reading") or "{}")

    def reserve(self, name: str, wanted: OwnerReservation) -> tuple[int, bool]:
        """Returns the new reservation's id and True, or the id of one in its way and False."""
        id, is_made = self._connection.script("reserve", name, wanted.dumps())
        return id, bool(is_made)

    def refresh_groups(self, name: str, known_owners: Callable[[], Iterable[str]]) -> None:
        """Looks up anew who is in the groups for which the host's cards are reserved."""
        text = self._connection.command("HGET", keys.HOST + name, "reserved")
        for kept in (OwnerReservation(**each) for each in json.loads(text or "[]")):
            if kept.owner.startswith("@"):
                members = accounts.members_of(kept.owner, known_owners())
                if members not in (None, kept.members):
                    self._connection.script("set_members", name, kept.id, json.dumps(members))

    def unreserve(self, name: str, id: int) -> None:
        self._connection.script("unreserve", name, id)

    def inventories(self) -> list[tuple[Inventory, Status]]:
        return parse_inventories(self._connection.script("inventories")[0])

    def observation(self, member: Member) -> Observation | None:
        text = self._connection.command("HGET", keys.HOST + member.host, "observations")
        found = json.loads(text or "{}").get(member.token)
        return Observation.model_validate(found) if found else None

    def all(self) -> list[Host]:
        return self._load(self._names())

    def find(self, name: str) -> Host | None:
        return next(iter(self._load([name])), None)

    def _load(self, names: list[str]) -> list[Host]:
        batch = [
            ("HGETALL", key + name)
            for name in names
            for key in (keys.HOST, keys.BOOKED, keys.MEMBERS)
        ]
        rows = self._connection.commands(batch)
        hosts = []
        for at in range(0, len(rows), 3):
            # This leaves out a host that is gone, and one that the scheduler reports as damaged.
            with contextlib.suppress(*UNREADABLE):
                hosts.append(parse_host(*rows[at : at + 3]))
        limit = self._connection.command("HGET", keys.META, "degraded_after_ms")
        silent_since = self._connection.now() - int(limit or DEFAULT_DEGRADED_AFTER_MS)
        # The scheduler marks silent hosts as degraded, but no scheduler may be running.
        return [
            replace(host, status="degraded", reason="no heartbeat")
            if host.status == "active" and (host.last_heartbeat or 0) < silent_since
            else host
            for host in hosts
        ]

    def _names(self) -> list[str]:
        return sorted(self._connection.command("SMEMBERS", keys.HOSTS))


def _by_token(models: Mapping[str, Model]) -> str:
    return json.dumps(
        {token: model.model_dump(exclude_none=True) for token, model in models.items()}
    )


def parse_host(
    row: Mapping[str, Any], booked: Mapping[str, str], members: Mapping[str, str]
) -> Host:
    return Host(
        inventory=_inventory(row["inventory"]),
        status=row["status"],
        reason=row.get("reason"),
        reading=_reading(row.get("reading", "{}")),
        booked={key: int(amount) for key, amount in booked.items()},
        registered_at=int(row["registered_at"]),
        last_heartbeat=int(row["last_heartbeat"]) if "last_heartbeat" in row else None,
        processes=json.loads(row.get("processes", "{}")),
        drained=json.loads(row.get("drained", "{}")),
        faults=json.loads(row.get("faults", "{}")),
        driver_faults=json.loads(row.get("driver_faults", "{}")),
        reserved=[OwnerReservation(**each) for each in json.loads(row.get("reserved", "[]"))],
        models=json.loads(row.get("models", "[]")),
        files=_files(row.get("files", "{}")),
        has_left="left" in row,
        running=tuple(filter(None, (_running(*member) for member in sorted(members.items())))),
    )


# A host is read again whenever one of its members changes, but these parts are usually the same.
_inventory = functools.lru_cache(maxsize=4096)(Inventory.loads)
_files = functools.lru_cache(maxsize=64)(FileUse.loads)
_reading = functools.lru_cache(maxsize=64)(Reading.loads)


@functools.lru_cache(maxsize=4096)
def _running(token: str, text: str) -> Running | None:
    assignment = parse_assignment(text)
    return Running.of(token, assignment) if assignment else None


def parse_inventories(rows: Sequence[tuple[str, Status]]) -> list[tuple[Inventory, Status]]:
    found = []
    for text, status in rows:
        with contextlib.suppress(*UNREADABLE):
            found.append((_inventory(text), status))
    return found


# Every worker reads all of its host's members each second.
@functools.lru_cache(maxsize=512)
def parse_assignment(text: str) -> Assignment | None:
    """Returns None for unreadable text. The host's sums still count the member's bookings."""
    try:
        return Assignment.loads(text)
    except UNREADABLE:
        return None
