"""The `vramq` command. Each subcommand's module is loaded only when it is called."""

import importlib
import io
import itertools
import json
import os
import re
import signal
import sys
from typing import NoReturn

import click
from click.shell_completion import CompletionItem

from vramq.broker.errors import Error, InputError, suggestion
from vramq.broker.text import printable, quoted
from vramq.commands import completion, hints
from vramq.commands.flags import url_option

_SLURM = ".slurm.cli"
# For each section of --help: a command's name, its module from vramq.commands on, and its summary.
_COMMANDS = {
    "Run jobs": {
        "submit": ("submit", "Queue a command"),
        "run": ("run", "Book a card, and run a command in this terminal"),
        "sbatch": (_SLURM, "Queue a script that has #SBATCH lines"),
        "slurm": (_SLURM, "Print the folder that holds sbatch, srun, squeue and more"),
    },
    "Follow jobs": {
        "ls": ("ls", "List jobs"),
        "show": ("show", "Show jobs in full"),
        "why": ("show", "Say why a job waits"),
        "logs": ("follow", "Print or follow a job's output"),
        "wait": ("follow", "Wait for jobs to end"),
        "results": ("reports", "List a sweep's parameters and figures"),
    },
    "Reach into a job": {
        "exec": ("reach", "Run a command or a shell beside a running job"),
        "forward": ("reach", "Make a job's port reachable on this machine"),
        "fetch": ("reach", "Copy what an uploaded job has written"),
    },
    "Change jobs": {
        "cancel": ("change", "Cancel jobs, ending all their processes"),
        "prune": ("change", "Stop trials early, and count them as complete"),
        "retry": ("change", "Queue ended jobs again"),
        "requeue": ("change", "Stop running jobs, and queue them again"),
        "signal": ("change", "Send a signal to running jobs"),
        "hold": ("change", "Keep queued jobs from starting"),
        "release": ("change", "Let held jobs start"),
        "update": ("change", "Change jobs' resources, time limit or priority"),
        "rm": ("change", "Remove ended jobs, with their logs and results"),
    },
    "See the cluster": {
        "top": ("top", "Watch the cards, the jobs and the queue"),
        "status": ("cluster", "Show totals, and the daemons on this host"),
        "workers": ("cluster", "List hosts"),
        "gpus": ("cluster", "List cards and their VRAM"),
        "usage": ("reports", "List GPU-hours and VRAM by owner, host or month"),
        "reservations": ("people", "List the cards that are reserved for people"),
    },
    "Set up your account": {
        "token": ("people", "Create, list or revoke your login tokens"),
        "completion": ("completion", "Print the script for Tab completion"),
    },
    "Run a queue (admins)": {
        "up": ("stack", "Start everything on this host, in the background"),
        "down": ("stack", "Stop the daemons; running jobs go on"),
        "doctor": ("doctor", "Check the set-up, and name each fix"),
        "service": ("service", "Print, install or uninstall a systemd unit"),
        "backup": ("upkeep", "Save the queue in a file, while it runs"),
        "restore": ("upkeep", "Make this host's queue the one in a backup"),
        "rotate": ("upkeep", "Replace the passwords and certificates"),
        "scheduler": ("roles", "Run the scheduler in the foreground"),
        "worker": ("roles", "Serve this host's GPUs in the foreground"),
        "flower": ("roles", "Serve the web pages in the foreground"),
    },
    "Manage cards and people (admins)": {
        "drain": ("cluster", "Keep new jobs off a host or a card"),
        "resume": ("cluster", "Let a drained host or card take jobs again"),
        "give-up": ("cluster", "Count a stopped host's jobs as lost"),
        "remove-host": ("cluster", "Remove a stopped host from the queue"),
        "place": ("change", "Start a queued job on a card of your choice"),
        "reserve": ("people", "Reserve cards for a person or a group"),
        "unreserve": ("people", "End a reservation"),
        "remove-user": ("people", "Remove all that the queue keeps of a person"),
        "audit": ("people", "List what admins have done"),
    },
    "Study the scheduler": {
        "simulate": ("simulate", "Replay a workload through the planner"),
        "scenarios": ("simulate", "Score or serve the place/defer environment"),
    },
}
_LISTED = {name: entry for group in _COMMANDS.values() for name, entry in group.items()}
_HIDDEN = {
    "api": "roles",
    "attach": "reach",
    "keep": "roles",
    "restart": "stack",
    "revive": "stack",
}
_MODULES = {name: _LISTED[name][0] for name in _LISTED} | _HIDDEN


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_LISTED)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in _MODULES:
            fix = hints.for_command(cmd_name) or suggestion(cmd_name, _LISTED)
            raise InputError(f"{quoted(cmd_name)} is not a vramq command. {fix}")
        module = importlib.import_module(f".{_MODULES[cmd_name]}", "vramq.commands")
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        return command

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """Completes a command's name. Click's own version would import every command."""
        names = (name for name in _LISTED if name.startswith(incomplete))
        options = click.Command.shell_complete(self, ctx, incomplete)
        return [*(CompletionItem(name, help=_LISTED[name][1]) for name in names), *options]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for section, commands in _COMMANDS.items():
            with formatter.section(section):
                formatter.write_dl([(f"{name:12}", line) for name, (_, line) in commands.items()])


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="vramq")
@url_option
def vramq() -> None:
    """A job broker for shared GPUs: say how much VRAM a job needs, and it gets a card.

    \b
    Example:
      submit --vram 8G -- python train.py
      vramq logs -f last
    """


def main(arguments: list[str]) -> NoReturn:
    """Exits with 0 when done, and otherwise with the error's status."""
    # A listing must not fail on a character that the terminal's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if completion.VARIABLE in os.environ:
        _complete(arguments)
    meta: dict[str, object] = {}
    try:
        # Click's own main() is avoided, because it turns a closed pipe into status 1.
        with vramq.make_context("vramq", arguments or ["--help"]) as context:
            meta = context.meta
            status = vramq.invoke(context)
        sys.stdout.flush()
    except click.exceptions.Exit as ending:
        status = ending.exit_code
    except click.UsageError as error:
        # The flags may not have been parsed.
        as_json = "--json" in itertools.takewhile("--".__ne__, arguments)
        _fail(InputError(_usage_message(error, arguments)), as_json)
    except Error as error:
        _fail(error, "json" in meta)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        # Python flushes stdout at exit, and would report the broken pipe again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        message = f"{error.strerror or error}: {error.filename}" if error.filename else str(error)
        _fail(Error(message), "json" in meta)
    sys.exit(status or 0)


def _usage_message(error: click.UsageError, arguments: list[str]) -> str:
    named = [word for word in arguments if word in _LISTED][:1]
    command = error.ctx.command_path if error.ctx else " ".join(["vramq", *named])
    message = error.format_message()
    flag = error.option_name if isinstance(error, click.NoSuchOption) else ""
    fix = hints.for_submit_flag(flag)
    if fix and command == "vramq submit":
        message = f"{flag} is a Slurm option. {fix}"
    if not message.endswith((".", "?", "?)")):
        message += "."
    return f"{message} See `{command} --help`."


def _complete(arguments: list[str]) -> NoReturn:
    """Prints Tab completions. `arguments` is ["submit"] for the `submit` program, or else empty."""
    # Click would have zsh replace the whole of `--flag=value` by the value.
    if re.search(r"\s--[\w-]+=\S*$", os.environ.get("COMP_WORDS", "")):
        sys.exit(0)
    command = vramq.get_command(click.Context(vramq), arguments[0]) if arguments else vramq
    try:
        command.main([], complete_var=completion.VARIABLE)
    except Error:
        sys.exit(1)


def _fail(error: Error, as_json: bool = False) -> NoReturn:
    text = f"Error: {printable(str(error))}"
    if as_json:
        from vramq.broker.transport.api_connection import STATUSES

        kind = next(kind for kind in STATUSES if isinstance(error, kind))
        text = json.dumps({"error": str(error), "kind": kind.__name__})
    click.echo(text, err=True)
    sys.exit(error.exit_status)
