"""The NVML calls that tell of a device's faults. faults.py decides what they mean."""

import contextlib
import ctypes
from typing import NamedTuple

import pynvml

from vramq.gpu_worker.agent.nvml import ERRORS, Handle, optional

_NO_INSTANCE = 0xFFFFFFFF
# A failing device can send Xids without end. The rest are read with the next sample.
_MOST_XIDS = 100


class Health(NamedTuple):
    """A field is None if the driver or the device does not report it."""

    ecc_errors: int | None = None
    """The number of uncorrected errors since the last reset."""
    remapping_failed: bool | None = None
    recovery_action: int | None = None
    fabric_is_ready: bool | None = None


class Xid(NamedTuple):
    number: int
    instance: int | None
    """The id of the GPU instance that it concerns, or None for the whole device."""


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
