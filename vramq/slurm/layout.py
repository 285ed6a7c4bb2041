"""Works out from the flags how many nodes, tasks, GPUs and cores a job or a step has."""

import math
import re
from typing import NamedTuple

from vramq.broker.errors import InputError
from vramq.broker.text import count
from vramq.slurm import values
from vramq.slurm.flags import Flags, invalid, number, unsupported

_MOST_NODES = 512
_MOST_TASKS_PER_NODE = 4096


class Gpus(NamedTuple):
    number: int
    model: str | None = None


class Layout(NamedTuple):
    tasks: list[int]
    """The number of tasks on each node."""
    gpus: int
    cpus: int
    """`gpus` and `cpus` are for each node. Every node of a gang gets the same."""
    cpus_per_task: int | None
    gpus_per_task: int | None
    """If this is set, each task sees only its own cards."""
    tasks_per_gpu: int | None = None
    """If this is set, so many tasks in a row see one card."""
    is_exclusive: bool = False


def of_job(flags: Flags) -> Layout:
    nodes = nodes_asked(flags) or len(values.parse_hosts(flags.get("nodelist", ""))) or None
    tasks, per_node = number(flags, "ntasks"), number(flags, "ntasks-per-node")
    per_gpu, per_task = number(flags, "ntasks-per-gpu"), gpus_of(flags, "gpus-per-task")
    total, on_each = gpus_of(flags, "gpus"), gpus_of(flags, "gpus-per-node")
    if total and on_each and on_each.number and not nodes:
        nodes = total.number // on_each.number
    if per_gpu and (per_node or per_task):
        raise InputError("Give --ntasks-per-gpu without --ntasks-per-node and --gpus-per-task.")
    if not (tasks or per_node):
        if per_gpu:
            per_node = per_gpu * (gpus_per_node(flags, [1] * (nodes or 1)) or 1)
        elif per_task and per_task.number and total:
            tasks = total.number // per_task.number
    counts = spread(nodes, tasks, per_node)
    gpus = gpus_per_node(flags, counts)
    gpus = int("gpumem" in flags) if gpus is None else gpus
    cpus_per_task, cpus_per_gpu = number(flags, "cpus-per-task"), number(flags, "cpus-per-gpu")
    tasks_with_cores = 1 if "overcommit" in flags else counts[0]
    cpus = max(tasks_with_cores * (cpus_per_task or 1), gpus * (cpus_per_gpu or 0))
    cpus = max(cpus, number(flags, "mincpus") or 0)
    return Layout(counts, gpus, cpus, cpus_per_task, *binding(flags), "exclusive" in flags)


def binding(flags: Flags) -> tuple[int | None, int | None]:
    """Returns the cards that each task sees, and the tasks that see each card, if it says."""
    kind, _, size = flags.get("gpu-bind", "").lower().removeprefix("verbose,").partition(":")
    if kind in ("single", "per_task"):
        bound = number({"gpu-bind": size}, "gpu-bind")
        return (None, bound) if kind == "single" else (bound, None)
    if kind == "none":
        return None, None
    per_task = gpus_of(flags, "gpus-per-task")
    return per_task.number if per_task else None, number(flags, "ntasks-per-gpu")


def nodes_asked(flags: Flags) -> int | None:
    """Returns --nodes. Of a range like 2-4, that is the least."""
    return (
        number({"nodes": flags["nodes"].partition("-")[0]}, "nodes") if "nodes" in flags else None
    )


def spread(nodes: int | None, tasks: int | None, per_node: int | None) -> list[int]:
    """Returns the number of tasks on each node, as even as can be."""
    nodes = nodes or (math.ceil(tasks / per_node) if tasks and per_node else 1)
    tasks = tasks or nodes * (per_node or 1)
    nodes = min(nodes, tasks)
    if per_node and tasks > nodes * per_node:
        raise InputError(
            f"{tasks} tasks do not fit {count(nodes, 'node')} with --ntasks-per-node={per_node}. "
            "Change one of those numbers."
        )
    if nodes > _MOST_NODES or tasks > nodes * _MOST_TASKS_PER_NODE:
        raise InputError("A job has at most 512 nodes, with 4,096 tasks on each. Ask for fewer.")
    return [tasks // nodes + (node < tasks % nodes) for node in range(nodes)]


def gpus_per_node(flags: Flags, tasks: list[int]) -> int | None:
    """Returns the GPUs that the flags ask for on each node, or None if they do not say."""
    numbers = {each.number for name in ("gpus-per-node", "gres") if (each := gpus_of(flags, name))}
    if total := gpus_of(flags, "gpus"):
        if total.number % len(tasks):
            what = f"--gpus={total.number} on {len(tasks)} nodes"
            raise unsupported(what, "Ask for the same number on each, with --gpus-per-node.")
        numbers.add(total.number // len(tasks))
    if len(numbers) > 1:
        raise InputError("--gres, --gpus and --gpus-per-node disagree. Give only one of them.")
    if numbers:
        return numbers.pop()
    if per_gpu := number(flags, "ntasks-per-gpu"):
        return math.ceil(tasks[0] / per_gpu)
    each = gpus_of(flags, "gpus-per-task")
    return each.number * tasks[0] if each else None


def gpu_model(flags: Flags) -> str | None:
    asked = (gpus_of(flags, name) for name in ("gres", "gpus", "gpus-per-node", "gpus-per-task"))
    return next((each.model for each in asked if each and each.model), None)


def gpus_of(flags: Flags, name: str) -> Gpus | None:
    """Reads `2` or `a100:2`, and for --gres `gpu`, `gpu:2` or `gpu:a100:2`."""
    text = flags.get(name)
    if text is None:
        return None
    if name == "gres":
        if text.lower() == "none":
            return Gpus(0)
        kind, _, text = text.removeprefix("gres:").removeprefix("gres/").partition(":")
        if kind != "gpu" or "," in text:
            fix = (
                "Ask only for gpu, and for a share of a card also for gpumem, like gpu:1,gpumem:8G."
            )
            raise unsupported(f"--gres={flags[name]}", fix)
        text = text if re.search(r"(^|:)[0-9]+$", text) else f"{text}:1".lstrip(":")
    match = re.fullmatch(r"(?:([^:,]+):)?([0-9]{1,6})", text)
    if not match:
        example = "gpu:2 or gpu:a100:2" if name == "gres" else "2 or a100:2"
        raise invalid(name, flags[name], f"Write it like {example}.")
    return Gpus(int(match[2]), match[1])


def memory_mb(flags: Flags, layout: Layout) -> int:
    """Returns the RAM of each node, or 0 if none is to be booked."""
    for name, times in (("mem", 1), ("mem-per-cpu", layout.cpus), ("mem-per-gpu", layout.gpus)):
        if name in flags:
            return times * values.parse_memory(name, flags[name])
    return 0
