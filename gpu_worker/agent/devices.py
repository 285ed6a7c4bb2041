"""What the agent knows of a physical GPU, in terms that name no vendor's library."""

from typing import NamedTuple

from vramq.broker.model.hosts import Card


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
