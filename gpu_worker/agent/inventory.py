"""Finds out what this host offers."""

import contextlib
import os
import platform
import re
import resource
import shutil
import socket
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import psutil

from vramq.broker.config.setting_values import fake_sizes
from vramq.broker.config.settings import Settings
from vramq.broker.errors import InputError
from vramq.broker.host import accounts, cuda
from vramq.broker.host.home import VRAMQ_COMMAND, Home
from vramq.broker.host.state_files import boot_id
from vramq.broker.model.hosts import Card, Inventory
from vramq.broker.text import count, quoted
from vramq.broker.units import GIB
from vramq.gpu_worker.agent.devices import Device, Driver
from vramq.gpu_worker.agent.discovery import Discovery, discover
from vramq.gpu_worker.worker.supervisor_pool import RootConnection

# This is high enough that a card runs out of VRAM before it reaches this limit.
_JOBS_PER_CARD = 32
_FILES_PER_WORKER = 40
_FILES_PER_JOB = 5


class Hardware(NamedTuple):
    inventory: Inventory
    devices: list[Device]
    """The real devices that the agent watches, each with only the cards that it offers."""
    first_doubtful: int | None


def take_inventory(settings: Settings) -> Hardware:
    details = {"vramq": metadata.version("vramq"), "python": platform.python_version()}
    if (home := Home(settings.home)).is_shared:
        with contextlib.closing(RootConnection(home.supervisor_socket)) as supervisor:
            details["enforced"] = supervisor.enforced
        if settings.device_filter and supervisor.enforced:
            details["enforced"] += " devices"
    found = _simulated(settings.name, settings.fake_gpus) if settings.fake_gpus else discover()
    if found.driver.version:
        details["driver"] = found.driver.version
    first_doubtful = found.first_doubtful
    mem_mb = (psutil.virtual_memory().total >> 20) - sum(map(_vram_counted_as_ram, found.devices))
    chosen, notes = _chosen(settings, found)
    found = _narrowed(found, chosen)
    cards = found.cards
    notes += found.notes()
    notes += [f"gpu{c.index} is in exclusive mode, and is not shared" for c in cards if c.exclusive]
    notes += [f"gpu{card.index} shares the host's RAM" for card in cards if card.unified]
    # Such a card and --mem take the same memory, so both leave the system its share.
    mem_mb = next((card.capacity_mb for card in cards if card.unified), mem_mb)
    cores = len(os.sched_getaffinity(0))
    wanted_jobs = settings.max_jobs or cores + _JOBS_PER_CARD * len(cards)
    max_jobs = _raise_file_limit(wanted_jobs)
    if max_jobs < wanted_jobs:
        notes.append(f"the limit on open files allows {count(max_jobs, 'job')} at once")
    if notes:
        details["note"] = "; ".join(notes)
    inventory = Inventory(
        name=settings.name,
        hostname=socket.gethostname(),
        address=settings.address,
        boot_id=boot_id(),
        cards=cards,
        links=tuple(found.links),
        millicores=cores * 1000,
        mem_mb=mem_mb,
        max_jobs=max_jobs,
        capabilities=settings.capabilities,
        apptainer=shutil.which("apptainer"),
        account=account.pw_name if (account := accounts.find(os.getuid())) else None,
        vramq_command=VRAMQ_COMMAND,
        metadata=details,
        broken=[f"gpu{n}: {why.text}" for n, why in found.troubles.items() if not why.forbidden],
    )
    # A device without MIG instances is watched for new ones.
    watched = [device for device in found.devices if device.cards or not device.layout]
    return Hardware(inventory, [] if settings.fake_gpus else watched, first_doubtful)


def _vram_counted_as_ram(device: Device) -> int:
    """Returns the MiB that Linux counts as RAM because the device is a NUMA node."""
    node = Path(f"/sys/devices/system/node/node{device.numa_node}")
    if not node.exists() or (node / "cpulist").read_text().strip():
        return 0
    total = re.search(r"MemTotal:\s*([0-9]+) kB", (node / "meminfo").read_text())
    return int(total[1]) >> 10 if total else 0


def _raise_file_limit(jobs: int) -> int:
    """Raises the limit on open files for these jobs, and returns how many jobs it then allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = min(max(soft, _FILES_PER_WORKER + _FILES_PER_JOB * jobs), hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return max(1, min(jobs, (soft - _FILES_PER_WORKER) // _FILES_PER_JOB))


def _simulated(host: str, fake_gpus: str) -> Discovery:
    devices = []
    for index, size in enumerate(fake_sizes(fake_gpus)):
        card = Card(
            uuid=f"SIM-{host}-{index}",
            index=index,
            model=f"Simulated {size / GIB:g}G",
            capacity_mb=size,
            simulated=True,
            minor=index,
        )
        devices.append(Device(index, card.uuid, None, [card], frozenset([card.uuid])))
    return Discovery(Driver(None, len(devices)), devices, {}, [])


def _chosen(settings: Settings, found: Discovery) -> tuple[set[int], list[str]]:
    """Returns the indices that the worker may use, and a note if its environment narrows them."""
    everything = set(range(found.driver.device_count))
    visible = os.environ.get(cuda.VISIBLE_DEVICES)
    if settings.devices is not None:
        return _named(settings.devices, found), []
    if visible is None:
        return everything, []
    # A variable that is meant for real cards need not fit the simulated ones.
    chosen = _visible(visible, found) or (everything if settings.fake_gpus else set())
    return chosen, [] if chosen == everything else [f"CUDA_VISIBLE_DEVICES is {quoted(visible)}"]


def _narrowed(found: Discovery, chosen: set[int]) -> Discovery:
    """Keeps what was chosen. Choosing a device in MIG mode chooses all its instances."""
    devices = []
    for device in found.devices:
        cards = [card for card in device.cards if {card.index, device.position} & chosen]
        if cards or device.position in chosen:
            devices.append(device._replace(cards=cards))
    return found._replace(
        devices=devices,
        troubles={position: why for position, why in found.troubles.items() if position in chosen},
        links=[link for link in found.links if {link.first, link.second} <= chosen],
    )


def _lookup(name: str, found: Discovery, numbered: Mapping[str, int]) -> int | None:
    """Returns the index that a key of `numbered`, or the start of one UUID, names."""
    name = name.strip()
    if not name.startswith(("GPU-", "MIG-")):
        return numbered.get(name)
    indices = {device.uuid: device.position for device in found.devices}
    indices |= {card.uuid: card.index for card in found.cards}
    matches = [index for uuid, index in indices.items() if uuid.startswith(name)]
    return matches[0] if len(matches) == 1 else None


def _named(devices: str, found: Discovery) -> set[int]:
    # Naming a device that is left out is not an error.
    indices = sorted({*range(found.driver.device_count), *(card.index for card in found.cards)})
    chosen = set()
    for name in devices.split(","):
        index = _lookup(name, found, {str(index): index for index in indices})
        if index is None:
            listed = ", ".join(map(str, indices))
            fix = f"Use any of: {listed}" if indices else "It has no GPUs, so drop the option"
            raise InputError(f"devices: this host has no GPU {quoted(name)}. {fix}.")
        chosen.add(index)
    return chosen


def _visible(variable: str, found: Discovery) -> set[int]:
    """Reads CUDA_VISIBLE_DEVICES as CUDA does.

    CUDA numbers only the devices that it may open, and stops at the first name that it lacks.
    """
    forbidden = {position for position, why in found.troubles.items() if why.forbidden}
    usable = (n for n in range(found.driver.device_count) if n not in forbidden)
    numbered = {str(place): index for place, index in enumerate(usable)}
    chosen = set()
    for name in variable.split(","):
        index = _lookup(name, found, numbered)
        if index is None:
            break
        chosen.add(index)
    return chosen
