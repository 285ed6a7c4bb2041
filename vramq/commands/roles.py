"""`scheduler`, `worker` and `flower`: one role in the foreground. Each loads only its own code."""

import logging
from typing import Any

import click

from vramq.client.connecting import open_store
from vramq.commands.context import current_settings
from vramq.commands.options import strategy_option, url_option, worker_options


def log_to_stderr() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(message)s")
    for package in ("gpu_worker", "scheduler", "vramq"):
        logging.getLogger(package).setLevel(logging.INFO)


@click.command()
@strategy_option
@url_option
def scheduler(**flags: Any) -> None:
    """Place jobs on cards. Of several schedulers, one leads and the others stand by.

    \b
    Example:
      VRAMQ_URL=redis://:PASSWORD@head:6380 vramq scheduler
    """
    from scheduler import beat

    settings = current_settings(**flags)
    log_to_stderr()
    beat.run(settings, open_store(settings))


@click.command()
@worker_options
@url_option
def worker(**flags: Any) -> None:
    """Offer this host's GPUs and run the jobs placed on them. They outlive this command.

    \b
    Example:
      VRAMQ_URL=redis://:PASSWORD@head:6380 vramq worker --devices 0,2
    """
    from gpu_worker.agent import Agent

    settings = current_settings(**flags)
    log_to_stderr()
    Agent(settings, open_store(settings)).run()


@click.command()
@click.option("--address", "flower_address", metavar="IP", help="[default: 127.0.0.1]")
@click.option("--port", "flower_port", metavar="N", help="Or the next free one.  [default: 5555]")
@url_option
def flower(**flags: Any) -> None:
    """Serve Flower, the web view. The user is `vramq`.

    The password is the setting flower_password, or else secrets/flower in the state folder.

    \b
    Example:
      vramq flower --port 8080
    """
    from vramq.commands.output import url_to_show
    from vramq.dashboard import server

    settings = current_settings(**flags)
    log_to_stderr()
    server.run(
        settings, open_store(settings), lambda url: click.echo(f"Flower: {url_to_show(url)}")
    )
