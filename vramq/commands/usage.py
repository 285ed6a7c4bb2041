"""The `usage` command, which lists GPU-hours and VRAM by owner."""

import dataclasses
import sys

import click

from vramq.broker import tables
from vramq.broker.errors import InputError
from vramq.commands.context import current_service
from vramq.commands.options import json_option, url_option
from vramq.commands.output import print_json, print_table
from vramq.service import filters
from vramq.service.usage import Usage

_HEADERS = ("OWNER", "JOBS", "GPU-HOURS", "BOOKED GiB-H", "USED GiB-H", "USED")
_CAPTION = "USED counts each job at its peak, and covers only the jobs that were measured."


@click.command()
@click.option("--since", metavar="WHEN", help="Like 7d or 2030-01-31.  [default: all on record]")
@click.option("--until", metavar="WHEN", help="Count only what came before.  [default: now]")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
@url_option
def usage(since: str | None, until: str | None, as_csv: bool, as_json: bool) -> None:
    """List GPU-hours by owner, and the VRAM that was booked against what was used.

    A shared card counts by the share that was booked.

    \b
    Example:
      vramq usage --since 7d
    """
    if as_csv and as_json:
        raise InputError("--csv and --json cannot be combined. Choose one.")
    period = filters.past_time("since", since), filters.past_time("until", until)
    owners = current_service().usage(*period)
    records = [_record(owner, total) for owner, total in owners.items()]
    if as_json:
        print_json(records)
    elif as_csv:
        tables.write_to(sys.stdout, [*_record("", Usage())], ([*each.values()] for each in records))
    elif owners:
        rows = [
            [
                owner,
                f"{total.jobs:,}",
                _hours(total.gpu_hours),
                _hours(total.booked_gib_hours),
                None if total.used_share is None else _hours(total.used_gib_hours),
                None if total.used_share is None else f"{total.used_share:.0%}",
            ]
            for owner, total in owners.items()
        ]
        print_table(_HEADERS, rows, _CAPTION)
    else:
        print("No job has run in that time." if since or until else "No job has run yet.")


def _record(owner: str, total: Usage) -> dict[str, object]:
    return {"owner": owner, **dataclasses.asdict(total), "used_share": total.used_share}


def _hours(amount: float) -> str:
    return f"{amount:,.1f}" if amount >= 10 else f"{amount:.3f}"
