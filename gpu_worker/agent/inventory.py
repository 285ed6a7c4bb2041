"""Finds out what this host offers."""

import contextlib
import os
import platform
import resource
import socket
from importlib import metadata

import psutil

from vramq.broker.errors import InputError
from vramq.broker.home import Home
from vramq.broker.hosts import Card, Inventory
from vramq.broker.machine import boot_id
from vramq.broker.settings import Settings, fake_sizes
from vramq.broker.text import count, quoted
from vramq.broker.units import GIB
from vramq.gpu_worker.agent import nvml, probes
from vramq.gpu_worker.worker.supervisor_pool import RootConnection

# This is high enough that a card runs out of VRAM before it reaches this limit.
_JOBS_PER_CARD = 32
_FILES_PER_WORKER = 40
_FILES_PER_JOB = 5


def take_inventory(settings: Settings) -> Inventory:
    details = {"vramq": metadata.version("vramq"), "python": platform.python_version()}
    if (home := Home(settings.home)).is_shared:
        with contextlib.closing(RootConnection(home.supervisor_socket)) as supervisor:
            details["enforced"] = supervisor.enforced
        if settings.device_filter and supervisor.enforced:
            details["enforced"] += " devices"
    if settings.fake_gpus:
        sizes = enumerate(fake_sizes(settings.fake_gpus))
        simulated = [_simulated(settings.name, *card) for card in sizes]
        found = probes.Discovery(nvml.Driver(None, len(simulated)), simulated, {}, {})
    else:
        found = probes.discover()
    if found.driver.version:
        details["driver"] = found.driver.version
    everything = _indices(found)
    chosen = everything
    notes = []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if settings.devices is not None:
        chosen = _named(settings.devices, found)
    elif visible is not None:
        # A variable that is meant for real cards need not fit the simulated ones.
        chosen = _visible(visible, found) or (everything if settings.fake_gpus else set())
        if chosen != everything:
            notes.append(f"CUDA_VISIBLE_DEVICES is {quoted(visible)}")
    cards = [card for card in found.cards if card.index in chosen]
    found = found._replace(
        left_out={index: why for index, why in found.left_out.items() if index in chosen},
        broken={index: why for index, why in found.broken.items() if index in chosen},
    )
    notes += found.notes()
    notes += [f"gpu{c.index} is in exclusive mode, and is not shared" for c in cards if c.exclusive]
    notes += [f"gpu{card.index} shares the host's RAM" for card in cards if card.unified]
    cores = len(os.sched_getaffinity(0))
    wanted_jobs = settings.max_jobs or cores + _JOBS_PER_CARD * len(cards)
    max_jobs = _raise_file_limit(wanted_jobs)
    if max_jobs < wanted_jobs:
        notes.append(f"the limit on open files allows {count(max_jobs, 'job')} at once")
    if notes:
        details["note"] = "; ".join(notes)
    return Inventory(
        name=settings.name,
        hostname=socket.gethostname(),
        address=settings.address,
        boot_id=boot_id(),
        cards=cards,
        millicores=cores * 1000,
        mem_mb=psutil.virtual_memory().total >> 20,
        max_jobs=max_jobs,
        capabilities=settings.capabilities,
        metadata=details,
        broken=[f"gpu{index}: {why}" for index, why in found.broken.items()],
    )


def _raise_file_limit(jobs: int) -> int:
    """Raises the limit on open files for these jobs, and returns how many jobs it then allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = min(max(soft, _FILES_PER_WORKER + _FILES_PER_JOB * jobs), hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return max(1, min(jobs, (soft - _FILES_PER_WORKER) // _FILES_PER_JOB))


def _simulated(host: str, index: int, size: int) -> Card:
    return Card(
        uuid=f"SIM-{host}-{index}",
        index=index,
        model=f"Simulated {size / GIB:g}G",
        capacity_mb=size,
        simulated=True,
    )


def _indices(found: probes.Discovery) -> set[int]:
    """Returns every card's index, so that naming a card that is left out is not an error."""
    return set(range(found.driver.card_count))


def _lookup(name: str, found: probes.Discovery) -> int | None:
    """Returns the index of the one card that an index or the start of a UUID names, or None."""
    name = name.strip()
    if name.startswith("GPU-"):
        matches = [card.index for card in found.cards if card.uuid.startswith(name)]
    else:
        matches = [index for index in _indices(found) if name == str(index)]
    return matches[0] if len(matches) == 1 else None


def _named(devices: str, found: probes.Discovery) -> set[int]:
    chosen = set()
    for name in devices.split(","):
        index = _lookup(name, found)
        if index is None:
            indices = ", ".join(map(str, sorted(_indices(found))))
            fix = f"Use any of: {indices}" if indices else "It has no GPUs, so drop the option"
            raise InputError(f"devices: this host has no GPU {quoted(name)}. {fix}.")
        chosen.add(index)
    return chosen


def _visible(variable: str, found: probes.Discovery) -> set[int]:
    """Reads CUDA_VISIBLE_DEVICES as CUDA does, which stops at the first name that is not a card."""
    chosen = set()
    for name in variable.split(","):
        index = _lookup(name, found)
        if index is None:
            break
        chosen.add(index)
    return chosen
