"""The planner against Slurm-like backfill on public traces: replay.py FOLDER [SEEDS].

The folder holds NAME.jobs.csv, NAME.cluster.csv and baselines.json; docs/figures.md names their
sources. A seed draws how busy each kind keeps its cards, and picks the jobs that are resumable.
"""

import functools
import json
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, mean
from typing import NamedTuple

from vramq.broker.model.policy import Policy
from vramq.scheduler.simulator import report, workload
from vramq.scheduler.simulator.engine import Simulation


class Case(NamedTuple):
    order: str = "smart"
    resumable: float = 0
    has_limits: bool = True
    strategy: str = "auto"
    measured: bool = True


CASES = [
    Case(),
    Case(measured=False),
    Case(resumable=0.25),
    Case("quick"),
    Case("quick", 0.25),
    Case(has_limits=False),
    Case(resumable=0.5, has_limits=False),
]


def replay(folder, name, case, seed=0, until=float("inf")):
    start, chance = time.process_time(), random.Random(f"resumable {seed}")
    tasks, draws, shares = [], random.Random(seed), {}
    for task in workload.read_jobs(folder / f"{name}.jobs.csv"):
        update = {"resumable": chance.random() < case.resumable or None}
        update |= {} if case.has_limits else {"time_s": None}
        share = shares.setdefault(task.kind_or_default, draws.uniform(0.1, 1))
        request = task.request.model_copy(update=update)
        # The experiment `fill` is about packing by size alone.
        tasks.append(replace(task, request=request, gpu_busy=None if name == "fill" else share))
    cluster = workload.read_cluster(folder / f"{name}.cluster.csv")
    policy = Policy(order=case.order, strategy=case.strategy)
    simulation = Simulation(tasks, cluster, policy, measured=case.measured)
    simulation.run(until)
    past_limit = sum(
        job.task.duration_s <= (job.task.request.time_s or 0) < job.ran_s - 1
        for job in simulation.jobs.values()
    )
    more = {"cpu_s": time.process_time() - start, "past_limit": past_limit}
    return tasks, report.figures(simulation) | more


def urgent_wait(tasks, figures):
    by_priority = figures["mean_wait_by_priority_s"]
    return sum(by_priority[str(task.priority)] for task in tasks if task.priority >= 4)


def compare(folder, case, seed):
    """Returns each workload's figures, as ratios to the baseline's where it has them."""
    rows = {}
    for name, baselines in json.loads((folder / "baselines.json").read_text()).items():
        theirs = baselines["backfill-exclusive"]
        tasks, ours = replay(folder, name, case, seed)
        rows[name] = {
            "wait lower by": theirs["mean_wait_s"] / ours["mean_wait_s"],
            "completion sooner by": theirs["mean_completion_s"] / ours["mean_completion_s"],
            "hours of waiting": ours["mean_wait_s"] / 3600,
            "hours to completion": ours["mean_completion_s"] / 3600,
            "jobs slowed past their limits": ours["past_limit"],
            "longest wait": ours["max_wait_s"] / theirs["max_wait_s"],
            "wait at priorities 4 and 5": urgent_wait(tasks, ours)
            / (urgent_wait(tasks, theirs) or 1),
            "preemptions a job": ours["mean_preemptions"],
            "most preemptions": ours["max_preemptions"],
            "seconds of CPU": ours["cpu_s"],
        }
    return rows


def summarise(case, by_seed):
    print(case)
    names = [*by_seed[0]]
    for figure in by_seed[0][names[0]]:
        values = [[rows[name][figure] for name in names] for rows in by_seed]
        if figure.endswith(" by"):
            means = [*map(geometric_mean, values)]
            text = f"{mean(means):.2f} ({min(means):.2f} to {max(means):.2f}); means"
            each = map(mean, zip(*values, strict=True))
        elif figure.startswith(("hours", "jobs")):
            text, each = "means", map(mean, zip(*values, strict=True))
        else:
            text, each = "at worst", map(max, zip(*values, strict=True))
        listed = ", ".join(f"{name} {value:.2f}" for name, value in zip(names, each, strict=True))
        print(f"  {figure}: {text}: {listed}", flush=True)


if __name__ == "__main__":
    folder, seeds = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 5
    with ProcessPoolExecutor() as pool:
        runs = {
            case: pool.map(functools.partial(compare, folder, case), range(seeds)) for case in CASES
        }
        for case, by_seed in runs.items():
            summarise(case, [*by_seed])
    for strategy in ("best-fit", "auto"):
        _, filled = replay(folder, "fill", Case(strategy=strategy), until=9000)
        share, seconds = filled["allocated_at_end"], filled["cpu_s"]
        print(f"fill, {strategy}: {share:.1%} allocated, in {seconds:.0f} s of CPU")
