"""How the jobs on a simulated card slow each other, and what its host would measure of that."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean

from vramq.broker.model import busy
from vramq.broker.model.attempts import Member
from vramq.broker.model.hosts import CardReading, Host, Reading
from vramq.broker.model.placements import Running
from vramq.scheduler.simulator.workload import Task

_SATURATED, _UNSATURATED = CardReading(busy_percent=busy.FULL), CardReading(busy_percent=0)


class Cards:
    def __init__(self, tasks: Mapping[int, Task], pair_speed: float, measured: bool) -> None:
        """If any task has a `gpu_busy`, the others get the mean, and `pair_speed` is not used."""
        self._pair_speed = pair_speed
        given = [task.gpu_busy for task in tasks.values() if task.gpu_busy is not None]
        self.have_loads = bool(given)
        self.are_measured = self.have_loads and measured
        mean = fmean(given or [0])
        self._percents = {
            id: busy.FULL * (mean if task.gpu_busy is None else task.gpu_busy)
            for id, task in tasks.items()
        }

    def speed(self, host: Host, member: Member) -> float:
        """Returns the share of its full speed at which a member runs, on its busiest card."""
        uuids = [booking.uuid for booking in member.bookings]
        if self.have_loads:
            loads = self._loads(host)
            return 1 / busy.slowdown(max((loads[uuid] for uuid in uuids), default=0))
        crowds = (sum(uuid in each.amounts for each in host.running) for uuid in uuids)
        return float(self._pair_speed ** math.log2(max(crowds, default=1)))

    def with_reading(self, host: Host) -> Host:
        """Returns the host with its reading. A scheduler hears only which cards are saturated."""
        if not self.are_measured:
            return host
        loads = self._loads(host)
        cards = {
            card.uuid: _SATURATED if loads[card.uuid] >= busy.SATURATED else _UNSATURATED
            for card in host.inventory.cards
        }
        return host if cards == host.reading.cards else replace(host, reading=Reading(cards=cards))

    def is_as_expected(self, running: Running) -> bool:
        """Tells whether measuring the member would change nothing."""
        expected = round(self._percents[running.job]) == running.busy_percent
        return expected or not (self.are_measured and running.vram_mb)

    def measure(self, host: Host, own: Running) -> int | None:
        """Returns the figure that the member's host would find, or None if that is hidden."""
        found = []
        for uuid in (card.uuid for card in host.inventory.cards if card.uuid in own.amounts):
            figures = {each.job: each.busy_percent for each in host.running if uuid in each.amounts}
            parts = busy.divide(min(busy.FULL, self._loads(host)[uuid]), figures)
            if not parts or own.job not in parts:
                return None
            found.append(round(parts[own.job]))
        return max(found)

    def _loads(self, host: Host) -> dict[str, float]:
        if "loads" not in host.memo:
            loads = host.memo["loads"] = defaultdict(float)
            for each in host.running:
                for key in each.amounts:
                    loads[key] += self._percents[each.job]
        found: dict[str, float] = host.memo["loads"]
        return found
