"""The `completion` command and the Tab completers. --help loads this, so it imports little."""

import contextlib
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import click
from click.shell_completion import CompletionItem, get_completion_class

from vramq.broker.errors import Error, InputError, suggestion
from vramq.broker.text import printable, quoted

if TYPE_CHECKING:
    from vramq.broker.model.jobs import JobRecord
    from vramq.service import Service

Completer = Callable[[click.Context, click.Parameter, str], list[CompletionItem]]

VARIABLE = "_VRAMQ_COMPLETE"
"""The shell sets this variable when it asks for completions."""
_SHELLS = ("bash", "zsh", "fish")
_JOBS_PER_STATE = 20


@click.command()
@click.argument("shell", required=False)
def completion(shell: str | None) -> None:
    """Print the script that makes Tab complete `vramq` and `submit` in bash, zsh or fish.

    \b
    Example, in ~/.bashrc:
      eval "$(vramq completion bash)"
    """
    name = shell or os.path.basename(os.environ.get("SHELL", "bash"))
    script = get_completion_class(name) if name in _SHELLS else None
    if not script:
        raise InputError(f"There is no completion for {quoted(name)}. {suggestion(name, _SHELLS)}")
    for program in ("vramq", "submit"):
        print(script(completion, {}, program, VARIABLE).source())


def words(*choices: str) -> Completer:
    return lambda ctx, param, typed: [CompletionItem(c) for c in choices if c.startswith(typed)]


def paths(ctx: click.Context, param: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="file")]


def folders(ctx: click.Context, param: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="dir")]


def programs(ctx: click.Context, param: click.Parameter, typed: str) -> list[CompletionItem]:
    """Offers programs on PATH for a command's first word, and files for the other words."""
    if ctx.params.get("command") or not typed or "/" in typed:
        return paths(ctx, param, typed)
    places = [folder for folder in os.get_exec_path() if os.access(f"{folder}/.", os.R_OK)]
    names = sorted({name for folder in places for name in os.listdir(folder)})
    return _matching(dict.fromkeys(names, ""), typed) or paths(ctx, param, typed)


def _matching(offers: Mapping[str, str], typed: str) -> list[CompletionItem]:
    """Returns the offers that start with `typed`. `offers` maps a value to its description."""
    return [
        CompletionItem(value, help=printable(about, 60) or None)
        for value, about in offers.items()
        # A value that needs quoting is left out, because the shell would expand it.
        if value.startswith(typed) and shlex.quote(value) == value
    ]


def _from_service(offer: "Callable[[Service, str], Mapping[str, str]]") -> Completer:
    """Makes a completer of `offer(service, command_name)`. With no broker, it offers nothing."""

    def complete(ctx: click.Context, param: click.Parameter, typed: str) -> list[CompletionItem]:
        from vramq.broker.config.settings import load_settings
        from vramq.service import Service

        with contextlib.suppress(Error):
            service = Service.connect(load_settings(url=ctx.meta.get("url")))
            return _matching(offer(service, ctx.command.name or ""), typed)
        return []

    return complete


def _recent_jobs(service: "Service", command: str) -> "list[JobRecord]":
    from vramq.broker.model.states import ACTIVE_STATES, FINAL_STATES, STATES, State

    states: Sequence[State] = FINAL_STATES if command == "retry" else STATES
    if command in ("cancel", "update", "hold", "release", "place"):
        states = ["queued", *(ACTIVE_STATES if command in ("cancel", "update") else ())]
    return service.in_states(states, _JOBS_PER_STATE)


@_from_service
def job_ids(service: "Service", command: str) -> dict[str, str]:
    return {"last": ""} | {
        str(j.id): f"{j.name}, {j.state}" for j in _recent_jobs(service, command)
    }


@_from_service
def groups(service: "Service", command: str) -> dict[str, str]:
    return {job.group: job.owner for job in _recent_jobs(service, command) if job.group}


@_from_service
def hosts(service: "Service", command: str) -> dict[str, str]:
    return {host.name: host.status for host in service.hosts()}
