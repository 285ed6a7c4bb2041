"""Divides a card's memory and the host's CPU time between vramq's members and other processes."""

import os
from collections import Counter, deque
from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

from vramq.broker.model.hosts import CardReading
from vramq.gpu_worker.agent.devices import Sample
from vramq.gpu_worker.job.processes import Process, describe_process, process_table

OUTSIDER = ""
"""The owner of a live process that belongs to no member."""

# NVML may count memory as used for up to 1.5 s after its process has exited.
_RELEASE_S = 3
# Outside use is reported as its peak over this time. If the time is too short, a job is placed in
# the gap between two outside runs. If it is too long, a freed card stays idle.
_DIP_S = 10
# This is less than any CUDA context takes.
_NOISE_MB = 64
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")


class Split(NamedTuple):
    reading: CardReading
    measured: Counter[str]
    """MiB by member, from NVML's per-process figures."""
    inferred: dict[str, int]
    """The MiB of a member that has no such figure but is alone on the card."""
    blurred: bool
    """Whether some of the memory could belong to any of the members that have no figure."""
    trespassers: dict[str, int]
    """The MiB of each member that holds VRAM on the card without a booking there."""
    booked_mb: int
    excess: Counter[str]
    """The MiB that each member holds beyond its booking."""
    wanted_mb: int
    """What the card would hold if every member also took the rest of its booking."""
    users: list[str]
    """The members that hold VRAM on the card, or may."""
    busy_percent: int | None
    """The card's utilisation in this sample. The reading has a mean."""

    def in_others_room(self, capacity_mb: int) -> set[str]:
        """Returns the fewest members that must give way so that the others have their bookings."""
        found, short_mb = set(), self.wanted_mb - capacity_mb
        for token, excess_mb in self.excess.most_common():
            # A member that is alone on its card is in nobody's way.
            if short_mb > 0 and self.measured[token] - excess_mb < self.booked_mb:
                found.add(token)
                short_mb -= self.measured[token]
        return found


class Account:
    """The recent history of one card, which is needed to divide its memory."""

    def __init__(self) -> None:
        self._recent: dict[str, tuple[int, float]] = {}
        self._unexplained_at_rest = 0
        self._history: deque[tuple[float, int, int | None]] = deque()

    def settle(
        self, sample: Sample, owners: Mapping[int, str], booked: Mapping[str, int], now: float
    ) -> Split:
        """Divides the memory in a sample.

        `owners` has a token or OUTSIDER for each visible pid. `booked` has the MiB by token.
        """
        measured: Counter[str] = Counter()
        for pid, size in sample.processes.items():
            if pid in owners:
                measured[owners[pid]] += size
        unexplained = max(0, sample.used_mb - measured.total())
        # A member counts as an outsider on a card that it did not book.
        unbooked = {owner: measured.pop(owner) for owner in measured.keys() - booked.keys()}
        outside = sum(unbooked.values())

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
        inferred = {token: min(rise, size) for token, size in booked.items()} if alone else {}

        self._history.append((now, outside, sample.busy_percent))
        while now - self._history[0][0] > _DIP_S:
            self._history.popleft()
        busy = [percent for _, _, percent in self._history if percent is not None][-3:]
        excess = measured - Counter(booked)
        reading = CardReading(
            used_mb=sample.used_mb,
            outside_mb=max(size for _, size, _ in self._history),
            excess_mb=excess.total(),
            busy_percent=round(fmean(busy)) if busy else None,
        )
        blurred = rise > _NOISE_MB and not alone
        trespassers = {
            t: size for t, size in unbooked.items() if t != OUTSIDER and size > _NOISE_MB
        }
        booked_mb = sum(booked.values())
        return Split(
            reading=reading,
            measured=measured,
            inferred=inferred,
            blurred=blurred,
            trespassers=trespassers,
            booked_mb=booked_mb,
            excess=excess,
            # A trespasser is stopped by a rule of its own, which must not cost another job its run.
            wanted_mb=booked_mb + excess.total() + outside - sum(trespassers.values()),
            users=[token for token in booked if measured[token] or rise > _NOISE_MB],
            busy_percent=sample.busy_percent,
        )


def owner_of(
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
    return None if ancestor == pid else supervisors.get(ancestor, OUTSIDER)


def cpu_seconds(supervisors: Mapping[int, str]) -> dict[str, float]:
    table = process_table()
    seconds = dict.fromkeys(supervisors.values(), 0.0)
    for pid, process in table.items():
        if token := owner_of(pid, supervisors, table):
            seconds[token] += process.cpu_ticks / _TICKS_PER_S
    return seconds
