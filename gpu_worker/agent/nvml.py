"""All calls of NVML. It can hang or crash, so only the agent's children make them."""

import contextlib
import ctypes
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any, TypeVar

import psutil
import pynvml

from vramq.broker.model.hosts import FARTHEST, Card, Link
from vramq.gpu_worker.agent.devices import Device, Driver, Health, Sample, Xid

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
_NO_INSTANCE = 0xFFFFFFFF
# A failing device can send Xids without end. The rest are read with the next sample.
_MOST_XIDS = 100
_SWITCH = "switch"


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


class _FabricInfo(ctypes.Structure):
    """NVML's nvmlGpuFabricInfo_t. Bindings before 13.615 declare its first field too long."""

    _fields_ = (
        ("cluster_uuid", ctypes.c_uint8 * 16),
        ("status", ctypes.c_uint),
        ("clique_id", ctypes.c_uint),
        ("state", ctypes.c_uint8),
    )


class XidListener:
    """Collects a device's Xids from its creation on. NVML does not keep earlier ones."""

    def __init__(self, handle: Handle) -> None:
        self._events = None
        wanted = pynvml.nvmlEventTypeXidCriticalError
        with contextlib.suppress(*ERRORS):
            if pynvml.nvmlDeviceGetSupportedEventTypes(handle) & wanted:
                events = pynvml.nvmlEventSetCreate()
                pynvml.nvmlDeviceRegisterEvents(handle, wanted, events)
                self._events = events

    @property
    def is_listening(self) -> bool:
        return self._events is not None

    def take(self) -> list[Xid]:
        xids: list[Xid] = []
        # NVML raises a timeout when no event is left.
        with contextlib.suppress(*ERRORS):
            while self.is_listening and len(xids) < _MOST_XIDS:
                event = pynvml.nvmlEventSetWait_v2(self._events, 0)
                instance = None if event.gpuInstanceId == _NO_INSTANCE else event.gpuInstanceId
                xids.append(Xid(event.eventData, instance))
        return xids


def read_health(handle: Handle) -> Health:
    kind = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    rows = optional(pynvml.nvmlDeviceGetRemappedRows, handle)
    return Health(
        ecc_errors=optional(pynvml.nvmlDeviceGetTotalEccErrors, handle, *kind),
        # The third item says that a remapping is pending, which is safe to work with.
        remapping_failed=bool(rows[3]) if rows else None,
        recovery_action=_recovery_action(handle),
        fabric_is_ready=_fabric_is_ready(handle),
    )


def _recovery_action(handle: Handle) -> int | None:
    wanted = [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION]
    fields = optional(pynvml.nvmlDeviceGetFieldValues, handle, wanted)
    if not fields or fields[0].nvmlReturn != pynvml.NVML_SUCCESS:
        return None
    # These are the members of the value's union, in the order of NVML's value types.
    members = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
    return int(getattr(fields[0].value, members[fields[0].valueType]))


def _fabric_is_ready(handle: Handle) -> bool | None:
    fabric = _FabricInfo()
    optional(pynvml.nvmlDeviceGetGpuFabricInfo, handle, ctypes.byref(fabric))
    if fabric.state == pynvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED:
        return None
    return bool(fabric.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and not fabric.status)


def read_links(devices: Sequence[Device]) -> list[Link]:
    handles = {device.position: open_device(device) for device in devices}
    peers = {position: _nvlink_peers(handle) for position, handle in handles.items()}
    links = []
    for first, second in combinations(devices, 2):
        a, b = first.position, second.position
        level = optional(pynvml.nvmlDeviceGetTopologyCommonAncestor, handles[a], handles[b])
        direct = peers[a][second.bus_id or ""]
        switched = min(peers[a][_SWITCH], peers[b][_SWITCH])
        if level is not None or direct or switched:
            pcie_level = FARTHEST if level is None else level
            links.append(Link(a, b, pcie_level, direct or switched, bool(switched and not direct)))
    return links


def _nvlink_peers(handle: Handle) -> Counter[str]:
    """Counts a device's active NVLinks by the bus id at their other end, or as _SWITCH."""
    peers: Counter[str] = Counter()
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if not optional(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            continue
        kind = optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
        if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            peers[_SWITCH] += 1
        elif pci := optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link):
            peers[pci.busId] += 1
    return peers
