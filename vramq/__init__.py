"""vramq, a job broker for shared GPUs. The names in `__all__` are its whole public interface.

import vramq

job = vramq.Client().submit(["python", "train.py"], vram="8G")
print(job.wait().state)
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from vramq._in_job import progress, report, warm

if TYPE_CHECKING:
    from broker.errors import BrokerError, Error, InputError, JobError
    from broker.jobs import JobInfo
    from scheduler.environment.episode import SchedulingEnv
    from vramq.client.api import Client, Job
    from vramq.client.asynchronous import AsyncClient
    from vramq.client.calls import Call

__all__ = [
    "AsyncClient",
    "BrokerError",
    "Call",
    "Client",
    "Error",
    "InputError",
    "Job",
    "JobError",
    "JobInfo",
    "SchedulingEnv",
    "progress",
    "report",
    "warm",
]

# Loaded on first use, so that a job which only reports progress pays for none of it.
_MODULES = {
    "AsyncClient": "vramq.client.asynchronous",
    "Call": "vramq.client.calls",
    "BrokerError": "broker.errors",
    "Client": "vramq.client.api",
    "Error": "broker.errors",
    "InputError": "broker.errors",
    "Job": "vramq.client.api",
    "JobError": "broker.errors",
    "JobInfo": "broker.jobs",
    "SchedulingEnv": "scheduler.environment.episode",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'vramq' has no attribute {name!r}")
    for package in {"broker", _MODULES[name].partition(".")[0]} - {"vramq"}:
        _check_is_ours(package, name)
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__


def _check_is_ours(package: str, wanted: str) -> None:
    from importlib.util import find_spec

    ours = os.path.join(os.path.dirname(os.path.dirname(__file__)), package, "__init__.py")
    found = getattr(sys.modules.get(package), "__spec__", None) or find_spec(package)
    if found and found.origin and os.path.realpath(found.origin) != os.path.realpath(ours):
        raise ImportError(
            f"{found.origin} hides vramq's own `{package}` package. "
            f"Rename it to use vramq.{wanted}; the commands work as they are."
        )
