"""Measures the host, its cards and its members, for the heartbeat."""

import re
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from vramq.broker.model import fit
from vramq.broker.model.attempts import Findings, Observation
from vramq.broker.model.hosts import Card, Reading
from vramq.broker.model.placements import Assignment
from vramq.broker.units import format_duration
from vramq.gpu_worker import spool
from vramq.gpu_worker.agent import attribution
from vramq.gpu_worker.agent.attribution import cpu_seconds
from vramq.gpu_worker.agent.busy_gauge import ACTIVE_PERCENT, Part, parts_of
from vramq.gpu_worker.agent.cards import Cards
from vramq.gpu_worker.agent.observer import IDLE_WARNING_SHARE, Observer, Signs
from vramq.gpu_worker.worker.supervisor_pool import NO_ROOT_SUPERVISOR
from vramq.gpu_worker.workspace import Workspace, size_of

# Reading all of /proc is the most expensive part of a measurement.
_CPU_INTERVAL_S = 1


class Measurement(NamedTuple):
    reading: Reading
    observations: dict[str, Observation]
    findings: dict[str, Findings]


class Meter:
    def __init__(self, cards: Cards, workspace: Workspace, stall_after_s: float) -> None:
        self.cards = cards
        self._workspace = workspace
        self._stall_after_s = stall_after_s
        self._observers: dict[str, Observer] = {}
        self._cpu_s: dict[str, float] = {}
        self._cpu_due = 0.0
        self._warned: set[str] = set()
        self.idle_limit_s: float | None = None

    def measure(
        self, assigned: Mapping[str, Assignment], drained: Collection[str], patience_s: float
    ) -> Measurement:
        """Measures once. A card that does not answer within `patience_s` keeps its last reading."""
        # The marks are read first, so that any exit seen here came before the cards' samples.
        marks = {token: spool.peek(self._workspace.spool(token)) for token in assigned}
        marks = {token: found for token, found in marks.items() if "supervisor" in found}
        supervisors = {
            found[role]: token
            for token, found in marks.items()
            for role in ("supervisor", "caller")
            if found.get(role) and "exit" not in found
        }
        self.cards.read(assigned, supervisors, drained, patience_s)
        now = time.monotonic()
        if supervisors and now >= self._cpu_due:
            self._cpu_s = cpu_seconds(supervisors)
            self._cpu_due = now + _CPU_INTERVAL_S

        self._observers = {
            token: self._observers.get(token) or Observer(assigned[token], self._stall_after_s, now)
            for token in marks
        }
        states = self.cards.states.values()
        reading = Reading(
            cards={state.card.uuid: state.reading() for state in states},
            first_doubtful=self.cards.first_doubtful,
            cpu_percent=psutil.cpu_percent(),
            memory_percent=psutil.virtual_memory().percent,
            problem=self._workspace.disk_problem() or self._supervisor_problem(),
        )
        result = Measurement(reading, {}, {})
        parts = self._busy_parts(assigned)
        for token, observer in self._observers.items():
            signs = self._signs(token, assigned[token], marks[token], now)
            cards = [parts[b.uuid] for b in assigned[token].bookings if b.uuid in parts]
            if cards and "exit" not in marks[token]:
                signs = signs._replace(busy_parts=[each[token] for each in cards if token in each])
            seen = observer.observe(signs, now, self.idle_limit_s)
            result.observations[token], result.findings[token] = seen
        self._warn_of_idleness({token for token, found in result.findings.items() if found.idle})
        return result

    def close(self) -> None:
        self.cards.close()

    def _warn_of_idleness(self, idle: set[str]) -> None:
        limit_s = self.idle_limit_s or 0
        for token in idle - self._warned:
            warning = (
                f"\n[vramq: this job's cards have been idle for {format_duration(limit_s)}. After "
                f"{format_duration(IDLE_WARNING_SHARE * limit_s)} more, it is stopped for any job "
                "that needs them.]\n"
            ).encode()
            self._workspace.add_to_log(token, warning)
            self._observers[token].skip_output(len(warning))
        self._warned = idle

    def _busy_parts(self, assigned: Mapping[str, Assignment]) -> dict[str, dict[str, Part]]:
        """Returns the members' parts of each card that reports its utilisation, by its UUID."""
        found = {}
        for uuid, state in self.cards.states.items():
            if state.split and state.split.busy_percent is not None:
                # A member without VRAM runs no kernel, so the reading may be its predecessor's.
                users = self._observers.keys() & state.split.users
                in_order = sorted(users, key=lambda token: (assigned[token].since, token))
                gauges = {token: self._observers[token].gauge for token in in_order}
                found[uuid] = parts_of(state.split.busy_percent, gauges)
        return found

    def _supervisor_problem(self) -> str | None:
        if not self._workspace.is_shared:
            return None
        # A connection would start a supervisor, so the kernel's list of sockets is read instead.
        path = bytes(self._workspace.home.supervisor_socket)
        listening = re.compile(rb" 00010000 .* %s$" % re.escape(path), re.MULTILINE)
        return None if listening.search(Path("/proc/net/unix").read_bytes()) else NO_ROOT_SUPERVISOR

    def _signs(
        self, token: str, assignment: Assignment, marks: Mapping[str, Any], now: float
    ) -> Signs:
        states = self.cards.states
        booked_mb = {b.uuid: b.vram_mb for b in assignment.bookings if b.uuid in states}
        own = [states[uuid] for uuid in booked_mb]
        signs = Signs(
            cpu_s=self._cpu_s.get(token, 0),
            output_bytes=size_of(self._workspace.log(token)),
            progress_bytes=size_of(self._workspace.scratch(token, "progress")),
            cards_are_idle=bool(own) and all(_is_idle_for(token, state.split) for state in own),
            awaits_gang=marks.get("awaits_gang", False) and "go" not in marks,
            card_failed=any(token in s.victims or (s.trouble and s.trouble.lost) for s in own),
            card_unread=any(not state.split for state in own),
            card_suspect=any(s.problem or s.history.explains_a_failure(now) for s in own),
            on_wrong_card=any(s.split and token in s.split.trespassers for s in states.values()),
            in_anothers_room=any(
                s.split and _takes_room(token, s.card, s.split) for s in states.values()
            ),
            measured_after_exit="exit" in marks and bool(own) and all(s.is_fresh for s in own),
        )
        for state in own:
            if state.split:
                signs = _add_card(signs, token, booked_mb[state.card.uuid], state.card, state.split)
        return signs


def _is_idle_for(token: str, split: attribution.Split | None) -> bool:
    if split is None or split.busy_percent is None:
        return False
    return split.busy_percent < ACTIVE_PERCENT or token not in split.users


def _takes_room(token: str, card: Card, split: attribution.Split) -> bool:
    """Tells whether the member reaches into others' bookings on a card that it did not book."""
    # A renderer ignores CUDA_VISIBLE_DEVICES, and may take as little of a card as a desktop does.
    is_large = split.trespassers.get(token, 0) > fit.DESKTOP_MB
    return is_large and sum(split.trespassers.values()) > card.capacity_mb - split.booked_mb


def _add_card(
    signs: Signs, token: str, booked_mb: int, card: Card, split: attribution.Split
) -> Signs:
    own_mb = split.measured[token]
    others_mb = split.reading.outside_mb + split.measured.total() - own_mb
    room_mb = card.capacity_mb - booked_mb or fit.DESKTOP_MB
    alone = others_mb <= fit.DESKTOP_MB and (own_mb or token in split.inferred)
    busy_percent = (split.reading.busy_percent or 0) if alone else 0
    return signs._replace(
        vram_mb=max(signs.vram_mb or 0, own_mb, split.inferred.get(token, 0)) or None,
        exact=signs.exact or bool(own_mb),
        blurred=signs.blurred or split.blurred,
        over=signs.over or own_mb > booked_mb,
        overruns_into_others=signs.overruns_into_others
        or token in split.in_others_room(card.capacity_mb),
        crowded=signs.crowded or others_mb > room_mb,
        own_busy_percent=max(signs.own_busy_percent or 0, busy_percent),
    )
