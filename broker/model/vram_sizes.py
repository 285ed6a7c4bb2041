"""How much VRAM to book for a job whose size is learned, or has grown after running out."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from vramq.broker.model import fit
from vramq.broker.model.hosts import Inventory
from vramq.broker.model.specs import Request
from vramq.broker.units import GIB

# With too small a margin, jobs run out of VRAM. With too large a one, fewer share a card.
_MARGIN = 1.1
_HEADROOM_MB = 256


class Growth(NamedTuple):
    """What a job needs after it ran out of memory."""

    vram_mb: int
    least_mb: int
    """A card that is smaller than vram_mb is booked whole if it has at least this much."""


def with_margin(peak_mb: int) -> int:
    return round(peak_mb * _MARGIN) + _HEADROOM_MB


def flag_for(size_mb: int) -> str:
    """Returns the --vram flag for a size, rounded up to half a GiB."""
    return f"--vram {math.ceil(2 * size_mb / GIB) / 2:g}G"


def largest_card_mb(request: Request, inventories: Iterable[Inventory]) -> int:
    """Returns the size of the largest card that the job could get, whatever VRAM it asks for."""
    any_size = request.model_copy(update={"vram_mb": None})
    return max(
        (
            card.capacity_mb
            for inventory in inventories
            if fit.could_host(request, inventory)
            for card in fit.suitable_cards(any_size, inventory.cards)
        ),
        default=0,
    )


def sized(
    request: Request, learned_mb: int | None, growth: Growth | None, hosts: Iterable[Inventory]
) -> Request:
    """Returns the request to plan with. An `auto` job of an unmeasured kind takes a whole card."""
    measured_since = request.auto and growth and (learned_mb or 0) >= growth.least_mb
    if growth and not measured_since:
        return request.model_copy(update=growth._asdict())
    if request.auto and learned_mb:
        # What was learned on a card that the job cannot get must not keep it from running.
        least_mb = min(learned_mb, largest_card_mb(request, hosts))
        return request.model_copy(update={"vram_mb": with_margin(learned_mb), "least_mb": least_mb})
    return request


def grown(request: Request, booked_mb: int, peak_mb: int, largest_mb: int) -> Growth | None:
    """Returns the next size, or None if no card has more. An `auto` job gets a whole card."""
    least_mb = max(booked_mb, peak_mb) + 1
    if least_mb > largest_mb:
        return None
    wanted_mb = largest_mb if request.auto else max(2 * booked_mb, with_margin(peak_mb))
    return Growth(min(wanted_mb, largest_mb), least_mb)
