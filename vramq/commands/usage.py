"""The `usage` command, which lists GPU-hours and VRAM by owner."""

import dataclasses
from datetime import datetime, timedelta

import click

from vramq.broker.errors import InputError
from vramq.broker.text import quoted
from vramq.broker.units import parse_moment
from vramq.commands.context import current_service
from vramq.commands.options import json_option, url_option
from vramq.commands.output import print_json, print_table

_HEADERS = ("OWNER", "JOBS", "GPU-HOURS", "BOOKED GiB-H", "USED GiB-H", "USED")
_CAPTION = "USED counts each job at its peak, and covers only the jobs that were measured."


@click.command()
@click.option("--since", metavar="WHEN", help="Like 7d or 2030-01-31.  [default: all on record]")
@json_option
@url_option
def usage(since: str | None, as_json: bool) -> None:
    """List GPU-hours by owner, and the VRAM that was booked against what was used.

    A shared card counts by the share that was booked.

    \b
    Example:
      vramq usage --since 7d
    """
    owners = current_service().usage(None if since is None else _start(since))
    if as_json:
        print_json(
            [
                {"owner": owner, **dataclasses.asdict(total), "used_share": total.used_share}
                for owner, total in owners.items()
            ]
        )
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
        print("No job has run in that time." if since else "No job has run yet.")


def _start(since: str) -> datetime | timedelta:
    try:
        return parse_moment(since)
    except InputError:
        raise InputError(
            f"since: {quoted(since)} is not a time. Give an age like 7d, or a date like 2030-01-31."
        ) from None


def _hours(amount: float) -> str:
    return f"{amount:,.1f}" if amount >= 10 else f"{amount:.3f}"
