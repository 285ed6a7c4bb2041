"""The commands that act on a queue's data and secrets: `backup`, `restore` and `rotate`."""

import contextlib
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import click

from vramq.broker.config.settings import Settings
from vramq.broker.errors import BrokerError, Error, InputError
from vramq.broker.host import disk
from vramq.broker.host.home import Home
from vramq.broker.text import count
from vramq.broker.units import format_bytes
from vramq.commands import completion
from vramq.commands.context import current_settings
from vramq.commands.flags import acting_options, answer_option, json_flags
from vramq.commands.output import answer, say
from vramq.commands.stack import describe
from vramq.service.models import Principal
from vramq.stack import backup_file, restoring, rotation, shared, systemd
from vramq.stack.lifecycle import Stack
from vramq.stack.saved_options import StackOptions
from vramq.stack.shared_home import owner_of
from vramq.views.job_views import iso_time, local_time


@click.command()
@click.argument("file", shell_complete=completion.paths)
@acting_options
def backup(file: str) -> None:
    """Save the whole queue in a file that only you can read. The queue goes on meanwhile.

    The file holds every job's environment, so in shared mode only root can make one.

    \b
    Example:
      vramq backup /backups/vramq.backup
    """
    path = Path(file).absolute()
    settings = current_settings()
    shared_home = None if settings.url else shared.home_to_manage(settings)
    url = _redis_url(settings, shared_home)
    manifest, hosts = backup_file.write(url, path, shared.acting_for(shared_home))
    size = format_bytes(path.stat().st_size)
    say(f"Saved {count(manifest.jobs, 'job')} and all usage in {path} ({size}).")
    say("It leaves out the passwords that vramq made, and each host's logs, uploads and payloads.")
    for host in hosts:
        say(f"  {host.name} has {format_bytes(host.files.used)} of those, in its folder hosts/.")
    answer({"path": str(path), "jobs": manifest.jobs})


def _redis_url(settings: Settings, shared_home: Home | None) -> str:
    if settings.url and settings.api_url():
        raise InputError(
            "A backup cannot be made through the API. Run this on a host of the queue."
        )
    if settings.url:
        return settings.url
    home = shared_home or Home(settings.home)
    with shared.acting_for(shared_home):
        saved = StackOptions.saved(home)
        if shared_home and saved and saved.url:
            return saved.url
        if not home.daemon_pid("redis"):
            raise Error("The queue does not run here. Start it with `vramq up`, or set VRAMQ_URL.")
        return home.redis_url


@click.command()
@click.argument("file", shell_complete=completion.paths)
@click.option("--account", metavar="NAME", help="The daemons' account, as for `up --shared`.")
@answer_option
def restore(file: str, account: str | None) -> int:
    """Make this host's queue the one in a backup. vramq must be down here, or new.

    What is replaced is kept. Jobs that still run on any host are taken back, and the other
    unfinished ones are held. FILE may be - for a redirected stdin.

    \b
    Example:
      vramq restore /backups/vramq.backup
    """
    settings = current_settings()
    if settings.url:
        raise InputError("A backup becomes this host's private Redis. Unset VRAMQ_URL.")
    with _open(file) as source:
        found = backup_file.Backup(source, file)
        home = shared.home_to_manage(settings)
        if found.manifest.is_shared and not Home(settings.home).is_shared:
            home = shared.home_for(settings)
        if home:
            owner = shared.set_up(home, settings, account, say)
            return shared.run_as(owner, home, ["restore", "-", *json_flags()], {}, stdin=source)
        say(f"The backup is from {local_time(found.manifest.made_at)}.")
        restoring.restore(Stack(settings, say), found, say)
    start = "sudo vramq service --install --shared" if Home(settings.home).is_shared else "vramq up"
    say(f"Start it with `{start}` and its options. If that prints a new URL, join the hosts again.")
    say("If the queue was on another machine, keep vramq from starting there, or it runs twice.")
    answer({"made_at": iso_time(found.manifest.made_at), "jobs": found.manifest.jobs})
    return 0


def _open(file: str) -> BinaryIO:
    if file != "-":
        return disk.open_regular(file)
    if not sys.stdin.buffer.seekable():
        raise InputError("A backup cannot be checked in a pipe. Name the file.")
    return sys.stdin.buffer


@click.command()
@answer_option
def rotate() -> int:
    """Replace this host's passwords and certificates, and restart its daemons. Jobs go on.

    The other hosts are away until you join them again, with the URL that this prints.

    \b
    Example:
      vramq rotate
    """
    settings = current_settings()
    shared_home = shared.home_to_manage(settings)
    stack = Stack(replace(settings, home=shared_home.path if shared_home else settings.home), say)
    with shared.acting_for(shared_home):
        options, pids = StackOptions.saved(stack.home), stack.pids()
        if options is None:
            raise Error("vramq has never run here, so there is nothing to replace.")
        if options.url and pids:
            _check_is_joined(stack, options)
        rotation.ask(stack.home, os.environ.get("SUDO_USER") or Principal.current().name)
    if not pids:
        say("vramq is down here. Its next start replaces the passwords and certificates.")
        answer({"rotated": False})
        return 0
    if not systemd.restart_unit_of(pids.get("up")):
        if not shared_home:
            stack.restart()
        elif status := shared.run_as(
            owner_of(shared_home), shared_home, ["restart", *json_flags()], {}
        ):
            return status
    with shared.acting_for(shared_home):
        described = describe(stack, options)
    _say_what_changed(settings, options)
    answer({"rotated": True} | described)
    return 0


def _check_is_joined(stack: Stack, options: StackOptions) -> None:
    """The daemons would not start again without their queue."""
    try:
        with contextlib.closing(stack.service(options)) as service:
            service.now()
    except BrokerError as error:
        raise Error(f"Nothing was changed. Join this host to its queue first. {error}") from None


def _say_what_changed(settings: Settings, options: StackOptions) -> None:
    say("The passwords and certificates that vramq made on this host are new. Tokens still work.")
    if options.listen:
        say("Join each other host again, as above. Until then it is away, and its jobs go on.")
    if (options.flags.get("api_listen") or settings.api_listen) and not settings.api_certificate:
        say("Whoever uses the API over TLS needs its new certificate.")
    if options.url:
        say("The password in the queue's URL has not changed, since its Redis is not this host's.")
    for name in settings.given & {"flower_password", "api_certificate"}:
        say(f"Your own {name} has not changed.")
