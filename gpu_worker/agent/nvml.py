"""The NVML calls that describe and measure cards.

NVML can hang or crash, so only the agent's children call it, here and in the other nvml_ modules.
"""

import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import psutil
import pynvml

from vramq.broker.hosts import Card

# An old driver raises an error that is not an NVMLError.
ERRORS = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError)
LOST = (pynvml.NVMLError_GpuIsLost,)
FORBIDDEN = (pynvml.NVMLError_NoPermission,)
_MIB = 1 << 20
# When a driver does not say how much it reserves, it is assumed to reserve at most this much.
_MOST_RESERVED_MB = 640
# This share of unified memory is left to the system.
_SYSTEM_SHARE = 0.2
# Drivers from 535.43 to 535.97 list processes in a longer form, which the binding would misread.
_GARBLES_PROCESSES = re.compile(r"535\.(4[3-9]|[5-8][0-9]|9[0-7])\b")

T = TypeVar("T")
Handle = Any


class Driver(NamedTuple):
    version: str | None
    device_count: int
    problem: str | None = None


class Device(NamedTuple):
    """A physical GPU. It is one card, or in MIG mode one card for each of its instances."""

    position: int
    """Its place in PCI bus order, which is the index of its card unless it is in MIG mode."""
    uuid: str
    bus_id: str | None
    cards: list[Card]
    layout: frozenset[str]
    """The UUIDs of all its cards, including those that this worker does not offer."""
    numa_node: int | None = None
    """The NUMA node that its memory forms, as on GH200 and GB200."""
    left_out: str | None = None
    """Why its configuration keeps it from taking jobs."""

    @property
    def is_partitioned(self) -> bool:
        return self.uuid not in self.layout


class Sample(NamedTuple):
    used_mb: int
    processes: dict[int, int]
    """MiB by pid, for the processes that NVML has a figure for."""
    busy_percent: int | None


def driver() -> Driver:
    try:
        pynvml.nvmlInit()
        return Driver(optional(pynvml.nvmlSystemGetDriverVersion), pynvml.nvmlDeviceGetCount())
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return Driver(None, 0, "no NVIDIA driver was found")
    except ERRORS as error:
        return Driver(None, 0, f"the NVIDIA driver does not answer ({error})")


def describe(position: int) -> Device:
    """Describes the device at this position in NVML's order."""
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByIndex(position)
    pci = optional(pynvml.nvmlDeviceGetPciInfo, handle)
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    handles = card_handles(handle, uuid)
    device = Device(position, uuid, pci.busId if pci else None, [], frozenset(handles))
    if not handles:
        return device._replace(left_out="it is in MIG mode, and has no instances")
    mode = None if device.is_partitioned else optional(pynvml.nvmlDeviceGetComputeMode, handle)
    if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
        return device._replace(left_out="its compute mode is prohibited")

    # The compute instances of one GPU instance share its memory, so each gets an equal part.
    pools = {name: instance_id(each) for name, each in handles.items()}
    sharers = Counter(pools.values())
    for name, each in handles.items():
        total_mb, reserved_mb, unified = _size(each)
        capacity_mb = (total_mb - reserved_mb) // sharers[pools[name]]
        shared_mb = total_mb if unified else total_mb - reserved_mb
        card = Card(
            uuid=name,
            index=position,
            model=pynvml.nvmlDeviceGetName(each),
            capacity_mb=capacity_mb,
            exclusive=mode not in (None, pynvml.NVML_COMPUTEMODE_DEFAULT),
            unified=unified,
            parent=position if device.is_partitioned else None,
            minor=optional(pynvml.nvmlDeviceGetMinorNumber, handle),
            cuda_total_mb=None if shared_mb == capacity_mb else shared_mb,
        )
        device.cards.append(card)
    return device._replace(numa_node=optional(pynvml.nvmlDeviceGetNumaNodeId, handle))


def open_device(device: Device) -> Handle:
    pynvml.nvmlInit()
    # A lookup by UUID fails if any device of the host is lost.
    by_bus = device.bus_id and optional(pynvml.nvmlDeviceGetHandleByPciBusId, device.bus_id)
    return by_bus or pynvml.nvmlDeviceGetHandleByUUID(device.uuid)


def card_handles(handle: Handle, uuid: str) -> dict[str, Handle]:
    """Returns the handles of the cards that a device has now, by UUID."""
    mig = optional(pynvml.nvmlDeviceGetMigMode, handle)
    if not (mig and mig[0]):
        return {uuid: handle}
    slots = range(optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    found = (optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots)
    return {pynvml.nvmlDeviceGetUUID(each): each for each in found if each}


def instance_id(handle: Handle) -> int | None:
    """Returns the id of the GPU instance that a MIG card belongs to, or None for another card."""
    return optional(pynvml.nvmlDeviceGetGpuInstanceId, handle)


def sample(handle: Handle, device: Device, card: Card) -> Sample:
    processes = _processes(handle)
    if card.unified:
        free_mb = psutil.virtual_memory().available // _MIB
    elif memory := _memory_v2(handle):
        free_mb = (card.cuda_total_mb or card.capacity_mb) - memory.used // _MIB
    else:
        free_mb = pynvml.nvmlDeviceGetMemoryInfo(handle).free // _MIB
    used_mb = max(0, card.capacity_mb - free_mb)
    if device.numa_node is not None:
        # Linux keeps cached pages in such memory, and gives them up when a process needs them.
        used_mb = sum(processes.values())
    elif card.cuda_total_mb:
        used_mb = max(used_mb, sum(processes.values()))
    rates = optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    return Sample(used_mb, processes, rates.gpu if rates else None)


def optional(call: Callable[..., T], *arguments: object) -> T | None:
    """Makes an NVML call that not every driver or card answers. Only a lost card raises."""
    try:
        return call(*arguments)
    except LOST:
        raise
    except ERRORS:
        return None


def _processes(handle: Handle) -> dict[int, int]:
    if _GARBLES_PROCESSES.match(optional(pynvml.nvmlSystemGetDriverVersion) or ""):
        return {}
    listings = (
        pynvml.nvmlDeviceGetComputeRunningProcesses,
        pynvml.nvmlDeviceGetGraphicsRunningProcesses,
        pynvml.nvmlDeviceGetMPSComputeRunningProcesses,
    )
    return {
        process.pid: process.usedGpuMemory // _MIB
        for listing in listings
        for process in optional(listing, handle) or []
        # The figure is None under WSL2, and 0 in some containers.
        if process.usedGpuMemory
    }


def _size(handle: Handle) -> tuple[int, int, bool]:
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


def _memory_v2(handle: Handle) -> Any:
    return optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
