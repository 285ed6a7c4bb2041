"""The commands that run one role in the foreground. Each imports only its own role's code."""

import gc
import logging
import os
import signal
import sys
from typing import Any

import click

from vramq.broker.config.settings import Settings, home_only_settings
from vramq.broker.host import allocator
from vramq.broker.host.home import Home
from vramq.broker.text import without_password
from vramq.commands.context import current_settings
from vramq.commands.flags import given_url, strategy_option, url_option, without_url, worker_options


def _run_for_long() -> None:
    gc.set_threshold(2000)
    allocator.use_one_arena()
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(message)s")
    logging.getLogger("vramq").setLevel(logging.INFO)


def _become_daemon(flags: dict[str, Any]) -> Settings:
    settings = current_settings(**flags)
    url = given_url()
    if url and url != without_password(url) and sys.orig_argv != without_url(sys.orig_argv):
        # The process restarts with the URL in the environment, where `ps` does not show it.
        os.execve(sys.executable, without_url(sys.orig_argv), os.environ | {"VRAMQ_URL": url})
    # A closed terminal must not take a host offline, or leave the queue without a scheduler.
    signal.signal(signal.SIGHUP, lambda *_: None)
    _run_for_long()
    return settings


@click.command()
@strategy_option
@url_option
def scheduler(**flags: Any) -> None:
    """Place jobs on cards. Of several schedulers, one leads and the others stand by.

    \b
    Example:
      VRAMQ_URL=redis://:PASSWORD@head:6380 vramq scheduler
    """
    from vramq.scheduler import beat

    beat.run(_become_daemon(flags))


@click.command()
@worker_options
@url_option
def worker(**flags: Any) -> None:
    """Offer this host's GPUs and run the jobs placed on them. The jobs outlive this command.

    \b
    Example:
      VRAMQ_URL=redis://:PASSWORD@head:6380 vramq worker --devices 0,2
    """
    from vramq.gpu_worker.agent.main import Agent

    Agent(_become_daemon(flags)).run()


@click.command(hidden=True)
def api() -> None:
    """Serve the HTTP API. `up` runs this."""
    from vramq.api import server

    server.run(_become_daemon({}))


@click.command()
@click.option("--address", "flower_address", metavar="IP", help="[default: 127.0.0.1]")
@click.option(
    "--port", "flower_port", metavar="N", help="If it is taken, the next free one.  [default: 5555]"
)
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

    settings = _become_daemon(flags)
    server.run(settings, lambda url: click.echo(f"Flower: {url_to_show(url)}"))


@click.command(hidden=True)
@click.argument("pids", nargs=-1)
def keep(pids: tuple[str, ...]) -> None:
    """Watch the daemons. Each of PIDS is a role and its pid, as in redis=123."""
    from vramq.stack import watchdog
    from vramq.stack.saved_options import StackOptions

    home = Home(home_only_settings().home)
    _run_for_long()
    running = {role: int(pid) for role, _, pid in (each.partition("=") for each in pids)}
    watchdog.keep(home, StackOptions.saved(home), running)
