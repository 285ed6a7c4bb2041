"""Takes the reading that a heartbeat carries."""

import time
from collections.abc import Iterable, Mapping

import psutil

from broker.hosts import CardReading, Inventory, Reading
from broker.store.members import Assignment
from gpu_worker import spool, vram
from gpu_worker.probes import Probe
from gpu_worker.supervisor import describe_process
from gpu_worker.workspace import Workspace


class Meter:
    def __init__(self, inventory: Inventory, workspace: Workspace) -> None:
        self._workspace = workspace
        self._probes = [Probe(card) for card in inventory.cards if not card.simulated]
        self._accounts = {probe.card.uuid: vram.Account() for probe in self._probes}
        self._cards: dict[str, CardReading] = {}

    def read(
        self, assigned: Mapping[str, Assignment], patience_s: float
    ) -> tuple[Reading, dict[str, int]]:
        """Also returns the most MiB that each member holds on any one card.

        A card that takes longer than `patience_s` to answer is reported as it last was.
        """
        for probe in self._probes:
            probe.ask()
        until = time.monotonic() + patience_s
        supervisors = self._supervisors() if self._probes else {}
        held: dict[str, int] = {}
        for probe in self._probes:
            uuid = probe.card.uuid
            if sample := probe.collect(until):
                booked = {
                    token: booking.vram_mb
                    for token, assignment in assigned.items()
                    for booking in assignment.bookings
                    if booking.uuid == uuid
                }
                owners = _owners(sample.processes, supervisors)
                account = self._accounts[uuid]
                self._cards[uuid], sizes = account.settle(sample, owners, booked, time.monotonic())
                held |= {token: max(size, held.get(token, 0)) for token, size in sizes.items()}
            elif probe.problem:
                self._cards[uuid] = CardReading(problem=probe.problem)
        reading = Reading(
            cards=self._cards,
            cpu_percent=psutil.cpu_percent(),
            memory_percent=psutil.virtual_memory().percent,
            problem=self._workspace.disk_problem(),
        )
        return reading, held

    def close(self) -> None:
        for probe in self._probes:
            probe.close()

    def _supervisors(self) -> dict[int, str]:
        """The token of each busy supervisor, by pid."""
        tokens = self._workspace.spooled_tokens()
        marks = {token: spool.peek(self._workspace.spool(token)) for token in tokens}
        return {
            m["supervisor"]: t for t, m in marks.items() if "supervisor" in m and "exit" not in m
        }


def _owners(pids: Iterable[int], supervisors: Mapping[int, str]) -> dict[int, str]:
    """Every process of a member descends from its supervisor, which adopts the orphans."""
    owners = {}
    for pid in pids:
        ancestor = pid
        while ancestor not in supervisors and (process := describe_process(ancestor)):
            ancestor = process.parent
        if ancestor != pid:
            owners[pid] = supervisors.get(ancestor, vram.OUTSIDER)
    return owners
