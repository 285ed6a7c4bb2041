"""Works out how busy one member keeps its cards, and how much its neighbours slow it."""

from collections.abc import Sequence
from typing import NamedTuple

from vramq.broker.model import busy
from vramq.broker.model.constants import LONGEST_START_S, SLOWDOWN_STEP

# A card on which nothing runs may still read 1%.
ACTIVE_PERCENT = 2
# A figure is reported again when it has moved this far, since each report makes the scheduler plan.
_STEP_PERCENT = 5
# A member that takes this long over a second of CPU time is not loading its data, but waiting.
_IDLE_S = 10


class Part(NamedTuple):
    """What one reading of a card says about a member that uses it."""

    percent: float | None
    """None if the card is saturated, which hides it."""
    slowdown: float = 1
    is_disproved: bool = False
    """Whether the card is saturated although the figures of its members say that it is not."""


class BusyGauge:
    def __init__(self, usual: int | None, slowed_s: int, now: float) -> None:
        """`usual` is the figure of the member's kind, and `slowed_s` what it has lost so far."""
        self._usual = usual
        self._lost_s = float(slowed_s)
        self.slowed_s = slowed_s
        self._born_at = self._noted_at = self._computed_at = now
        self._cpu_s = 0.0
        self._mean = self._measured_s = self._hidden_s = self._disproved_s = 0.0
        self._was_disproved = False
        self.percent: int | None = None
        self.basis: busy.Basis | None = None

    @property
    def counts_as(self) -> int | None:
        """Returns the figure by which to divide its cards' readings."""
        own = round(self._mean) if self._measured_s >= busy.FIRST_FIGURE_S else None
        return own if self.basis == "settled" else self._usual or own

    @property
    def is_new(self) -> bool:
        """Tells whether it is still starting, and nothing is known of its kind."""
        return self._usual is None and self._noted_at - self._born_at < LONGEST_START_S

    def note(self, parts: Sequence[Part], cpu_s: float, now: float) -> None:
        """Takes in one measurement, which has a part for each card that the member uses."""
        step_s, self._noted_at = now - self._noted_at, now
        self._note_loss(step_s * (1 - 1 / max((each.slowdown for each in parts), default=1)))
        if cpu_s >= self._cpu_s + 1:
            self._cpu_s, self._computed_at = cpu_s, now
        is_starting = now - self._born_at < LONGEST_START_S
        percents = [each.percent for each in parts if each.percent is not None]
        if len(percents) < len(parts):
            self._hidden_s += step_s
        elif percents and step_s > 0:
            # The pauses of a start count only briefly, or a trainer would look light.
            if max(percents) >= ACTIVE_PERCENT or self.basis == "settled" or not is_starting:
                self._measured_s += step_s
            self._mean += (max(percents) - self._mean) * step_s / max(self._measured_s, step_s)

        is_disproved = any(each.is_disproved for each in parts)
        self._disproved_s = self._disproved_s + step_s if is_disproved else 0
        if self._disproved_s >= busy.SETTLED_S:
            self._was_disproved = True
            self.percent, self.basis = busy.FULL, "assumed"
        elif self._measured_s >= busy.FIRST_FIGURE_S:
            self._report(is_starting)
        elif self._hidden_s >= busy.FIRST_FIGURE_S:
            self.percent, self.basis = self._usual or busy.FULL, "assumed"
        elif now - self._computed_at >= _IDLE_S or not is_starting:
            self.percent, self.basis = 0, "early"

    def _note_loss(self, lost_s: float) -> None:
        self._lost_s += lost_s
        if self._lost_s >= self.slowed_s * (1 + SLOWDOWN_STEP):
            self.slowed_s = int(self._lost_s)

    def _report(self, is_starting: bool) -> None:
        # Loading a model keeps a card a little busy, so a figure below the usual one has to wait.
        may_rise = is_starting and self._mean < (self._usual or 0) - _STEP_PERCENT
        is_settled = self.basis == "settled" or (
            self._measured_s >= busy.SETTLED_S and not may_rise
        )
        basis: busy.Basis = "settled" if is_settled else "early"
        if self._was_disproved:
            # Its mean lacks its busiest time, and its lost time was a guess, so it teaches nothing.
            basis = "assumed"
        if basis != self.basis or abs(self._mean - (self.percent or 0)) >= _STEP_PERCENT:
            self.percent, self.basis = round(self._mean), basis


def parts_of(card_percent: float, gauges: dict[str, BusyGauge]) -> dict[str, Part]:
    """Divides a card's reading among the members that use it, which come oldest first."""
    figures = {token: gauge.counts_as for token, gauge in gauges.items()}
    # The planner adds one unknown job at a time, so what has changed is that job's doing.
    if (newest := next(reversed(gauges), None)) and gauges[newest].is_new:
        figures[newest] = None
    if (percents := busy.divide(card_percent, figures)) is not None:
        return {token: Part(percent) for token, percent in percents.items()}
    load = sum(busy.FULL if each.counts_as is None else each.counts_as for each in gauges.values())
    if load >= busy.SATURATED:
        return dict.fromkeys(gauges, Part(None, busy.slowdown(load)))
    # Some job has become busier. Nobody can tell by how much, and it must not cost anyone a run.
    return dict.fromkeys(gauges, Part(None, slowdown=len(gauges), is_disproved=True))
