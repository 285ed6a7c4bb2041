"""Finds out what this host offers."""

import os
import platform
import resource
import socket
from collections.abc import Sequence
from importlib import metadata

import psutil

from broker.errors import InputError
from broker.hosts import Card, Inventory
from broker.settings import Settings, fake_sizes
from broker.text import count, quoted
from broker.units import GIB
from gpu_worker import probes, spool

# High enough that VRAM, not this, is what fills a card.
_JOBS_PER_CARD = 32
_FILES_PER_WORKER = 40
_FILES_PER_JOB = 4


def take_inventory(settings: Settings) -> Inventory:
    details = {"vramq": metadata.version("vramq"), "python": platform.python_version()}
    if settings.fake_gpus:
        cards = [
            _simulated(settings.name, *card) for card in enumerate(fake_sizes(settings.fake_gpus))
        ]
        notes: list[str] = []
    else:
        cards, driver, notes = probes.discover()
        if driver:
            details["driver"] = driver
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if settings.devices is not None:
        cards = _named(settings.devices, cards)
    elif visible is not None and cards:
        # A variable that is meant for real cards need not fit the simulated ones.
        chosen = _visible(visible, cards) or (cards if settings.fake_gpus else [])
        if len(chosen) < len(cards):
            notes.append(f"CUDA_VISIBLE_DEVICES is {quoted(visible)}")
        cards = chosen
    cores = len(os.sched_getaffinity(0))
    wanted_jobs = settings.max_jobs or cores + _JOBS_PER_CARD * len(cards)
    if (max_jobs := _claim_files_for(wanted_jobs)) < wanted_jobs:
        notes.append(f"the limit on open files allows {count(max_jobs, 'job')} at once")
    if notes:
        details["note"] = "; ".join(notes)
    return Inventory(
        name=settings.name,
        hostname=socket.gethostname(),
        boot_id=spool.boot_id(),
        cards=sorted(cards, key=lambda card: card.index),
        millicores=cores * 1000,
        mem_mb=psutil.virtual_memory().total >> 20,
        max_jobs=max_jobs,
        capabilities=settings.capabilities,
        metadata=details,
    )


def _claim_files_for(jobs: int) -> int:
    """Raises the limit on open files as far as these jobs need, and returns how many it allows."""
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


def _lookup(name: str, cards: Sequence[Card]) -> Card | None:
    """By index, or by the start of a UUID."""
    name = name.strip()
    matches = [
        card
        for card in cards
        if name == str(card.index) or (name.startswith("GPU-") and card.uuid.startswith(name))
    ]
    return matches[0] if len(matches) == 1 else None


def _named(devices: str, cards: Sequence[Card]) -> list[Card]:
    chosen = {}
    for name in devices.split(","):
        card = _lookup(name, cards)
        if card is None:
            indices = ", ".join(str(card.index) for card in cards)
            fix = f"Use any of: {indices}" if cards else "It has no GPUs, so drop the option"
            raise InputError(f"devices: this host has no GPU {quoted(name)}. {fix}.")
        chosen[card.uuid] = card
    return list(chosen.values())


def _visible(variable: str, cards: Sequence[Card]) -> list[Card]:
    """As CUDA reads it: up to the first name that is no card."""
    chosen = {}
    for name in variable.split(","):
        card = _lookup(name, cards)
        if card is None:
            break
        chosen[card.uuid] = card
    return list(chosen.values())
