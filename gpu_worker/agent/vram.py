"""Splits what a card holds between our members and everyone else. It does no I/O."""

from collections import Counter, deque
from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

from vramq.broker.hosts import CardReading
from vramq.gpu_worker.agent.nvml import Sample

OUTSIDER = ""
"""The owner of a live process that is none of our members."""

# Freed memory shows up to 1.5 s after its process has exited.
_RELEASE_S = 3
# Shorter lets the gap between two outside runs lure a job; longer leaves a freed card idle.
_DIP_S = 10
# Less than any CUDA context.
_NOISE_MB = 64


class Split(NamedTuple):
    reading: CardReading
    measured: Counter[str]
    """MiB by member, from NVML's per-process figures."""
    inferred: dict[str, int]
    """Without such figures: MiB of a member that is alone on the card."""
    blurred: bool
    """Some of the memory may be that of any member without a figure."""


class Account:
    """One card's history, as far as the split needs it."""

    def __init__(self) -> None:
        self._recent: dict[str, tuple[int, float]] = {}
        self._unexplained_at_rest = 0
        self._history: deque[tuple[float, int, int | None]] = deque()

    def settle(
        self, sample: Sample, owners: Mapping[int, str], booked: Mapping[str, int], now: float
    ) -> Split:
        """`owners` has a token or OUTSIDER for each pid in sight; `booked` has MiB by token."""
        measured: Counter[str] = Counter()
        for pid, size in sample.processes.items():
            if pid in owners:
                # A job that uses a card it did not book is outside the queue there.
                measured[owners[pid] if owners[pid] in booked else OUTSIDER] += size
        unexplained = max(0, sample.used_mb - measured.total())
        outside = measured.pop(OUTSIDER, 0)

        for token, size in booked.items():
            before = self._recent.get(token, (0, now))[0]
            self._recent[token] = (max(size, measured[token] or before), now)
        self._recent = {t: seen for t, seen in self._recent.items() if now - seen[1] < _RELEASE_S}
        # Memory with no known owner may belong to a member without a figure, or one just ended.
        maybe_ours = sum(size for token, (size, _) in self._recent.items() if token not in measured)
        if maybe_ours:
            self._unexplained_at_rest = min(self._unexplained_at_rest, unexplained)
        else:
            self._unexplained_at_rest = unexplained
        outside += max(unexplained - maybe_ours, self._unexplained_at_rest)

        rise = unexplained - self._unexplained_at_rest
        alone = len(self._recent) == 1 and not measured and rise > _NOISE_MB
        inferred = {token: min(rise, size) for token, size in booked.items() if alone}

        self._history.append((now, outside, sample.busy_percent))
        while now - self._history[0][0] > _DIP_S:
            self._history.popleft()
        busy = [percent for _, _, percent in self._history if percent is not None][-3:]
        reading = CardReading(
            used_mb=sample.used_mb,
            outside_mb=max(size for _, size, _ in self._history),
            excess_mb=sum(max(0, size - booked[token]) for token, size in measured.items()),
            busy_percent=round(fmean(busy)) if busy else None,
        )
        return Split(reading, measured, inferred, blurred=rise > _NOISE_MB and not alone)
