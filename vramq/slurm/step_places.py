"""Chooses the hosts and cards of a step. Steps that run at once take turns by locks on one file."""

import contextlib
import fcntl
import itertools
import math
import sys
import time
from typing import NamedTuple

from vramq.broker.errors import InputError
from vramq.broker.text import count, quoted
from vramq.slurm import layout, values
from vramq.slurm.allocation import Allocation
from vramq.slurm.flags import Flags, number

_RETRY_S = 0.1
# Each host has so many bytes of the file for its cards, and as many for its cores.
_SPAN = 1 << 20


class Place(NamedTuple):
    node: int
    cards_by_task: list[list[int]]
    """For each task there, the positions of its cards among the job's cards on that host."""


class _Need(NamedTuple):
    tasks: int
    cores: int
    cards: int


def choose(allocation: Allocation, flags: Flags, step_file: int) -> list[Place]:
    """Returns the step's places. It holds them until this process closes the file."""
    job, nodes = allocation.layout, _nodes(allocation, flags)
    counts = _task_counts(allocation, flags, len(nodes))
    asked = layout.gpus_per_node(flags, counts)
    per_task, per_gpu = layout.binding(flags)
    if asked is None and "gpu-bind" not in flags:
        per_task, per_gpu = job.gpus_per_task, job.tasks_per_gpu
    if (most := max(asked or 0, (per_task or 0) * counts[0])) > job.gpus:
        raise InputError(
            f"The step needs {count(most, 'GPU')} on a node, and the job has {job.gpus}. "
            "Ask for fewer, or for more in the job."
        )

    def cards_for(tasks: int) -> int:
        if per_gpu and asked is None:
            return min(job.gpus, math.ceil(tasks / per_gpu))
        return tasks * per_task if per_task else asked or 0

    cores = number(flags, "cpus-per-task") or job.cpus_per_task or 1
    needs = [_Need(tasks, min(job.cpus, tasks * cores), cards_for(tasks)) for tasks in counts]

    held, has_said = None, "quiet" in flags
    while "overlap" not in flags and not held:
        held = _hold(allocation, step_file, nodes, needs)
        # Only a step that asks for cores of its own waits for them.
        if not held and flags.keys().isdisjoint({"exclusive", "exact"}):
            held = _hold(allocation, step_file, nodes, [n._replace(cores=0) for n in needs])
        if not held:
            if not has_said:
                print(
                    "srun: The step waits for cards or cores that other steps hold.",
                    file=sys.stderr,
                )
                has_said = True
            time.sleep(_RETRY_S)
    held = held or [(node, [*range(need.cards)]) for node, need in zip(nodes, needs, strict=False)]

    places = []
    for (node, cards), need in zip(held, needs, strict=True):
        shared = [*range(job.gpus)] if asked is None else cards
        own = [shared] * need.tasks
        if per_task:
            own = [cards[n * per_task :][:per_task] for n in range(need.tasks)]
        elif per_gpu and cards:
            own = [[cards[n // per_gpu % len(cards)]] for n in range(need.tasks)]
        places.append(Place(node, own))
    return places


def _nodes(allocation: Allocation, flags: Flags) -> list[int]:
    wanted, excluded = (values.parse_hosts(flags.get(name, "")) for name in ("nodelist", "exclude"))
    if foreign := min(set(wanted).difference(allocation.hosts), default=None):
        raise InputError(f"{quoted(foreign)} is not in this job. See $SLURM_JOB_NODELIST.")
    hosts = [*enumerate(allocation.hosts)][number(flags, "relative", 0) or 0 :]
    return [node for node, host in hosts if host in (wanted or [host]) and host not in excluded]


def _task_counts(allocation: Allocation, flags: Flags, available: int) -> list[int]:
    nodes, tasks = layout.nodes_asked(flags), number(flags, "ntasks")
    per_node = number(flags, "ntasks-per-node")
    if not (tasks or per_node) and (per_gpu := number(flags, "ntasks-per-gpu")):
        of_gpus = {name: value for name, value in flags.items() if name != "ntasks-per-gpu"}
        gpus = layout.gpus_per_node(of_gpus, [1] * (nodes or available))
        per_node = per_gpu * (gpus or allocation.layout.gpus)
    if not (tasks or per_node):
        tasks = sum(allocation.layout.tasks[: nodes or available])
    counts = layout.spread(nodes or (None if tasks and per_node else available), tasks, per_node)
    if max(len(counts), nodes or 0) > available:
        raise InputError(f"The step can have only {count(available, 'node')}. Ask for fewer.")
    return counts


def _hold(
    allocation: Allocation, file: int, nodes: list[int], needs: list[_Need]
) -> list[tuple[int, list[int]]] | None:
    """Locks what each need takes on a host of its own, or nothing. Returns the hosts and cards."""
    held: list[tuple[int, list[int]]] = []
    # Two steps that each took a part of the room at the same moment would both have to wait.
    fcntl.lockf(file, fcntl.LOCK_EX, 1, 0)
    for node in nodes:
        if len(held) < len(needs):
            need, start = needs[len(held)], (2 * node + 1) * _SPAN
            cards = _lock(file, start, allocation.layout.gpus, need.cards)
            cores = _lock(file, start + _SPAN, allocation.layout.cpus, need.cores)
            if (len(cards), len(cores)) == (need.cards, need.cores):
                held.append((node, cards))
            else:
                fcntl.lockf(file, fcntl.LOCK_UN, 2 * _SPAN, start)
    is_complete = len(held) == len(needs)
    # A length of 0 reaches to the end of the file.
    fcntl.lockf(file, fcntl.LOCK_UN, 1 if is_complete else 0, 0)
    return held if is_complete else None


def _lock(file: int, start: int, size: int, wanted: int) -> list[int]:
    def try_lock(position: int) -> bool:
        with contextlib.suppress(BlockingIOError, PermissionError):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, start + position)
            return True
        return False

    return [*itertools.islice(filter(try_lock, range(size)), wanted)]
