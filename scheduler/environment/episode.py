"""`vramq.SchedulingEnv`: an agent places jobs on the simulator, one action at a time."""

import random
from collections.abc import Mapping
from typing import Any

from vramq.broker.errors import InputError, suggestion
from vramq.broker.model import fit
from vramq.broker.model.placements import Placement
from vramq.broker.text import quoted
from vramq.scheduler.environment import observations
from vramq.scheduler.environment.scenarios import SCENARIOS, TICK_S
from vramq.scheduler.placement import members_for
from vramq.scheduler.simulator.engine import Simulation
from vramq.scheduler.strategies import Spot

_LONGEST_RATIONALE = 240
_FIELDS = {"place": {"job_id", "gpu_id"}, "defer": set()}


class SchedulingEnv:
    """A scheduling environment whose actions and observations are plain, JSON-like dicts."""

    def __init__(self) -> None:
        self.reset()

    def reset(self, scenario: str = "steady", seed: int = 0) -> dict[str, Any]:
        """Starts an episode, and returns its first observation."""
        if not isinstance(scenario, str) or scenario not in SCENARIOS:
            fix = suggestion(str(scenario), SCENARIOS)
            raise InputError(f"There is no scenario {quoted(scenario)}. {fix}")
        if type(seed) is not int:
            raise InputError(f"{quoted(seed)} is not a valid seed. Give a whole number.")
        self._name, self._seed = scenario, seed
        self._scenario = SCENARIOS[scenario](random.Random(seed))
        self._simulation = Simulation(self._scenario.tasks, self._scenario.cluster)
        self._log: list[dict[str, Any]] = []
        self._go_to(0)
        return self._observe()

    def step(self, action: Mapping[str, Any]) -> dict[str, Any]:
        """Applies an action, and returns the next observation.

        `place` takes no time, and `defer` lets one tick pass. A bad action changes nothing.
        """
        before = observations.score(self._simulation)
        try:
            self._check(action)
            placement = self._placement(action) if action["action"] == "place" else None
        except InputError as error:
            return self._observe(error=str(error))
        self._log.append({"tick": self._tick} | {k: v for k, v in action.items() if v is not None})
        if placement:
            self._simulation.start(placement)
        else:
            self._go_to(self._tick + 1)
        return self._observe(reward=observations.score(self._simulation) - before)

    @property
    def state(self) -> dict[str, Any]:
        """Returns the state of the episode, which reveals nothing that an observation hides."""
        simulation = self._simulation
        return {
            "scenario": self._name,
            "seed": self._seed,
            "tick": self._tick,
            "max_ticks": self._scenario.max_ticks,
            "step_count": len(self._log),
            "score": observations.score(simulation),
            "done": self._tick >= self._scenario.max_ticks
            or simulation.ended == len(simulation.jobs),
        }

    def _go_to(self, tick: int) -> None:
        self._tick = tick
        self._simulation.advance(tick * TICK_S)
        for mishap in self._scenario.mishaps:
            if mishap.tick == tick:
                self._simulation.set_host(mishap.host, online=mishap.online, speed=mishap.speed)

    def _observe(self, error: str | None = None, reward: float = 0) -> dict[str, Any]:
        seen = observations.observe(self._simulation, self._scenario.liars)
        log = [dict(entry) for entry in self._log]
        return self.state | seen | {"action_log": log, "error": error, "reward": reward}

    def _check(self, action: object) -> None:
        if self.state["done"]:
            raise InputError("The episode is over. Call reset.")
        if not isinstance(action, Mapping) or action.get("action") not in [*_FIELDS]:
            raise InputError('Give a dict whose "action" is "place" or "defer".')
        wanted = {"action", "rationale", *_FIELDS[action["action"]]}
        if {name for name, value in action.items() if value is not None} != wanted:
            raise InputError(f"To {action['action']}, give exactly: {', '.join(sorted(wanted))}.")
        text = action["rationale"]
        if not isinstance(text, str) or not text.strip() or len(text) > _LONGEST_RATIONALE:
            raise InputError(f"Give a rationale of 1 to {_LONGEST_RATIONALE} characters.")

    def _placement(self, action: Mapping[str, Any]) -> Placement:
        simulation, job_id = self._simulation, action["job_id"]
        job = simulation.jobs.get(job_id) if type(job_id) is int else None
        if job is None or job.state != "queued":
            raise InputError(f"No pending job has the id {job_id!r:.80}. Take one from `pending`.")
        cards = [
            (host, card) for host in simulation.hosts.values() for card in host.inventory.cards
        ]
        found = next((pair for pair in cards if pair[1].uuid == action["gpu_id"]), None)
        if found is None:
            raise InputError(f"There is no GPU {quoted(action['gpu_id'])}. Take one from `gpus`.")
        host, card = found
        request = job.task.request
        if not (fit.host_has_room(request, host) and fit.card_has_room(request, host, card)):
            has = f"{fit.free_mb(host, card)} MiB free" if host.takes_jobs else "no live host"
            raise InputError(
                f"Job {job_id} needs {request.vram_mb} MiB, and {card.uuid} has {has}. "
                "Take a pair from `feasible`."
            )
        return Placement(
            job=job_id,
            ready_set="",
            members=members_for(request, [Spot(host, [card])]),
            rationale=action["rationale"],
            time_s=request.time_s,
        )
