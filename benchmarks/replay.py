"""The planner against Slurm-like backfill on public traces: replay.py FOLDER.

The folder holds NAME.jobs.csv, NAME.cluster.csv and baselines.json; docs/figures.md names their
sources.
"""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

from vramq.broker.policy import Policy
from vramq.scheduler.simulator import report, workload
from vramq.scheduler.simulator.engine import Simulation


def replay(folder, name, *, limits=True, policy=None, until=float("inf")):
    start = time.process_time()
    tasks = workload.read_jobs(folder / f"{name}.jobs.csv")
    if not limits:
        tasks = [replace(t, request=t.request.model_copy(update={"time_s": None})) for t in tasks]
    simulation = Simulation(tasks, workload.read_cluster(folder / f"{name}.cluster.csv"), policy)
    simulation.run(until)
    return tasks, report.figures(simulation), time.process_time() - start


def urgent_wait(tasks, figures):
    by_priority = figures["mean_wait_by_priority_s"]
    waits = [by_priority[str(task.priority)] for task in tasks if task.priority >= 4]
    return sum(waits) / len(waits) if waits else None


def compare(folder, *, limits):
    gains = []
    for name, baselines in json.loads((folder / "baselines.json").read_text()).items():
        theirs = baselines["backfill-exclusive"]
        tasks, ours, seconds = replay(folder, name, limits=limits)
        gains.append(theirs["mean_wait_s"] / ours["mean_wait_s"])
        urgent = urgent_wait(tasks, ours)
        print(
            f"  {name:13} mean wait {ours['mean_wait_s'] / 3600:5.1f} h, {gains[-1]:.2f}x lower; "
            f"longest {ours['max_wait_s'] / theirs['max_wait_s']:.2f}x; priorities 4 and 5 "
            + (f"{urgent / urgent_wait(tasks, theirs):.2f}x" if urgent else "-")
            + f"; {seconds:.1f} s of CPU"
        )
    print(f"{'With' if limits else 'Without'} time limits: {geometric_mean(gains):.2f}x lower")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    compare(folder, limits=True)
    compare(folder, limits=False)
    _, filled, seconds = replay(folder, "fill", policy=Policy(strategy="best-fit"), until=9000)
    print(f"fill, best-fit: {filled['allocated_at_end']:.1%} allocated; {seconds:.1f} s of CPU")
