"""The commands that report on many jobs: `results` and `usage`."""

import dataclasses
from collections.abc import Sequence

import click

from vramq.broker.errors import InputError
from vramq.broker.model.jobs import JobRecord
from vramq.broker.model.reports import Trial
from vramq.broker.text import id_ranges
from vramq.client.results import rows as result_rows
from vramq.commands import completion
from vramq.commands.context import current_service
from vramq.commands.flags import json_option, url_option
from vramq.commands.output import note, print_csv, print_json, print_table, print_wide_table
from vramq.service import selection
from vramq.service.models import Usage

_HEADERS = ("OWNER", "JOBS", "GPU-HOURS", "BOOKED GiB-H", "USED GiB-H", "USED", "BUSY")
_CAPTION = (
    "USED counts each job at its peak. BUSY is the share of the time that a job keeps its cards "
    "busy. Both cover only the jobs that were measured."
)


@click.command()
@click.argument("group", shell_complete=completion.groups)
@click.option("--sort", metavar="NAME", help="Sort by this column.  [default: the first figure]")
@click.option("--desc", is_flag=True, help="Put the largest first.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.option("--owner", metavar="NAME", help="Whose group it is.  [default: you]")
@json_option
@url_option
def results(
    group: str, sort: str | None, desc: bool, as_csv: bool, owner: str | None, as_json: bool
) -> None:
    """List the parameters of a group's jobs beside the figures that they reported.

    \b
    Example:
      vramq results sweep --sort accuracy --desc
    """
    if as_csv and as_json:
        raise InputError("--csv and --json cannot be combined. Choose one.")
    jobs = current_service().results(group, owner)
    rows = result_rows(jobs, sort, desc)
    header = list(rows[0])

    if as_json:
        print_json(rows)
    elif as_csv:
        print_csv(header, ([*row.values()] for row in rows))
    else:
        print_wide_table(
            header,
            ([f"{v:.6g}" if isinstance(v, float) else v for v in row.values()] for row in rows),
        )
    warn_of_changes(jobs)


def warn_of_changes(jobs: Sequence[Trial | JobRecord]) -> None:
    if changed := [job for job in jobs if job.changed_code]:
        note(
            f"Warning: the code changed during the sweep ({changed[-1].changed_code}), before the "
            f"start of {id_ranges(job.id for job in changed)}. --snapshot prevents that."
        )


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
    period = selection.parse_past_time("since", since), selection.parse_past_time("until", until)
    owners = current_service().usage(*period)
    records = [_record(owner, total) for owner, total in owners.items()]
    if as_json:
        print_json(records)
    elif as_csv:
        print_csv([*_record("", Usage())], ([*each.values()] for each in records))
    elif owners:
        rows = [
            [
                owner,
                f"{total.jobs:,}",
                _hours(total.gpu_hours),
                _hours(total.booked_gib_hours),
                None if total.used_share is None else _hours(total.used_gib_hours),
                None if total.used_share is None else f"{total.used_share:.0%}",
                None if total.busy_share is None else f"{total.busy_share:.0%}",
            ]
            for owner, total in owners.items()
        ]
        print_table(_HEADERS, rows, _CAPTION)
    else:
        print("No job has run in that time." if since or until else "No job has run yet.")


def _record(owner: str, total: Usage) -> dict[str, object]:
    # New columns come last, since a script may read the CSV by position.
    sums = dataclasses.asdict(total)
    busy = {name: sums.pop(name) for name in ("measured_card_hours", "busy_card_hours")}
    return {
        "owner": owner,
        **sums,
        "used_share": total.used_share,
        **busy,
        "busy_share": total.busy_share,
    }


def _hours(amount: float) -> str:
    return f"{amount:,.1f}" if amount >= 10 else f"{amount:.3f}"
