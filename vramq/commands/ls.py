"""The `ls` command, which lists jobs. It imports the service only if it must."""

from typing import Any

import click

from vramq.broker.states import STATES
from vramq.commands import completion, shortcut
from vramq.commands.context import current_service, current_settings
from vramq.commands.options import json_option, url_option
from vramq.commands.output import note, print_json, print_table

state_option = click.option(
    "--state",
    "states",
    metavar="STATE",
    multiple=True,
    help="Only jobs in this state.",
    shell_complete=completion.words(*STATES),
)


@click.command()
@click.option("-a", "--all", "everything", is_flag=True, help="List every job on record.")
@state_option
@click.option("--mine", is_flag=True, help="Only your own jobs.")
@click.option("--owner", metavar="NAME", help="Only this person's jobs.")
@click.option(
    "--group",
    metavar="NAME",
    help="Only this group of yours, or of --owner's.",
    shell_complete=completion.groups,
)
@click.option("--name", metavar="TEXT", help="Only names that hold this. * and ? are wildcards.")
@click.option("--since", metavar="WHEN", help="Leave out jobs that ended before then, like 2d.")
@json_option
@url_option
def ls(**flags: Any) -> None:
    """List the running jobs, the first queued ones, and the last to end.

    With a filter, list all that match. A sweep is one line; --group lists its jobs.

    \b
    Example:
      vramq ls --state failed
    """
    # Any other listing may be huge, and would hold up the server.
    is_short = not any(value for name, value in flags.items() if name != "as_json")
    shown = shortcut.ask(current_settings(), "ls", flags) if is_short else None
    if shown is None:
        from vramq.views import listing

        shown = listing.describe(current_service(), **flags)
    if "json" in shown:
        print_json(shown["json"])
    elif "table" in shown:
        print_table(*shown["table"])
    else:
        print(shown["text"])
    for text in shown["notes"]:
        note(text)
