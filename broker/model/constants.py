"""Numbers that both Python and the store's Lua scripts use. Lua writes `constants.NAME`."""

from typing import Literal

Strategy = Literal["auto", "first-fit", "best-fit", "worst-fit"]
Order = Literal["smart", "quick", "fifo"]

# Too short lets a slow disk depose a healthy leader; too long delays a spare's takeover.
LEASE_MS = 5000

ERROR_SHOWN_MS = 600_000
RUN_TIME_WEIGHT = 0.2
"""The weight of the latest run in the estimated run time of its kind."""
# A shorter half-life forgets a flood of jobs too soon. A longer one punishes old floods.
STARTS_HALF_LIFE_S = 3600
DEFAULT_DEGRADED_AFTER_MS = 6000
"""This applies until a scheduler has stored its own setting."""
WAIT_BOUNDS_S = (0.1, 1, 10, 60, 600, 3600, 6 * 3600, 86400, 7 * 86400)
"""The upper bounds of the buckets in the histogram of waits."""
QUICK_PRIORITY = 4
"""The priority that a job in the quick lane ranks as, unless its own is higher."""
HEADS = 32
"""How many of a set's jobs the planner sees at once."""
LONGEST_START_S = 300
"""A job may spend this long loading its code and data, before it shows how busy it keeps a card."""
SLOWDOWN_STEP = 0.05
"""The time that a job has lost to neighbours is reported again once it has grown by this share."""
DOUBTED_SLOWDOWN = 2
"""A kind is measured anew when a job on a saturated card takes so many times as long as usual."""
MOST_EXTRA_LIMITS = 4
"""At most so many times a job's time limit is added to it, so that a hung job still ends."""
DAY_MS = 86_400_000

Visibility = Literal["nothing", "names", "logs"]
"""What the users of a shared queue see of each other's jobs, besides the public part."""
