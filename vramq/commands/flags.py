"""Flags that several commands share. --help loads this module, so it imports little."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from vramq.broker.config.options import CHANGEABLE_OPTIONS, OPTIONS, SWEEP_OPTIONS, Option
from vramq.commands import completion

F = TypeVar("F", bound=Callable[..., Any])
_COMPLETERS = {
    "HOST": completion.hosts,
    "IDS": completion.job_ids,
    "FILE": completion.paths,
    "DIR": completion.folders,
}


def _remember_url(ctx: click.Context, _: click.Parameter, url: str | None) -> None:
    # The URL is kept on the context, so that --url may come before or after the subcommand.
    if url is not None:
        ctx.meta["url"] = url


def given_url() -> str | None:
    return click.get_current_context().meta.get("url")


def without_url(words: Sequence[str]) -> list[str]:
    """Returns a command line without --url and its value."""
    pairs = zip(["", *words], words, strict=False)
    return [word for before, word in pairs if "--url" not in (before, word.partition("=")[0])]


def together(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def url_option(command: F) -> F:
    help = "The Redis or the API of another queue. Prefer VRAMQ_URL if it holds a password."
    option = click.option(
        "--url", metavar="URL", expose_value=False, callback=_remember_url, help=help
    )
    return option(command)


def _remember_json(_context: click.Context, _: click.Parameter, is_given: bool) -> bool:
    if is_given:
        ask_for_json()
    return is_given


def ask_for_json() -> None:
    click.get_current_context().meta["json"] = True


def wants_json() -> bool:
    context = click.get_current_context(silent=True)
    return bool(context and context.meta.get("json"))


def json_flags() -> list[str]:
    """Returns what passes --json on to a command that answers in our place."""
    return ["--json"] if wants_json() else []


def _json_flag(*, expose_value: bool) -> Callable[[F], F]:
    return click.option(
        "--json",
        "as_json",
        is_flag=True,
        is_eager=True,
        expose_value=expose_value,
        callback=_remember_json,
        help="Print JSON, for errors too.",
    )


def json_option(command: F) -> F:
    """Adds --json to a command that reads, and gets it as `as_json`."""
    return _json_flag(expose_value=True)(command)


def answer_option(command: F) -> F:
    """Adds --json to a command that acts, and prints through `output.answer`."""
    return _json_flag(expose_value=False)(command)


def acting_options(command: F) -> F:
    return together(answer_option, url_option)(command)


def owner_option(command: F) -> F:
    return click.option("--owner", metavar="NAME", help="Whose job it is.  [default: you]")(command)


def yes_option(command: F) -> F:
    return click.option("--yes", is_flag=True, help="Do not ask first.")(command)


def selection_options(command: F) -> F:
    return together(
        click.argument("ids", nargs=-1, shell_complete=completion.job_ids),
        click.option(
            "--group",
            metavar="NAME",
            help="Every job of this group.",
            shell_complete=completion.groups,
        ),
        click.option("--owner", metavar="NAME", help="Whose jobs these are.  [default: you]"),
        url_option,
    )(command)


def change_options(command: F) -> F:
    """Adds the flags of `update` and `retry`, which have no defaults."""
    declared = {name: OPTIONS[name]._replace(shown_default="") for name in CHANGEABLE_OPTIONS}
    return together(*(_job_flag(name, option) for name, option in declared.items()))(command)


def strategy_option(command: F) -> F:
    help = "auto, first-fit, best-fit or worst-fit.  [default: auto]"
    return click.option(
        "--strategy",
        metavar="NAME",
        help=help,
        shell_complete=completion.words("auto", "first-fit", "best-fit", "worst-fit"),
    )(command)


def worker_options(command: F) -> F:
    return together(
        click.option("--fake-gpus", metavar="2x24G,1x80G", help="Simulate these cards."),
        click.option("--devices", metavar="0,2", help="Use only these cards."),
        click.option("--name", metavar="NAME", help="Name of this host.  [default: its hostname]"),
        click.option("--max-jobs", metavar="N", help="Run at most N jobs at once."),
        click.option(
            "--capability", "capabilities", metavar="K=V", multiple=True, help="Offer to --require."
        ),
    )(command)


def shared_options(command: F) -> F:
    return together(
        click.option(
            "--shared", "is_shared", is_flag=True, help="As root: one queue for all of the users."
        ),
        click.option("--join", is_flag=True, help="Add this host to another host's shared queue."),
        click.option("--account", metavar="NAME", help="The daemons' account.  [default: vramq]"),
    )(command)


def job_options(*names: str) -> Callable[[F], F]:
    """Returns a decorator that adds a flag for each of the named job options."""
    return together(*(_job_flag(name, (OPTIONS | SWEEP_OPTIONS)[name]) for name in names))


def _job_flag(name: str, option: Option) -> Callable[[F], F]:
    flag = f"--{name.replace('_', '-')}"
    default = f"  [default: {option.shown_default}]" if option.shown_default else ""
    if option.metavar is None:
        # A switch that may be on by default needs a way to turn it off.
        if default:
            flag += f"/--no-{flag[2:]}"
        return click.option(flag, is_flag=True, default=None, help=option.help + default)
    choices = option.metavar.split("|")
    completer = completion.words(*choices) if len(choices) > 1 else _COMPLETERS.get(choices[0])
    return click.option(
        flag,
        metavar=option.metavar,
        multiple=option.repeats,
        help=option.help + default,
        shell_complete=completer,
    )
