"""Decides what a card's Xids and health mean for the card and its jobs. It does no I/O."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from vramq.gpu_worker.agent.devices import Health

_RESET = "Drain it, reset its device with `nvidia-smi --gpu-reset -i N`, and resume it"
_REBOOT = "Reboot the host"

# NVIDIA's catalogue of Xids says to ignore these.
_TO_IGNORE = frozenset(
    {14, 37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157, 160, 161}
)
# The catalogue says only to restart the program that these hit, whose own bug may have caused them.
_OF_ONE_PROGRAM = frozenset(
    {8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 75, 76, 77, 80, 88, 89, 139}
    | {*range(68, 73), *range(82, 87), *range(96, 106), *range(126, 136)}
)
# These report the clean-up after a program, a new recovery action, or the state of power smoothing.
_NOTICES = frozenset({45, 154, 162, 163, 164, 165})
# The number does not tell whether these need a reset, so the driver's recovery action decides.
# A job's own kernel can cause 109, and many cases of NVLink's 144 to 149 harm nothing.
_LEFT_TO_THE_DRIVER = frozenset({109, *range(144, 150)})
# An Xid names no process, so excusing a failure after one of these would excuse any job's.
_NO_FAULT = _TO_IGNORE | _OF_ONE_PROGRAM | _NOTICES | _LEFT_TO_THE_DRIVER
# The driver ends only the process whose memory had the error, and the card works on.
_CONTAINED_ERROR = 94
_KNOWN = {
    48: ("an uncorrected memory error", _RESET),
    64: ("a failed remapping of memory", _RESET),
    74: ("an NVLink error", _RESET),
    79: ("it has fallen off the bus", _REBOOT),
    95: ("an uncontained memory error", _RESET),
    119: ("its firmware does not answer", _RESET),
    120: ("an error in its firmware", _RESET),
    150: ("an error in its NVLink firmware", _RESET),
}
_RECOVERY_ACTIONS = {
    1: f"the driver asks for a reset. {_RESET}",
    2: f"the driver asks for a reboot. {_REBOOT}",
    3: "the driver asks that its traffic to other cards ends. Let its jobs end, or cancel them",
    4: f"the driver asks for a reset once its jobs have ended. {_RESET}",
    5: "the driver asks that its IMEX domain is recovered. Restart nvidia-imex",
    6: f"the driver asks for a reset of its bus. {_REBOOT}",
    7: f"the driver asks for a reboot. {_REBOOT}",
}
_ACTIONS_THAT_SPARE_JOBS = (3, 4)
# A job that fails this soon after a fault is taken to have failed of it.
_AFTERMATH_S = 60


class News(NamedTuple):
    fault: str | None = None
    """Why the card is taken out until someone resumes it, or the host reboots."""
    stops_jobs: bool = False


def problem_of(health: Health) -> str | None:
    """Returns why the card takes no jobs for as long as NVML reports this health."""
    if action := health.recovery_action:
        return _RECOVERY_ACTIONS.get(action, f"the driver asks for recovery {action}. {_REBOOT}")
    if health.remapping_failed:
        return "it has failed to remap bad memory. Have the card replaced"
    if health.fabric_is_ready is False:
        return "its NVLink fabric is not ready. Check `systemctl status nvidia-fabricmanager`"
    return None


class FaultHistory:
    """Tells a card's new faults from those that are already known."""

    def __init__(self) -> None:
        self._health: Health | None = None
        self._known_ecc_errors = 0
        self._last_fault_at = -math.inf

    def explains_a_failure(self, now: float) -> bool:
        return now - self._last_fault_at < _AFTERMATH_S

    def note(self, xids: Sequence[int], health: Health | None, now: float) -> News:
        """Takes in one reading. `health` is None if the card could not be read."""
        serious = [xid for xid in xids if xid not in _NO_FAULT]
        if serious:
            self._last_fault_at = now
        news = self._note_health(health, now) if health else News()
        if fatal := [xid for xid in serious if xid != _CONTAINED_ERROR]:
            return News(_describe(fatal[0]), stops_jobs=True)
        return news

    def _note_health(self, health: Health, now: float) -> News:
        before, self._health = self._health, health
        # An error counts from its second reading, so that its Xid has had time to arrive.
        errors = min(health.ecc_errors or 0, (before or health).ecc_errors or 0)
        has_new_errors = errors > self._known_ecc_errors and not self.explains_a_failure(now)
        self._known_ecc_errors = errors
        fault = (
            f"it has had uncorrected ECC errors ({errors}). {_RESET}" if has_new_errors else None
        )
        # Jobs that were running when the agent started have outlived what the first reading shows.
        if before is None:
            return News(fault)
        stops_jobs = has_new_errors or (_is_broken(health) and not _is_broken(before))
        if stops_jobs:
            self._last_fault_at = now
        return News(fault, stops_jobs)


def _is_broken(health: Health) -> bool:
    action = health.recovery_action
    return bool(health.remapping_failed or (action and action not in _ACTIONS_THAT_SPARE_JOBS))


def _describe(xid: int) -> str:
    meaning, fix = _KNOWN.get(xid, ("which NVIDIA's catalogue of Xids explains", _RESET))
    return f"Xid {xid}, {meaning}. {fix}"
