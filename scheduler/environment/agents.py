"""Three baseline agents to compare with. They see only the observation."""

import random
from collections.abc import Callable
from statistics import fmean
from typing import Any

from vramq.scheduler.environment.episode import SchedulingEnv

_Choice = dict[str, Any] | None
"""A job and a GPU, or None to defer."""
_Agent = Callable[[dict[str, Any], random.Random], _Choice]

AGENTS: dict[str, _Agent] = {
    "random": lambda seen, rng: rng.choice([*seen["feasible"], None]),
    "first-fit": lambda seen, rng: next(iter(seen["feasible"]), None),
    "planner": lambda seen, rng: next(iter(seen["suggested"]), None),
}


def mean_score(agent: str, scenario: str, seeds: int) -> float:
    return fmean(_play(agent, scenario, seed) for seed in range(seeds))


def _play(agent: str, scenario: str, seed: int) -> float:
    env, rng = SchedulingEnv(), random.Random(seed)
    seen = env.reset(scenario, seed)
    while not seen["done"]:
        action = {"action": "defer", "rationale": agent}
        if choice := AGENTS[agent](seen, rng):
            action |= {"action": "place", "job_id": choice["job_id"], "gpu_id": choice["gpu_id"]}
        seen = env.step(action)
        assert not seen["error"], seen["error"]
    return float(seen["score"])
