"""Serves the environment through OpenEnv. It needs the `openenv` extra."""

import socket
from typing import Any

import uvicorn
from openenv.core.env_server import http_server, interfaces, types
from pydantic import ConfigDict

from vramq.scheduler.environment.episode import SchedulingEnv

_MOST_SESSIONS = 64


class Action(types.Action):
    # Nothing is checked here, so that a mistake comes back in the observation.
    model_config = ConfigDict(extra="allow")

    action: Any = None
    job_id: Any = None
    gpu_id: Any = None
    rationale: Any = None


class Observation(types.Observation):
    model_config = ConfigDict(extra="allow")


class Served(interfaces.Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self) -> None:
        super().__init__()
        self._env = SchedulingEnv()
        self._episode_id: str | None = None

    def reset(
        self, seed: int | None = None, episode_id: str | None = None, scenario: str = "steady"
    ) -> Observation:
        self._episode_id = episode_id
        return Observation(**self._env.reset(scenario, seed or 0))

    def step(self, action: Action) -> Observation:
        return Observation(**self._env.step(action.model_dump(exclude={"metadata"})))

    @property
    def state(self) -> types.State:
        return types.State(episode_id=self._episode_id, **self._env.state)


def serve(listener: socket.socket) -> None:
    app = http_server.create_fastapi_app(Served, Action, Observation, _MOST_SESSIONS)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
