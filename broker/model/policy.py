"""The queue's policy. The leading scheduler stores it, so that every host uses the same one."""

import functools
import json
from typing import Any, Literal

from vramq.broker.model.constants import Order, Strategy, Visibility
from vramq.broker.model.specs import Model
from vramq.broker.units import format_size

_parsed = functools.lru_cache(maxsize=1)(json.loads)


class Policy(Model):
    strategy: Strategy = "auto"
    order: Order = "smart"
    min_turn: float = 1800
    """The seconds that a resumable job runs before it yields to shorter work."""
    max_gpus_per_owner: float | None = None
    """A shared card counts by the share that is booked."""
    max_vram_per_owner: int | None = None
    owner_caps: str = ""
    """The values of those two for single owners, as JSON."""

    admins: str = ""
    """The admins' accounts and `@groups`, separated by commas."""
    default_vram: int | Literal["auto", "whole"] | None = None
    default_time: float | None = None
    max_time: float | None = None
    max_priority: int | None = None
    max_queued_per_owner: int | None = None
    idle_limit: float | None = None
    colleagues_see: Visibility = "nothing"
    notify_hosts: str = ""
    """The hosts and `@domains` to which --notify may send, separated by commas."""
    sends_mail: bool = False
    presets: str = ""
    """The admin's named sets of job options, as JSON."""

    def preset_options(self) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = json.loads(self.presets or "{}")
        return found

    @property
    def has_caps(self) -> bool:
        return bool(self.max_gpus_per_owner or self.max_vram_per_owner or self.owner_caps)

    @property
    def deadlines_move_up(self) -> bool:
        """Tells whether a deadline lets a job pass others, which would get round max_priority."""
        return (self.max_priority or 5) == 5

    def for_owner(self, owner: str) -> "Policy":
        own = _parsed(self.owner_caps).get(owner) if self.owner_caps else None
        return self.model_copy(update=own) if own else self

    def cap_passed(self, gpus: float, vram_mb: float) -> str | None:
        if self.max_gpus_per_owner and round(gpus, 6) > self.max_gpus_per_owner:
            return f"{gpus:.3g} GPUs, over the cap of {self.max_gpus_per_owner:g}"
        if self.max_vram_per_owner and vram_mb > self.max_vram_per_owner:
            cap = format_size(self.max_vram_per_owner)
            return f"{format_size(int(vram_mb))}, over the cap of {cap}"
        return None
