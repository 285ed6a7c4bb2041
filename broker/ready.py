"""A ready set: the waiting jobs that the planner cannot tell apart."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from broker import fit, sizing
from broker.hosts import Host
from broker.specs import Request, Shape


class ReadySet(NamedTuple):
    id: str
    priority: int
    shape: Shape
    heads: Sequence[int]
    """The first of its jobs, in order."""
    size: int
    learned_mb: int | None = None
    growth: sizing.Growth | None = None
    avoid: str | None = None
    """The card on which its jobs just failed."""

    def request(self, hosts: Iterable[Host]) -> Request:
        """What to find room for."""
        request = self.shape.request
        if not (self.learned_mb or self.growth or self.avoid):
            return request
        present = [host for host in hosts if host.status != "offline"]
        request = sizing.sized(
            request, self.learned_mb, self.growth, (h.inventory for h in present)
        )
        if self.avoid:
            elsewhere = request.model_copy(update={"avoid": self.avoid})
            if any(fit.usable_cards(elsewhere, host) for host in present):
                return elsewhere
        return request
