"""Turns the measurements of one member into findings about it. It does no I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from vramq.broker.model.attempts import Findings, Idleness, Observation, StopReason
from vramq.broker.model.placements import Assignment
from vramq.gpu_worker.agent.busy_gauge import ACTIVE_PERCENT, BusyGauge, Part

# A process that only sleeps and polls stays below a hundredth of a core.
_WORKING_CPU_S = 0.1
_CPU_WINDOW_S = 10
_WORKING_BUSY_PERCENT = 5
# The neighbour that filled the card may itself be gone by the time the job has failed.
_CROWDED_FOR_S = 10
# The step between a chart's points is this share of the member's age, so that a week's run has
# under a thousand points.
_CHART_STEP = 0.01
_SHORTEST_CHART_STEP_S = 2
IDLE_WARNING_SHARE = 0.25
"""A member is stopped no sooner than this share of idle_limit after its warning."""


class Signs(NamedTuple):
    """One measurement of a member."""

    cpu_s: float = 0
    output_bytes: int = 0
    progress_bytes: int = 0
    vram_mb: int | None = None
    """The most VRAM that the member uses on any one of its cards."""
    exact: bool = False
    """Whether NVML has a figure for the member's processes."""
    blurred: bool = False
    over: bool = False
    overruns_into_others: bool = False
    """Whether what it holds beyond its booking is room that other jobs have booked."""
    crowded: bool = False
    """Whether others hold so much of a card that the member could not use all of its booking."""
    own_busy_percent: int | None = None
    """The utilisation of a card that the member has to itself."""
    busy_parts: Sequence[Part] | None = None
    """Its part of the utilisation of each card that it uses, or None if its cards report none."""
    cards_are_idle: bool = False
    """Whether its cards' readings show that it runs nothing on any of them."""
    awaits_gang: bool = False
    card_failed: bool = False
    card_unread: bool = False
    card_suspect: bool = False
    """Whether a card has a fault that may spare the member, but would explain its failure."""
    on_wrong_card: bool = False
    in_anothers_room: bool = False
    """Whether what it holds on a wrong card reaches into the bookings there."""
    measured_after_exit: bool = False


class Observer:
    def __init__(self, assignment: Assignment, stall_after_s: float, now: float) -> None:
        self._assignment = assignment
        self._stall_after_s = min(stall_after_s, assignment.stall_s or stall_after_s)
        self.gauge = BusyGauge(assignment.busy_percent, assignment.slowed_s, now)
        self._last = Signs()
        self._peak_mb: int | None = None
        self._exact = self._blurred = False
        self._cpu_s = 0.0
        self._cpu_mark = (now, 0.0)
        self._worked_at = self._used_cards_at = now
        self._warned_at: float | None = None
        self._output_at: float | None = None
        self._crowded_at = -float("inf")
        self._born_at = self._chart_at = now
        self._charted_mb: int | None = None
        self._uncharted_mb = 0

    def observe(
        self, signs: Signs, now: float, idle_limit_s: float | None = None
    ) -> tuple[Observation, Findings]:
        last, self._last = self._last, signs
        # The sum falls when an orphan exits, so only its rises are counted.
        self._cpu_s += max(0, signs.cpu_s - last.cpu_s)
        computing = self._cpu_s - self._cpu_mark[1] >= _WORKING_CPU_S
        if computing or now - self._cpu_mark[0] > _CPU_WINDOW_S:
            self._cpu_mark = (now, self._cpu_s)
        if signs.output_bytes != last.output_bytes:
            self._output_at = now
        if (
            computing
            or signs.card_unread
            or signs.awaits_gang
            or self._output_at == now
            or (signs.progress_bytes, signs.vram_mb) != (last.progress_bytes, last.vram_mb)
            or (signs.own_busy_percent or 0) >= _WORKING_BUSY_PERCENT
        ):
            self._worked_at = now
        if signs.crowded:
            self._crowded_at = now
        if signs.vram_mb:
            self._peak_mb = max(self._peak_mb or 0, signs.vram_mb)
        self._exact |= signs.exact
        self._blurred |= signs.blurred

        idle_s = now - self._worked_at
        if signs.busy_parts is not None:
            self.gauge.note(signs.busy_parts, self._cpu_s, now)
        observation = Observation(
            vram_mb=signs.vram_mb,
            cpu_s=round(self._cpu_s, 1),
            silent_s=None if self._output_at is None else round(now - self._output_at),
            idle_s=round(idle_s),
            charted_mb=self._chart(signs.vram_mb or 0, now),
        )
        findings = Findings(
            peak_vram_mb=self._peak_mb,
            peak_is_partial=self._blurred and not self._exact,
            over=signs.over,
            stalled=idle_s >= self._stall_after_s,
            idle=self._idleness(signs, now, idle_limit_s),
            crowded=now - self._crowded_at < _CROWDED_FOR_S,
            busy_percent=self.gauge.percent,
            busy_basis=self.gauge.basis,
            slowed_s=self.gauge.slowed_s,
            measured_after_exit=signs.measured_after_exit,
            stop=self._stop(signs, idle_s),
        )
        return observation, findings

    def skip_output(self, size: int) -> None:
        """Notes that vramq has added so many bytes to the log, which are no sign of work."""
        self._last = self._last._replace(output_bytes=self._last.output_bytes + size)

    def _idleness(self, signs: Signs, now: float, limit_s: float | None) -> Idleness | None:
        # Where a card reports no utilisation, or a neighbour hides it, any sign of work counts.
        may_use_cards = self._worked_at == now and not signs.cards_are_idle
        if may_use_cards or signs.awaits_gang or (signs.own_busy_percent or 0) >= ACTIVE_PERCENT:
            self._used_cards_at = now
        # A warm process is idle by design, and already yields to any job of its priority.
        applies = self._assignment.bookings and not self._assignment.pool
        if not (applies and limit_s and now - self._used_cards_at >= limit_s):
            self._warned_at = None
            return None
        self._warned_at = now if self._warned_at is None else self._warned_at
        return "overdue" if now - self._warned_at >= IDLE_WARNING_SHARE * limit_s else "warned"

    def _chart(self, vram_mb: int, now: float) -> int | None:
        self._uncharted_mb = max(self._uncharted_mb, vram_mb)
        if self._peak_mb and now >= self._chart_at:
            self._charted_mb = self._uncharted_mb
            self._uncharted_mb = 0
            self._chart_at = now + max(_SHORTEST_CHART_STEP_S, _CHART_STEP * (now - self._born_at))
        return self._charted_mb

    def _stop(self, signs: Signs, idle_s: float) -> StopReason | None:
        # A failing card is not always reported as lost. If a card is unreadable or suspect just
        # when its job exits, the card gets the blame.
        in_doubt = signs.card_unread or signs.card_suspect
        if signs.card_failed or (in_doubt and signs.measured_after_exit):
            return "bad_gpu"
        if signs.in_anothers_room or (signs.on_wrong_card and self._assignment.enforce):
            return "wrong_card"
        if signs.overruns_into_others or (signs.over and self._assignment.enforce):
            return "over_booking"
        return "stalled" if idle_s >= (self._assignment.stall_s or float("inf")) else None
