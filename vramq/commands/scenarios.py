"""The `scenarios` command, which scores agents in the place/defer environment or serves it."""

import socket

import click

from vramq.broker.errors import Error, InputError
from vramq.commands.options import json_option
from vramq.commands.output import print_json, print_table
from vramq.scheduler.environment import agents
from vramq.scheduler.environment.scenarios import SCENARIOS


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
