"""The commands that start and stop this host's daemons: `up`, `down` and the hidden `revive`."""

import contextlib
import os
import shlex
import socket
import sys
from typing import Any

import click

from vramq.broker.home import Home
from vramq.broker.settings import home_only_settings, load_settings
from vramq.broker.text import count, printable
from vramq.commands.context import current_settings
from vramq.commands.options import strategy_option, url_option, worker_options
from vramq.commands.output import note, url_to_show
from vramq.gpu_worker.agent import neighbours
from vramq.stack.control import Stack
from vramq.stack.options import StackOptions, parse_address


@click.command()
@worker_options
@strategy_option
@click.option("--no-worker", is_flag=True, help="Run no jobs on this host.")
@click.option("--no-flower", is_flag=True, help="Run no web view.")
@click.option("--listen", metavar="HOST:PORT", help="Let other hosts reach the private Redis.")
@click.option("--reset", is_flag=True, help="Forget the options of earlier runs.")
@url_option
def up(no_worker: bool, no_flower: bool, listen: str | None, reset: bool, **given: Any) -> None:
    """Start Redis, the scheduler, the workers and Flower, and restart any that dies.

    It is safe to repeat. Options are remembered; new ones restart the daemons, and jobs go on.

    \b
    Example:
      vramq up --fake-gpus 2x24G
    """
    stack = Stack(current_settings(**given), _say)
    flags = {key: list(v) if isinstance(v, tuple) else v for key, v in given.items() if v}
    asked = StackOptions(worker=not no_worker, flower=not no_flower, listen=listen, flags=flags)
    options = stack.up(asked, reset=reset)
    _describe(stack, options)
    if sorted(options.as_flags()) != sorted(asked.as_flags()):
        _say(f"Options in force: {shlex.join(options.as_flags())}. `up --reset` forgets them.")
    if options.listen:
        _say_how_to_join(stack.home, options.listen)


@click.command(hidden=True)
@click.argument("home")
def revive(home: str) -> None:
    """Start the private stack for a submission that found it down."""
    stack = Stack(load_settings(home=home), _say)
    _describe(stack, stack.revive())


def _describe(stack: Stack, options: StackOptions) -> None:
    with contextlib.closing(stack.service(options)) as service:
        host = stack.host(options)
        warnings = service.setup_warnings()
        for warning in warnings.redis + warnings.schedulers:
            note(f"Warning: {warning}")
        rivals = neighbours.warning(service.store_id()) if host else None
        if rivals:
            # This goes to stdout, because a submission that runs `revive` shows only that.
            _say(f"Warning: {rivals}")
    _say(f"vramq is up. {host.inventory.describe() if host else 'This host runs no jobs'}.")
    if flower_url := url_to_show(stack.flower_url()):
        _say(f"Flower: {flower_url}")


def _say_how_to_join(home: Home, listen: str) -> None:
    address, port = parse_address(listen)
    if address in ("0.0.0.0", "::"):
        address = socket.getfqdn()
    host = f"[{address}]" if ":" in address else address
    output = os.fstat(sys.stdout.fileno())
    in_journal = os.environ.get("JOURNAL_STREAM") == f"{output.st_dev}:{output.st_ino}"
    password = "PASSWORD" if in_journal else home.secret("redis")
    _say("Join another host with:")
    _say(f"  VRAMQ_URL=redis://:{password}@{host}:{port} vramq worker")
    _say("Whoever has that password can run commands as every worker's account.")
    _say("The traffic is not encrypted, so use a network that you trust.")


@click.command()
@click.option("--kill", is_flag=True, help="Cancel this host's running jobs first.")
def down(kill: bool) -> None:
    """Stop this host's daemons, or its `vramq worker`. Running jobs go on, and count as running.

    \b
    Example:
      vramq down --kill
    """
    going_on = Stack(home_only_settings(), _say).down(kill=kill)
    if going_on is None:
        _say("vramq was not running on this host.")
        return
    _say("vramq is down.")
    if going_on:
        _say(f"{count(going_on, 'job')} still running, to be picked up at the next start.")


def _say(text: str) -> None:
    click.echo(printable(text))
