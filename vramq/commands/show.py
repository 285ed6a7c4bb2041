"""The commands that describe jobs: `show` and `why`."""

import click

from vramq.broker.text import printable
from vramq.commands import completion
from vramq.commands.context import current_service, one_job
from vramq.commands.flags import json_option, url_option
from vramq.commands.output import print_fields, print_json
from vramq.service.models import Selection
from vramq.views import details
from vramq.views.why import describe_wait


@click.command()
@click.argument("ids", nargs=-1, required=True, shell_complete=completion.job_ids)
@json_option
@url_option
def show(ids: tuple[str, ...], as_json: bool) -> None:
    """Show jobs: what each asked for and used, what it claims and what is observed.

    With --json, one id gives an object. Several ids, or a range, give a list.

    \b
    Examples:
      vramq show last
      vramq show 3,5-8
    """
    service = current_service()
    found = [details.describe(service.details(job.id)) for job in service.select(Selection(ids))]
    if as_json:
        is_one = len(ids) == 1 and not {",", "-"}.intersection(ids[0])
        print_json(found[0].json if is_one else [each.json for each in found])
        return
    for position, each in enumerate(found):
        if position:
            print()
        print_fields(each.fields | each.attempts)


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
