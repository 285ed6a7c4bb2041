"""The commands that describe one job: `show` and `why`."""

import click

from vramq.broker.text import printable
from vramq.commands import completion
from vramq.commands.context import current_service, one_job
from vramq.commands.flags import json_option, url_option
from vramq.commands.output import print_fields, print_json
from vramq.views import details
from vramq.views.why import describe_wait


@click.command()
@click.argument("id", shell_complete=completion.job_ids)
@json_option
@url_option
def show(id: str, as_json: bool) -> None:
    """Show one job: what it asked for and used, what it claims and what is observed.

    \b
    Example:
      vramq show last
    """
    service = current_service()
    found = details.describe(service.details(one_job(service, id).id))
    if as_json:
        print_json(found.json)
    else:
        print_fields(found.fields | found.attempts)


@click.command()
@click.argument("id", shell_complete=completion.job_ids)
@json_option
@url_option
def why(id: str, as_json: bool) -> None:
    """Say why a job waits and when it should start, or why it runs where it does.

    \b
    Example:
      vramq why last
    """
    service = current_service()
    account = describe_wait(service.explain(one_job(service, id).id))
    if as_json:
        print_json(account)
    else:
        print(*map(printable, account["reasons"]), sep="\n")
