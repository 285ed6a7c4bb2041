"""Finds this host's devices, their cards and their links."""

import functools
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import NamedTuple

from vramq.broker.model.hosts import Card, Link
from vramq.gpu_worker.agent import nvml
from vramq.gpu_worker.agent.children import Child
from vramq.gpu_worker.agent.devices import Device, Driver
from vramq.gpu_worker.agent.probes import HANGS, HUNG_AFTER_S, Trouble, answer_of, trouble_from

# Without persistence mode, the first call wakes every device.
_DRIVER_TIMEOUT_S = 60
# The instances of device 3 are 130, 131 and so on, so that no other device's partitioning matters.
_FIRST_INSTANCE = 100
_INSTANCES_PER_DEVICE = 10


class Discovery(NamedTuple):
    driver: Driver
    devices: list[Device]
    troubles: dict[int, Trouble]
    """What keeps each of the other devices from being read, by position."""
    links: list[Link]

    @property
    def cards(self) -> list[Card]:
        cards = (card for device in self.devices for card in device.cards)
        return sorted(cards, key=lambda card: card.index)

    @property
    def first_doubtful(self) -> int | None:
        """Returns the first device that CUDA may skip, and so number the later ones differently."""
        partitioned = (device.position for device in self.devices if device.is_partitioned)
        return min([*self.troubles, *partitioned], default=None)

    def notes(self) -> list[str]:
        missing = {device.position: device.left_out for device in self.devices if device.left_out}
        missing |= {position: trouble.text for position, trouble in self.troubles.items()}
        return [
            *filter(None, [self.driver.problem]),
            *(f"gpu{position} is left out: {why}" for position, why in sorted(missing.items())),
        ]


def discover() -> Discovery:
    # This child stays until the end, which keeps the devices awake for the others.
    first = Child(functools.partial(_send, nvml.driver))
    try:
        driver: Driver = first.receive(_DRIVER_TIMEOUT_S)
    except (TimeoutError, EOFError):
        driver = Driver(None, 0, "the NVIDIA driver hung or crashed")
    answers = _in_children(functools.partial(nvml.describe, n) for n in range(driver.device_count))
    troubles = {n: answer for n, answer in enumerate(answers) if isinstance(answer, Trouble)}
    devices = _numbered([a for a in answers if isinstance(a, Device)])
    links: object = []
    if len(whole := [device for device in devices if not device.is_partitioned]) > 1:
        [links] = _in_children([functools.partial(nvml.read_links, whole)])
    first.kill()
    return Discovery(driver, devices, troubles, links if isinstance(links, list) else [])


def _numbered(found: list[Device]) -> list[Device]:
    """Numbers the devices in PCI bus order, as jobs do, and their MIG instances."""
    by_bus = sorted(found, key=lambda device: device.bus_id or "")
    devices = []
    for position, device in zip((each.position for each in found), by_bus, strict=True):
        cards = []
        first_instance = _FIRST_INSTANCE + _INSTANCES_PER_DEVICE * position
        for slot, card in enumerate(device.cards):
            numbers = {"index": position}
            if device.is_partitioned:
                numbers = {"index": first_instance + slot, "parent": position}
            cards.append(card.model_copy(update=numbers))
        devices.append(device._replace(position=position, cards=cards))
    return devices


def _in_children(calls: Iterable[Callable[[], object]]) -> list[object]:
    """Makes each call in a child of its own. Returns each one's result, or its Trouble."""
    children = [Child(functools.partial(_send, call)) for call in calls]
    until = time.monotonic() + HUNG_AFTER_S + len(children)
    answers = [answer_of(child, until) for child in children]
    for child in children:
        child.kill()
    return [HANGS if answer is None else answer for answer in answers]


def _send(call: Callable[[], object], pipe: Connection) -> None:
    try:
        pipe.send(call())
    except nvml.ERRORS as error:
        pipe.send(trouble_from(error))
    pipe.recv()
