"""The `run` command, which books a card and runs a command in the caller's terminal."""

import os
from typing import Any

import click

from vramq.broker.options import Options
from vramq.client.autostart import ensure_started
from vramq.commands import completion, interactive
from vramq.commands.context import current_settings
from vramq.commands.options import job_options, url_option


@click.command(context_settings={"allow_interspersed_args": False})
@job_options("vram", "gpus", "priority", "cpus", "mem", "gpu_type")
@click.option(
    "--time", metavar="DURATION", help="Limit on run time.  [default: 8h, or the queue's]"
)
@click.option("--host", metavar="NAME", help="The worker to use, if this machine has several.")
@job_options("name", "owner", "grace", "force", "shell")
@url_option
@click.argument("command", nargs=-1, type=click.UNPROCESSED, shell_complete=completion.programs)
def run(command: tuple[str, ...], **given: Any) -> int:
    """Wait for a card on this host, and run COMMAND, or your shell, in this terminal.

    \b
    Example:
      vramq run --vram 10G -- bash
    """
    command = command or (os.environ.get("SHELL") or "sh",)
    Options.parse(given)
    settings = current_settings()
    ensure_started(settings)
    return interactive.run(settings, command, given)
