"""The settings that the planner goes by. The leader stores them, so that `why` goes by the same."""

from typing import Literal

from broker.specs import Model

Strategy = Literal["auto", "first-fit", "best-fit", "worst-fit"]
Order = Literal["smart", "fifo"]


class Policy(Model):
    strategy: Strategy = "auto"
    order: Order = "smart"
    max_gpus_per_owner: float | None = None
    """A shared card counts by the share that is booked."""
    max_vram_per_owner: int | None = None
