"""vramq, a job broker for shared GPUs. The names in `__all__` are its whole public interface.

import vramq

job = vramq.Client().submit(["python", "train.py"], vram="8G")
print(job.wait().state)
"""

import importlib
from typing import TYPE_CHECKING, Any

from vramq._in_job import progress, report, should_stop, warm

if TYPE_CHECKING:
    from vramq.broker.errors import BrokerError, Error, InputError, JobError
    from vramq.broker.job_info import JobInfo
    from vramq.client.api import Client
    from vramq.client.async_api import AsyncClient
    from vramq.client.calls import Call
    from vramq.client.executor import Executor
    from vramq.client.handles import Job
    from vramq.scheduler.environment.episode import SchedulingEnv

__all__ = [
    "AsyncClient",
    "BrokerError",
    "Call",
    "Client",
    "Error",
    "Executor",
    "InputError",
    "Job",
    "JobError",
    "JobInfo",
    "SchedulingEnv",
    "progress",
    "report",
    "should_stop",
    "warm",
]

# Loaded on first use, so that a job which only reports progress pays for none of it.
_MODULES = {
    "AsyncClient": "vramq.client.async_api",
    "Call": "vramq.client.calls",
    "BrokerError": "vramq.broker.errors",
    "Client": "vramq.client.api",
    "Error": "vramq.broker.errors",
    "Executor": "vramq.client.executor",
    "InputError": "vramq.broker.errors",
    "Job": "vramq.client.handles",
    "JobError": "vramq.broker.errors",
    "JobInfo": "vramq.broker.job_info",
    "SchedulingEnv": "vramq.scheduler.environment.episode",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'vramq' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
