"""How busy jobs keep a card, which is the second thing that they share, after its VRAM.

Without MPS, the jobs on a card take turns. A job's figure is the percentage of the time for which
it keeps the card busy when it is alone, and a card's *load* is the sum of its jobs' figures. Up to
a load of 100 nobody waits. Past it, every job on the card is slowed in proportion.
"""

from collections.abc import Mapping
from typing import Literal, TypeVar

FULL = 100
SATURATED = 98
"""A card that reads this busy may have any load from there up."""
FIRST_FIGURE_S = 2
"""A member gets its first figure once it has used its card for this long."""
SETTLED_S = 10
"""After this long, its figure is good enough for other jobs of its kind."""

Basis = Literal["assumed", "early", "settled"]
"""How far a member's figure can be trusted. It is assumed if a saturated card has hidden it."""

T = TypeVar("T")


def slowdown(load: float) -> float:
    """Returns how many times as long as alone each job on a card takes."""
    return max(1, load / FULL)


def known(own: int | None, basis: Basis | None, usual: int | None) -> int | None:
    """Returns a member's figure as people are shown it, which is never an assumed one."""
    return usual if own is None or basis == "assumed" else own


def divide(card_percent: float, figures: Mapping[T, int | None]) -> dict[T, float] | None:
    """Divides a card's reading among its members. Returns None if a saturated card hides the parts.

    NVML gives one figure for the whole card. Members whose figure is None get what the others do
    not explain. If there are none, all are scaled to match the reading.
    """
    if card_percent >= SATURATED and len(figures) > 1:
        return None
    known = {member: percent for member, percent in figures.items() if percent is not None}
    explained = sum(known.values())
    if unknown := figures.keys() - known.keys():
        return dict.fromkeys(unknown, max(0, card_percent - explained) / len(unknown))
    return {
        member: card_percent * (percent / explained if explained else 1 / len(known))
        for member, percent in known.items()
    }
