"""Finds out what this host offers."""

import os
import platform
import socket
from collections.abc import Sequence
from importlib import metadata

import psutil

from broker.errors import InputError
from broker.hosts import Card, Inventory
from broker.settings import Settings, fake_sizes
from broker.text import quoted
from broker.units import GIB
from gpu_worker import probes, spool

# High enough that VRAM, not this, is what fills a card.
_JOBS_PER_CARD = 32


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
    if notes:
        details["note"] = "; ".join(notes)
    cores = len(os.sched_getaffinity(0))
    return Inventory(
        name=settings.name,
        hostname=socket.gethostname(),
        boot_id=spool.boot_id(),
        cards=sorted(cards, key=lambda card: card.index),
        millicores=cores * 1000,
        mem_mb=psutil.virtual_memory().total >> 20,
        max_jobs=settings.max_jobs or cores + _JOBS_PER_CARD * len(cards),
        capabilities=settings.capabilities,
        metadata=details,
    )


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
