"""The NVML calls. They can hang or crash, so only the agent's children make them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import pynvml

from broker.hosts import Card

# An old driver raises an error that is no NVMLError.
ERRORS = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError)
_MIB = 1 << 20

T = TypeVar("T")


class Discovery(NamedTuple):
    cards: list[Card]
    driver: str | None
    notes: list[str]
    """Why cards are missing."""


class Sample(NamedTuple):
    used_mb: int
    processes: dict[int, int]
    """MiB by pid, for the processes that NVML has a figure for."""
    busy_percent: int | None


def discover() -> Discovery:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return Discovery([], None, ["no NVIDIA driver was found"])
    except ERRORS as error:
        return Discovery([], None, [f"the NVIDIA driver does not answer ({error})"])
    found, notes = {}, []
    for position in range(count):
        try:
            found[position] = _describe(pynvml.nvmlDeviceGetHandleByIndex(position))
        except ERRORS as error:
            notes.append(f"GPU {position} is left out ({error})")
    # NVML's order need not be the bus order, which is how jobs are told to count.
    in_bus_order = (card for _, card in sorted(found.values(), key=lambda entry: entry[0]))
    cards = [
        card.model_copy(update={"index": index})
        for index, card in zip(found, in_bus_order, strict=True)
    ]
    return Discovery(cards, _optional(pynvml.nvmlSystemGetDriverVersion), notes)


def open_card(uuid: str) -> Any:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(uuid)


def sample(handle: Any) -> Sample:
    processes = {}
    # The compute list leaves out graphics processes.
    for listing in (
        pynvml.nvmlDeviceGetComputeRunningProcesses,
        pynvml.nvmlDeviceGetGraphicsRunningProcesses,
    ):
        for process in _optional(listing, handle) or []:
            # None under WSL2, and 0 in some containers.
            if process.usedGpuMemory:
                processes[process.pid] = process.usedGpuMemory // _MIB
    rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    return Sample(_memory(handle)[1], processes, rates.gpu if rates else None)


def _describe(handle: Any) -> tuple[tuple[int, int, int], Card]:
    bus = pynvml.nvmlDeviceGetPciInfo(handle)
    card = Card(
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        index=0,
        model=pynvml.nvmlDeviceGetName(handle),
        capacity_mb=_memory(handle)[0],
    )
    return (bus.domain, bus.bus, bus.device), card


def _memory(handle: Any) -> tuple[int, int]:
    """Capacity and use, in MiB. Only version 2 of the call sets the driver's part aside."""
    if memory := _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2):
        return (memory.total - memory.reserved) // _MIB, memory.used // _MIB
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    return memory.total // _MIB, memory.used // _MIB


def _optional(call: Callable[..., T], *arguments: object) -> T | None:
    """None where this driver or card lacks the call."""
    try:
        return call(*arguments)
    except (
        pynvml.NVMLError_NotSupported,
        pynvml.NVMLError_FunctionNotFound,
        pynvml.NVMLError_NoPermission,
        pynvml.NVMLLibraryMismatchError,
    ):
        return None
