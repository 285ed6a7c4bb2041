"""Splits what a card holds between our members and everyone else. It does no I/O."""

from collections import Counter
from collections.abc import Mapping

from broker.hosts import CardReading
from gpu_worker.nvml import Sample

OUTSIDER = ""
"""The owner of a live process that is none of our members."""

# Freed memory shows up to 1.5 s after its process has exited.
_RELEASE_S = 3


class Account:
    """One card's history, as far as the split needs it."""

    def __init__(self) -> None:
        self._recent: dict[str, tuple[int, float]] = {}
        self._unexplained_at_rest = 0

    def settle(
        self, sample: Sample, owners: Mapping[int, str], booked: Mapping[str, int], now: float
    ) -> tuple[CardReading, Counter[str]]:
        """Returns the reading, and the MiB measured for each member.

        `owners` gives a token or OUTSIDER for each pid that this host can see, and `booked` the
        MiB of each member on the card.
        """
        measured: Counter[str] = Counter()
        for pid, size in sample.processes.items():
            if pid in owners:
                # A job that uses a card it did not book is outside the queue there.
                measured[owners[pid] if owners[pid] in booked else OUTSIDER] += size
        unexplained = max(0, sample.used_mb - measured.total())
        outside = measured.pop(OUTSIDER, 0)

        self._recent |= {token: (max(size, measured[token]), now) for token, size in booked.items()}
        self._recent = {t: seen for t, seen in self._recent.items() if now - seen[1] < _RELEASE_S}
        # Memory with no known owner may belong to a member without a figure, or one just ended.
        maybe_ours = sum(size for token, (size, _) in self._recent.items() if token not in measured)
        if maybe_ours:
            self._unexplained_at_rest = min(self._unexplained_at_rest, unexplained)
        else:
            self._unexplained_at_rest = unexplained
        outside += max(unexplained - maybe_ours, self._unexplained_at_rest)

        excess = sum(max(0, size - booked[token]) for token, size in measured.items())
        reading = CardReading(
            used_mb=sample.used_mb,
            outside_mb=outside,
            excess_mb=excess,
            busy_percent=sample.busy_percent,
        )
        return reading, measured
