"""The limits that `ulimit` sets. A job gets its submitter's, as far as its host allows.

Supervisors import this module, so it uses only the standard library.
"""

import resource
from collections.abc import Mapping

_NAMES = ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "STACK")
_NUMBERS = {name: getattr(resource, f"RLIMIT_{name}") for name in _NAMES}

Changes = dict[int, tuple[int, int]]
"""The arguments of setrlimit."""


def current() -> dict[str, int]:
    """Returns this process's soft limits by name, without those that are unlimited."""
    soft = {name: resource.getrlimit(number)[0] for name, number in _NUMBERS.items()}
    # NCCL must lock far more memory than a login may, so a job gets all that its host allows.
    del soft["MEMLOCK"]
    return {name: value for name, value in soft.items() if value != resource.RLIM_INFINITY}


def changes_for(wanted: Mapping[str, int] | None) -> Changes:
    """Returns the limits that a child must set. With None, it keeps those that it inherits."""
    if wanted is None:
        return {}
    changes = {}
    for name, number in _NUMBERS.items():
        soft, hard = resource.getrlimit(number)
        finite = {wanted.get(name, hard), hard} - {resource.RLIM_INFINITY}
        allowed = min(finite, default=resource.RLIM_INFINITY)
        if allowed != soft:
            changes[number] = allowed, hard
    return changes


def apply(changes: Changes) -> None:
    for number, values in changes.items():
        resource.setrlimit(number, values)
