"""The commands that run the planner on simulated cards: `simulate` and `scenarios`."""

import math
import socket
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
from rich.progress import Progress

from vramq.broker.config.setting_values import fake_sizes
from vramq.broker.errors import Error, InputError
from vramq.broker.model.hosts import Inventory
from vramq.broker.model.states import FINAL_STATES
from vramq.broker.text import count
from vramq.broker.units import GIB, format_duration
from vramq.commands.context import current_service, current_settings
from vramq.commands.flags import json_option, url_option
from vramq.commands.output import note, print_json, print_table
from vramq.commands.styled import console
from vramq.scheduler.environment import agents
from vramq.scheduler.environment.scenarios import SCENARIOS
from vramq.scheduler.simulator import report, workload
from vramq.scheduler.simulator.engine import (
    DEFAULT_PAIR_SPEED,
    DEFAULT_RESTORE_S,
    DEFAULT_SAVE_S,
    Simulation,
)
from vramq.scheduler.simulator.workload import Task

_FILE = click.Path(dir_okay=False, path_type=Path)
_DEFAULT_CLUSTER = [workload.host(name, [24 * GIB] * 4) for name in ("a", "b")]


@click.command()
@click.argument("files", metavar="[JOBS.csv] [CLUSTER.csv]", nargs=-1, type=_FILE)
@click.option("--generate", type=click.IntRange(1, 1_000_000), metavar="N", help="Make up N jobs.")
@click.option("--seed", type=int, default=0, metavar="S", help="For --generate.  [default: 0]")
@click.option("--history", "own", is_flag=True, help="Take the jobs that this cluster has run.")
@click.option("--add", metavar="2x24G", multiple=True, help="Add a host with these cards.")
@click.option("--export", metavar="NAME", help="Write NAME.jobs.csv and NAME.cluster.csv.")
@click.option("--strategy", metavar="NAME,...", multiple=True, help="Compare these strategies.")
@click.option("--order", metavar="smart|quick|fifo", help="The queue's order.")
@click.option(
    "--pair-speed",
    type=float,
    default=DEFAULT_PAIR_SPEED,
    metavar="X",
    help="The speed of each of two jobs that share a card.  [default: 0.8]",
)
@click.option(
    "--save-s",
    type=float,
    default=DEFAULT_SAVE_S,
    metavar="SECONDS",
    help="How long a resumable job takes to save.  [default: 60]",
)
@click.option(
    "--restore-s",
    type=float,
    default=DEFAULT_RESTORE_S,
    metavar="SECONDS",
    help="How long it takes to go on.  [default: 120]",
)
@click.option(
    "--until", type=float, default=math.inf, metavar="SECONDS", help="Stop at this simulated time."
)
@click.option(
    "--schedule", type=_FILE, metavar="OUT.csv", help="Write when and where each job ran."
)
@click.option("--plot", type=_FILE, metavar="OUT.png", help="Draw a timeline of the cards.")
@json_option
@url_option
def simulate(
    files: tuple[Path, ...],
    generate: int | None,
    seed: int,
    own: bool,
    add: tuple[str, ...],
    export: str | None,
    strategy: tuple[str, ...],
    order: str | None,
    pair_speed: float,
    save_s: float,
    restore_s: float,
    until: float,
    schedule: Path | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Replay a workload through the planner, and report the waits. Nothing is run.

    \b
    Example:
      vramq simulate --generate 500 --strategy auto,first-fit
      vramq simulate --history --add 2x24G
    """
    names = dict.fromkeys(name.strip() for given in strategy for name in given.split(","))
    policies = [current_settings(strategy=name, order=order).policy() for name in names or [None]]
    if not 0.01 <= pair_speed <= 1:
        raise InputError(
            f"pair-speed: {pair_speed:g} is not a share of full speed. Give 0.01 to 1."
        )
    for name, seconds in {"save-s": save_s, "restore-s": restore_s}.items():
        if not 0 <= seconds <= 86400:
            raise InputError(f"{name}: {seconds:g} is not a usual time. Give 0 to 86400 seconds.")
    if not until >= 0:
        raise InputError(f"until: {until:g} is before the start. Give seconds from 0 up.")
    if schedule and len(policies) > 1:
        raise InputError("--schedule can record only one replay. Give one --strategy.")
    exports = [Path(f"{export}.{part}.csv") for part in ("jobs", "cluster")] if export else []
    _check_outputs([*filter(None, [schedule, plot]), *exports], files)
    draw = _plotter(plot) if plot else None

    tasks, cluster = _workload(files, generate, seed, own)
    cluster += [workload.host(f"added+{n}", fake_sizes(cards)) for n, cards in enumerate(add, 1)]
    if exports:
        workload.write_jobs(tasks, exports[0])
        workload.write_cluster(cluster, exports[1])
        note(f"Wrote {exports[0]} and {exports[1]}.")
    simulations = [
        Simulation(tasks, cluster, policy, pair_speed, save_s, restore_s) for policy in policies
    ]
    _run(simulations, until)

    figures = [report.figures(simulation) for simulation in simulations]
    if as_json:
        print_json(figures if len(figures) > 1 else figures[0])
    else:
        print_table(["", *(each["strategy"] for each in figures)], _rows(figures))
    if misfits := figures[0]["never_fit"]:
        note(f"No host could ever run {count(misfits, 'job')}. Their waits are not counted.")
    if schedule:
        report.write_schedule(simulations[0], schedule)
    if draw and plot:
        draw(simulations, plot)


def _workload(
    files: Sequence[Path], generate: int | None, seed: int, own: bool
) -> tuple[list[Task], list[Inventory]]:
    if generate and own:
        raise InputError("--generate and --history each give the jobs. Choose one.")
    if not (generate or own):
        if len(files) != 2:
            raise InputError("Give JOBS.csv and CLUSTER.csv, or --generate N, or --history.")
        return workload.read_jobs(files[0]), workload.read_cluster(files[1])
    if len(files) > 1:
        raise InputError(
            "--generate and --history supply the jobs, so give only CLUSTER.csv. "
            "To save the jobs, use --export."
        )
    cluster = workload.read_cluster(files[0]) if files else None
    if generate:
        cluster = cluster or list(_DEFAULT_CLUSTER)
        return workload.generate(generate, seed, cluster), cluster
    service = current_service()
    tasks = workload.from_history(service.in_states(FINAL_STATES))
    return tasks, cluster or [host.inventory for host in service.hosts()]


def _check_outputs(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    """Refuses a bad output path early, because the replay may take a while."""
    for path in outputs:
        if not path.parent.is_dir():
            raise InputError(f"There is no folder {path.parent} to write into. Create it.")
        if path.resolve() in [each.resolve() for each in inputs]:
            raise InputError(f"{path} is an input, and would be overwritten. Give another name.")


def _plotter(path: Path) -> Callable[[Sequence[Simulation], Path], None]:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot cannot write {path.name}. End it in .png, .svg or .pdf.")
    try:
        from vramq.scheduler.simulator import timeline
    except ImportError:
        raise InputError("--plot needs matplotlib. In a clone: pip install '.[plot]'") from None
    return timeline.draw


def _run(simulations: Sequence[Simulation], until: float) -> None:
    with Progress(
        console=console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        for simulation in simulations:
            line = bar.add_task(simulation.policy.strategy, total=len(simulation.jobs))
            for _ in simulation.steps(until):
                bar.update(line, completed=simulation.ended)


def _rows(figures: Sequence[dict[str, Any]]) -> list[list[object]]:
    def row(label: str, values: list[Any], show: Callable[[Any], str]) -> list[object]:
        return [label, *(None if value is None else show(value) for value in values)]

    def by_key(labels: dict[str, str], show: Callable[[Any], str]) -> list[list[object]]:
        return [row(label, [each[key] for each in figures], show) for key, label in labels.items()]

    waits = [each["mean_wait_by_priority_s"] for each in figures]
    return [
        *by_key({"jobs": "Jobs"}, "{:,}".format),
        *by_key({"mean_wait_s": "Mean wait"}, format_duration),
        *(row(f"  of priority {p}", [w[p] for w in waits], format_duration) for p in waits[0]),
        *by_key(_DURATIONS, format_duration),
        *by_key({"mean_preemptions": "Preemptions a job"}, "{:.2f}".format),
        *by_key(_SHARES, "{:.1%}".format),
    ]


_DURATIONS = {
    "p95_wait_s": "95th percentile of waits",
    "max_wait_s": "Longest wait",
    "mean_completion_s": "Mean time to completion",
    "makespan_s": "First submission to the end",
}
_SHARES = {
    "vram_utilisation": "VRAM booked, on average",
    "allocated_at_end": "VRAM booked at the end",
    "completion_rate": "Jobs completed",
    "deadline_hit_rate": "Deadlines met",
}


@click.command()
@click.option(
    "--seeds",
    type=click.IntRange(1, 1000),
    default=10,
    metavar="N",
    help="Average over seeds 0 to N-1.  [default: 10]",
)
@click.option("--serve", is_flag=True, help="Serve the environment through OpenEnv, on loopback.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    metavar="N",
    help="The port for --serve. 0 takes a free one.  [default: 8000]",
)
@json_option
def scenarios(seeds: int, serve: bool, port: int, as_json: bool) -> None:
    """Score a random agent, first-fit and the planner in the place/defer environment.

    \b
    Example:
      vramq scenarios --seeds 3
    """
    if serve:
        _serve(port)
        return
    scores = {
        name: {agent: agents.mean_score(agent, name, seeds) for agent in agents.AGENTS}
        for name in SCENARIOS
    }
    if as_json:
        print_json(scores)
        return
    rows = [[name, *(f"{score:.3f}" for score in row.values())] for name, row in scores.items()]
    print_table(["SCENARIO", *map(str.upper, agents.AGENTS)], rows)


def _serve(port: int) -> None:
    try:
        from vramq.scheduler.environment import server
    except ImportError:
        raise InputError("--serve needs OpenEnv. In a clone: pip install '.[openenv]'") from None
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise Error(
            f"Cannot listen on port {port}: {error.strerror}. Give another --port."
        ) from None
    print(f"Serving at http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    server.serve(listener)
