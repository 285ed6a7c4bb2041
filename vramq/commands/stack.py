"""The commands that start and stop this host's daemons: `up`, `down` and two hidden ones."""

import contextlib
import os
import shlex
import socket
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import click

from vramq.broker.config.settings import SETTINGS, Settings, home_only_settings, load_settings
from vramq.broker.config.validation import parse_address
from vramq.broker.errors import Error, InputError
from vramq.broker.host.home import Home
from vramq.broker.text import count
from vramq.commands.context import current_settings
from vramq.commands.flags import (
    acting_options,
    answer_option,
    json_flags,
    shared_options,
    strategy_option,
    worker_options,
)
from vramq.commands.output import answer, note, say, url_to_show
from vramq.gpu_worker.agent import neighbours
from vramq.stack import redis_server, shared
from vramq.stack.lifecycle import Stack
from vramq.stack.saved_options import StackOptions


@click.command()
@worker_options
@strategy_option
@click.option("--no-worker", is_flag=True, help="Run no jobs on this host.")
@click.option("--no-flower", is_flag=True, help="Run no web view.")
@click.option("--no-scheduler", is_flag=True, help="Leave the planning to another host.")
@click.option("--listen", metavar="HOST:PORT", help="Let other hosts join, over TLS.")
@click.option("--api-listen", metavar="HOST:PORT", help="Serve the API over TLS too, for tokens.")
@click.option("--reset", is_flag=True, help="Forget the options of earlier runs.")
@shared_options
@acting_options
def up(reset: bool, is_shared: bool, join: bool, account: str | None, **given: Any) -> int:
    """Start Redis, the scheduler, the workers and Flower, and restart any that dies.

    It is safe to repeat. Options are remembered; new ones restart the daemons, and jobs go on.

    \b
    Example:
      vramq up --fake-gpus 2x24G
    """
    asked = stack_options(given)
    settings = current_settings(**{key: given[key] for key in asked.flags})
    finds_shared = bool(settings.api_url() and not settings.url)
    if finds_shared and not is_shared and os.geteuid() != 0:
        raise Error(
            "This host has a shared queue, which its admin starts. Just `submit`. "
            "To try a private queue beside it, set VRAMQ_HOME to a new folder."
        )
    home = Home(settings.home)
    if is_shared or finds_shared or (home.is_shared and not home.belongs_to_caller):
        home = shared.home_for(settings)
        settings, flags = with_queue(settings, home, join=join, reset=reset)
        flags += [*asked.as_flags(), *(["--reset"] if reset else []), *json_flags()]
        return shared.up(home, shared.set_up(home, settings, account, say), settings, flags)
    if account or join:
        raise InputError("--account and --join are for shared mode. Add --shared.")
    stack = Stack(settings, say)
    options = stack.up(asked, reset=reset)
    answer(describe(stack, options))
    if sorted(options.as_flags()) != sorted(asked.as_flags()):
        say(f"Options in force: {shlex.join(options.as_flags())}. `up --reset` forgets them.")
    return 0


def with_queue(
    settings: Settings, home: Home, *, join: bool, reset: bool
) -> tuple[Settings, list[str]]:
    """Adds the URL of the queue that a shared host joins, or has joined, and flags for that."""
    shared.check_is_root()
    if join and not settings.url:
        # As an argument of sudo, the password would show in `ps`.
        url = click.prompt(
            "The queue's URL, as its first host printed it", hide_input=True, err=True
        )
        settings = replace(settings, url=load_settings(url=url.strip()).url)
    if join:
        return settings, StackOptions(scheduler=False, flower=False).as_flags()
    saved = shared.saved_options(home)
    if reset or not saved.url or settings.url not in (None, saved.url):
        return settings, []
    roles = StackOptions(scheduler=saved.scheduler, flower=saved.flower)
    return replace(settings, url=saved.url), roles.as_flags()


def stack_options(given: Mapping[str, Any]) -> StackOptions:
    """Returns the options that the flags of `up` ask for."""
    settings = {key: value for key, value in given.items() if value and key in SETTINGS}
    return StackOptions(
        worker=not given["no_worker"],
        flower=not given["no_flower"],
        scheduler=not given["no_scheduler"],
        listen=given["listen"],
        flags={key: list(v) if isinstance(v, tuple) else v for key, v in settings.items()},
    )


@click.command(hidden=True)
@click.argument("home")
def revive(home: str) -> None:
    """Start the private stack for a submission that found it down."""
    stack = Stack(load_settings(home=home), say)
    describe(stack, stack.revive(), says_how_to_join=False)


@click.command(hidden=True)
@answer_option
def restart() -> None:
    """Restart the daemons as they are. In shared mode, `rotate` has their account run this."""
    Stack(home_only_settings(), say).restart()


def describe(
    stack: Stack, options: StackOptions, *, says_how_to_join: bool = True
) -> dict[str, Any]:
    """Says what runs here, and returns that for --json."""
    with contextlib.closing(stack.service(options)) as service:
        host = stack.host(options)
        warnings = service.setup_warnings()
        for warning in warnings.redis + warnings.schedulers:
            note(f"Warning: {warning}")
        rivals = neighbours.warning(service.store_id()) if host else None
        if rivals:
            # This goes to stdout, because a submission that runs `revive` shows only that.
            say(f"Warning: {rivals}")
    say(f"vramq is up. {host.inventory.describe() if host else 'This host runs no jobs'}.")
    if flower_url := url_to_show(stack.flower_url()):
        say(f"Flower: {flower_url}")
    if stack.home.is_shared:
        say("The queue is shared: every user of this host can `submit`, under their own account.")
    if listen := options.flags.get("api_listen") or stack.settings.api_listen:
        certificate = stack.settings.api_certificate or stack.home.api_certificate
        say(f"API: https://{_public_address(listen)}, with the certificate {certificate}")
    is_joinable = options.listen and says_how_to_join
    return {
        "host": host and host.name,
        "api_url": stack.home.api_url,
        "flower_url": stack.flower_url(),
        "join_url": _say_how_to_join(stack.home, options.listen or "") if is_joinable else None,
    }


def _public_address(listen: str) -> str:
    address, port = parse_address(listen)
    if address in ("0.0.0.0", "::"):
        address = socket.getfqdn()
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def _say_how_to_join(home: Home, listen: str) -> str:
    """Returns the URL."""
    output = os.fstat(sys.stdout.fileno())
    in_journal = os.environ.get("JOURNAL_STREAM") == f"{output.st_dev}:{output.st_ino}"
    password = "PASSWORD" if in_journal else home.secret("redis")
    url = redis_server.url_for_other_hosts(home, _public_address(listen), password)
    say("Join another host with:")
    if home.is_shared:
        say("  sudo vramq service --install --shared --join")
        say(f"It asks for the queue's URL, which is {url}")
        say("Whoever has that password can run commands as every user.")
    else:
        say(f"  VRAMQ_URL={url} vramq worker")
        say("Whoever has that password can run commands as every worker's account.")
    say("The traffic is encrypted, with the certificate that the URL holds.")
    return url


@click.command()
@click.option("--kill", is_flag=True, help="Cancel this host's running jobs first.")
@answer_option
def down(kill: bool) -> int:
    """Stop this host's daemons, or its `vramq worker`. Running jobs go on, and count as running.

    \b
    Example:
      vramq down --kill
    """
    settings = home_only_settings()
    if home := shared.home_to_manage(settings):
        return shared.down(home, json_flags(), kill=kill)
    going_on = Stack(settings, say).down(kill=kill)
    say("vramq was not running on this host." if going_on is None else "vramq is down.")
    if going_on:
        say(f"{count(going_on, 'job')} still running, to be picked up at the next start.")
    answer({"was_running": going_on is not None, "running_jobs": going_on or 0})
    return 0
