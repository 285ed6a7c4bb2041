"""Keeps what is known of each real card up to date: its use, its troubles and its faults."""

import contextlib
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import psutil

from vramq.broker.model.hosts import WHOLE_HOST, Card, CardReading, Outsider
from vramq.broker.model.placements import Assignment
from vramq.broker.text import printable
from vramq.gpu_worker.agent import attribution
from vramq.gpu_worker.agent.attribution import owner_of
from vramq.gpu_worker.agent.devices import Sample
from vramq.gpu_worker.agent.health import FaultHistory, problem_of
from vramq.gpu_worker.agent.inventory import Hardware
from vramq.gpu_worker.agent.probes import Answer, Probe, Trouble

_OUTSIDERS_NAMED = 3
_REPARTITIONED = Trouble("the MIG partitioning has changed, and it no longer exists")


@dataclass
class CardState:
    card: Card
    account: attribution.Account = field(default_factory=attribution.Account)
    history: FaultHistory = field(default_factory=FaultHistory)
    split: attribution.Split | None = None
    """The latest measurement, or None if the card is not being read."""
    trouble: Trouble | None = None
    problem: str | None = None
    """What the card's health says against new jobs."""
    unreported_fault: str | None = None
    victims: set[str] = field(default_factory=set)
    """The members that were on the card when it failed."""
    is_fresh: bool = False
    """Whether the last `read` got a sample that it had asked for, or found the card failing."""
    is_released: bool = False

    def reading(self) -> CardReading:
        if self.is_released:
            return CardReading(is_released=True, problem=self.problem, fault=self.unreported_fault)
        if not self.split:
            problem = self.trouble.text if self.trouble else "not measured yet"
            return CardReading(problem=problem, fault=self.unreported_fault)
        update = {"problem": self.problem, "fault": self.unreported_fault}
        return self.split.reading.model_copy(update=update)


class Cards:
    def __init__(self, hardware: Hardware, earlier: "Cards | None" = None) -> None:
        """The cards that were in `earlier` too keep their known faults."""
        devices = hardware.devices
        self.states = {card.uuid: CardState(card) for device in devices for card in device.cards}
        for uuid, state in earlier.states.items() if earlier else ():
            if uuid in self.states:
                self.states[uuid].history = state.history
        self.layouts = {device.uuid: device.layout for device in devices}
        """The UUIDs of each device's cards, as last seen."""
        self._hardware = hardware
        self._probes = [Probe(device) for device in devices]

    @property
    def first_doubtful(self) -> int | None:
        troubled = [state.card.index for state in self.states.values() if state.trouble]
        from_the_start = self._hardware.first_doubtful
        return min(
            troubled if from_the_start is None else [*troubled, from_the_start], default=None
        )

    @property
    def can_all_be_read(self) -> bool:
        return all(state.trouble in (None, _REPARTITIONED) for state in self.states.values())

    def read(
        self,
        assigned: Mapping[str, Assignment],
        supervisors: Mapping[int, str],
        drained: Collection[str],
        patience_s: float,
    ) -> None:
        """Reads the devices. One that does not answer within `patience_s` stays as it was."""
        booked = {booking.uuid for each in assigned.values() for booking in each.bookings}
        asked = {}
        for probe in self._probes:
            uuids = {card.uuid for card in probe.device.cards}
            is_drained = WHOLE_HOST in drained or bool(uuids and uuids.issubset(drained))
            # A device cannot be reset or partitioned while any process has it open.
            is_released = is_drained and uuids.isdisjoint(booked)
            for state in map(self.states.__getitem__, uuids):
                state.is_released, state.is_fresh = is_released, bool(state.trouble)
                state.victims.intersection_update(assigned)
                if is_released:
                    state.split = None
            if is_released:
                probe.close()
            else:
                asked[probe] = probe.ask()
        until = time.monotonic() + patience_s
        for probe, was_asked_now in asked.items():
            if answer := probe.collect(until):
                if answer.layout is not None:
                    self.layouts[probe.device.uuid] = answer.layout
                for card in probe.device.cards:
                    state = self.states[card.uuid]
                    _update(state, answer, assigned, supervisors)
                    state.is_fresh = was_asked_now or bool(state.trouble)

    def note_reported(self) -> None:
        """Notes that the store now has the new faults."""
        for state in self.states.values():
            state.unreported_fault = None

    def close(self) -> None:
        for probe in self._probes:
            probe.close()


def _update(
    state: CardState,
    answer: Answer,
    assigned: Mapping[str, Assignment],
    supervisors: Mapping[int, str],
) -> None:
    uuid, now = state.card.uuid, time.monotonic()
    booked = {
        token: booking.vram_mb
        for token, assignment in assigned.items()
        for booking in assignment.bookings
        if booking.uuid == uuid
    }
    health = answer.health
    if health and state.card.is_mig:
        # The count is the whole device's, and an error in one instance does not harm the others.
        health = health._replace(ecc_errors=None)
    news = state.history.note(answer.xids.get(uuid, []), health, now)
    state.unreported_fault = news.fault or state.unreported_fault
    if news.stops_jobs:
        state.victims.update(booked)
    state.problem = problem_of(health) if health else None
    sample = answer.samples.get(uuid)
    if sample is None:
        state.split, state.trouble = None, answer.trouble or _REPARTITIONED
        return
    found = {pid: owner_of(pid, supervisors) for pid in sample.processes}
    owners = {pid: owner for pid, owner in found.items() if owner is not None}
    split = state.account.settle(sample, owners, booked, now)
    jobs = {
        pid: assigned[owner].job if owner in assigned else None
        for pid, owner in owners.items()
        if owner not in booked
    }
    reading = split.reading.model_copy(update={"outsiders": _name_outsiders(sample, jobs)})
    state.split, state.trouble = split._replace(reading=reading), None


def _name_outsiders(sample: Sample, jobs: Mapping[int, int | None]) -> list[Outsider]:
    """Names the largest outsiders. Those that belong to a job, which `jobs` gives, come first."""
    outsiders = []
    ranked = sorted(jobs, key=lambda pid: (jobs[pid] is None, -sample.processes[pid]))
    for pid in ranked[:_OUTSIDERS_NAMED]:
        with contextlib.suppress(psutil.Error):
            # Only the name is reported, since a command line may hold secrets.
            process = psutil.Process(pid)
            outsider = Outsider(
                pid=pid,
                name=printable(process.name(), 40),
                user=printable(process.username(), 40),
                vram_mb=sample.processes[pid],
                job=jobs[pid],
            )
            outsiders.append(outsider)
    return outsiders
