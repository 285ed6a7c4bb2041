"""Measures the host, its cards and its members, for the heartbeat."""

import contextlib
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from vramq.broker import fit
from vramq.broker.hosts import Card, CardReading, Inventory, Outsider, Reading
from vramq.broker.jobs import Assignment, Findings, Observation
from vramq.broker.text import printable
from vramq.gpu_worker import spool
from vramq.gpu_worker.agent import vram
from vramq.gpu_worker.agent.nvml import Sample
from vramq.gpu_worker.agent.observer import Observer, Signs
from vramq.gpu_worker.agent.probes import Probe
from vramq.gpu_worker.job.processes import Process, describe_process, process_table
from vramq.gpu_worker.worker.supervisor_pool import NO_ROOT_SUPERVISOR
from vramq.gpu_worker.workspace import Workspace, size_of

_OUTSIDERS_NAMED = 3
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
# Reading all of /proc is the most expensive part of a measurement.
_CPU_INTERVAL_S = 1


class Measurement(NamedTuple):
    reading: Reading
    observations: dict[str, Observation]
    findings: dict[str, Findings]


class Meter:
    def __init__(self, inventory: Inventory, workspace: Workspace, stall_after_s: float) -> None:
        self._workspace = workspace
        self._stall_after_s = stall_after_s
        self._probes = {c.uuid: Probe(c) for c in inventory.cards if not c.simulated}
        self._accounts = {uuid: vram.Account() for uuid in self._probes}
        self._splits: dict[str, vram.Split] = {}
        self._observers: dict[str, Observer] = {}
        self._cpu_s: dict[str, float] = {}
        self._cpu_due = 0.0

    def measure(self, assigned: Mapping[str, Assignment], patience_s: float) -> Measurement:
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
        answered = self._read_cards(assigned, supervisors, patience_s)
        now = time.monotonic()
        if supervisors and now >= self._cpu_due:
            self._cpu_s = _cpu_seconds(supervisors)
            self._cpu_due = now + _CPU_INTERVAL_S

        self._observers = {
            token: self._observers.get(token) or Observer(assigned[token], self._stall_after_s, now)
            for token in marks
        }
        reading = Reading(
            cards={uuid: self._card_reading(uuid) for uuid in self._probes},
            cpu_percent=psutil.cpu_percent(),
            memory_percent=psutil.virtual_memory().percent,
            problem=self._workspace.disk_problem() or self._supervisor_problem(),
        )
        result = Measurement(reading, {}, {})
        for token, observer in self._observers.items():
            signs = self._signs(token, assigned[token], marks[token], answered)
            result.observations[token], result.findings[token] = observer.observe(signs, now)
        return result

    def close(self) -> None:
        for probe in self._probes.values():
            probe.close()

    def _supervisor_problem(self) -> str | None:
        if not self._workspace.is_shared:
            return None
        # A connection would start a supervisor, so the kernel's list of sockets is read instead.
        path = bytes(self._workspace.home.supervisor_socket)
        listening = re.compile(rb" 00010000 .* %s$" % re.escape(path), re.MULTILINE)
        return None if listening.search(Path("/proc/net/unix").read_bytes()) else NO_ROOT_SUPERVISOR

    def _read_cards(
        self, assigned: Mapping[str, Assignment], supervisors: Mapping[int, str], patience_s: float
    ) -> set[str]:
        """Samples the cards. Returns the UUIDs of those that gave a fresh sample or are failing."""
        asked = {uuid for uuid, probe in self._probes.items() if probe.ask()}
        until = time.monotonic() + patience_s
        answered = set()
        for uuid, probe in self._probes.items():
            sample = probe.collect(until)
            if sample:
                booked = {
                    token: booking.vram_mb
                    for token, assignment in assigned.items()
                    for booking in assignment.bookings
                    if booking.uuid == uuid
                }
                found = {pid: _owner(pid, supervisors) for pid in sample.processes}
                owners = {pid: owner for pid, owner in found.items() if owner is not None}
                split = self._accounts[uuid].settle(sample, owners, booked, time.monotonic())
                outsiders = _name_outsiders(sample, [p for p in owners if owners[p] not in booked])
                reading = split.reading.model_copy(update={"outsiders": outsiders})
                self._splits[uuid] = split._replace(reading=reading)
            if probe.problem or (sample and uuid in asked):
                answered.add(uuid)
        return answered

    def _card_reading(self, uuid: str) -> CardReading:
        problem = self._probes[uuid].problem
        return CardReading(problem=problem) if problem else self._splits[uuid].reading

    def _signs(
        self, token: str, assignment: Assignment, marks: Mapping[str, Any], answered: set[str]
    ) -> Signs:
        real = [booking for booking in assignment.bookings if booking.uuid in self._probes]
        signs = Signs(
            cpu_s=self._cpu_s.get(token, 0),
            output_bytes=size_of(self._workspace.log(token)),
            progress_bytes=size_of(self._workspace.scratch(token, "progress")),
            card_lost=any(self._probes[booking.uuid].lost for booking in real),
            awaits_gang=marks.get("awaits_gang", False) and "go" not in marks,
            card_unread=any(self._probes[booking.uuid].problem for booking in real),
            measured_after_exit="exit" in marks
            and answered.issuperset(b.uuid for b in real)
            and bool(real),
        )
        for booking in real:
            probe = self._probes[booking.uuid]
            if not probe.problem:
                signs = _add_card(
                    signs, token, booking.vram_mb, probe.card, self._splits[booking.uuid]
                )
        return signs


def _add_card(signs: Signs, token: str, booked_mb: int, card: Card, split: vram.Split) -> Signs:
    own_mb = split.measured[token]
    others_mb = split.reading.outside_mb + split.measured.total() - own_mb
    room_mb = card.capacity_mb - booked_mb or fit.DESKTOP_MB
    alone = others_mb <= fit.DESKTOP_MB and (own_mb or token in split.inferred)
    busy = (split.reading.busy_percent or 0) if alone else 0
    return signs._replace(
        vram_mb=max(signs.vram_mb or 0, own_mb, split.inferred.get(token, 0)) or None,
        exact=signs.exact or bool(own_mb),
        blurred=signs.blurred or split.blurred,
        over=signs.over or own_mb > booked_mb,
        crowded=signs.crowded or others_mb > room_mb,
        own_busy_percent=max(signs.own_busy_percent or 0, busy),
    )


def _owner(
    pid: int, supervisors: Mapping[int, str], table: Mapping[int, Process] | None = None
) -> str | None:
    """Returns the token of the supervisor above a pid, or OUTSIDER, or None for an unseen pid."""
    look_up = describe_process if table is None else table.get
    ancestor = pid
    while ancestor not in supervisors:
        process = look_up(ancestor)
        if process is None:
            break
        ancestor = process.parent
    return None if ancestor == pid else supervisors.get(ancestor, vram.OUTSIDER)


def _cpu_seconds(supervisors: Mapping[int, str]) -> dict[str, float]:
    table = process_table()
    seconds = dict.fromkeys(supervisors.values(), 0.0)
    for pid, process in table.items():
        if token := _owner(pid, supervisors, table):
            seconds[token] += process.cpu_ticks / _TICKS_PER_S
    return seconds


def _name_outsiders(sample: Sample, pids: list[int]) -> list[Outsider]:
    outsiders = []
    for pid in sorted(pids, key=sample.processes.__getitem__, reverse=True)[:_OUTSIDERS_NAMED]:
        with contextlib.suppress(psutil.Error):
            # Only the name is reported, since a command line may hold secrets.
            process = psutil.Process(pid)
            name = printable(process.name(), 40)
            user = printable(process.username(), 40)
            outsiders.append(Outsider(pid=pid, name=name, user=user, vram_mb=sample.processes[pid]))
    return outsiders
