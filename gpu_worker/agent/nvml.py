"""The NVML calls. They can hang or crash, so only the agent's children make them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import psutil
import pynvml

from vramq.broker.hosts import Card

# An old driver raises an error that is not an NVMLError.
ERRORS = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError)
LOST = (pynvml.NVMLError_GpuIsLost,)
_MIB = 1 << 20
# When a driver does not say how much it reserves, it is assumed to reserve at most this much.
_MOST_RESERVED_MB = 640
# This share of unified memory is left to the system.
_SYSTEM_SHARE = 0.2

T = TypeVar("T")


class Driver(NamedTuple):
    version: str | None
    card_count: int
    problem: str | None = None


class Found(NamedTuple):
    card: Card | str
    """The card, or the reason why its configuration keeps it from taking jobs."""
    bus: tuple[int, int, int]


class Sample(NamedTuple):
    used_mb: int
    processes: dict[int, int]
    """MiB by pid, for the processes that NVML has a figure for."""
    busy_percent: int | None


def driver() -> Driver:
    try:
        pynvml.nvmlInit()
        return Driver(_optional(pynvml.nvmlSystemGetDriverVersion), pynvml.nvmlDeviceGetCount())
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return Driver(None, 0, "no NVIDIA driver was found")
    except ERRORS as error:
        return Driver(None, 0, f"the NVIDIA driver does not answer ({error})")


def describe(position: int) -> Found:
    """Describes the card at this position in NVML's order."""
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByIndex(position)
    pci = _optional(pynvml.nvmlDeviceGetPciInfo, handle)
    bus = (pci.domain, pci.bus, pci.device) if pci else (0, 0, position)
    # MIG mode is checked first, since other queries on a MIG card need privileges.
    mig = _optional(pynvml.nvmlDeviceGetMigMode, handle)
    if mig and mig[0]:
        return Found("it is in MIG mode, which vramq does not use", bus)
    mode = _optional(pynvml.nvmlDeviceGetComputeMode, handle)
    if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
        return Found("its compute mode is prohibited", bus)
    total_mb, reserved_mb, unified = _size(handle)
    card = Card(
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        index=position,
        model=pynvml.nvmlDeviceGetName(handle),
        capacity_mb=total_mb - reserved_mb,
        exclusive=mode not in (None, pynvml.NVML_COMPUTEMODE_DEFAULT),
        unified=unified,
    )
    return Found(card, bus)


def open_card(card: Card) -> Any:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(card.uuid)


def sample(handle: Any, card: Card) -> Sample:
    processes = {}
    # The compute list leaves out graphics processes.
    for listing in (
        pynvml.nvmlDeviceGetComputeRunningProcesses,
        pynvml.nvmlDeviceGetGraphicsRunningProcesses,
    ):
        for process in _optional(listing, handle) or []:
            # The figure is None under WSL2, and 0 in some containers.
            if process.usedGpuMemory:
                processes[process.pid] = process.usedGpuMemory // _MIB
    if card.unified:
        free_mb = psutil.virtual_memory().available // _MIB
        used_mb = max(sum(processes.values()), card.capacity_mb - free_mb)
    elif memory := _memory_v2(handle):
        used_mb = memory.used // _MIB
    else:
        used_mb = max(0, card.capacity_mb - pynvml.nvmlDeviceGetMemoryInfo(handle).free // _MIB)
    rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    return Sample(used_mb, processes, rates.gpu if rates else None)


def _size(handle: Any) -> tuple[int, int, bool]:
    """Returns the total and the reserved MiB, and whether the memory is the host's own."""
    if memory := _memory_v2(handle):
        return memory.total // _MIB, math.ceil(memory.reserved / _MIB), False
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError_NotSupported:
        total_mb = psutil.virtual_memory().total // _MIB
        return total_mb, round(total_mb * _SYSTEM_SHARE), True
    # The older call counts the driver's part as used. Unless that part is reserved, no job could
    # ever book the whole card.
    return memory.total // _MIB, min(memory.used // _MIB, _MOST_RESERVED_MB), False


def _memory_v2(handle: Any) -> Any:
    return _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)


def _optional(call: Callable[..., T], *arguments: object) -> T | None:
    """Makes an NVML call. Returns None if the driver or the card does not offer or allow it."""
    try:
        return call(*arguments)
    except (
        pynvml.NVMLError_NotSupported,
        pynvml.NVMLError_FunctionNotFound,
        pynvml.NVMLError_NoPermission,
        pynvml.NVMLLibraryMismatchError,
    ):
        return None
