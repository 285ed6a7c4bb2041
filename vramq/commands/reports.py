"""The commands that report on many jobs: `results` and `usage`."""

from collections.abc import Sequence
from typing import get_args

import click

from vramq.broker.errors import InputError
from vramq.broker.model.jobs import JobRecord
from vramq.broker.model.reports import Trial
from vramq.broker.model.usage import Usage
from vramq.broker.text import id_ranges
from vramq.client.results import history as history_rows
from vramq.client.results import rows as result_rows
from vramq.commands import completion
from vramq.commands.context import current_service
from vramq.commands.flags import json_option, url_option
from vramq.commands.output import note, print_csv, print_json, print_table, print_wide_table
from vramq.service import selection
from vramq.service.models import UsageBy

_HEADERS = ("JOBS", "GPU-HOURS", "IDLE", "BUSY", "BOOKED GiB-H", "USED GiB-H", "USED")
_FIELDS = (
    *("jobs", "gpu_hours", "booked_gib_hours", "measured_gib_hours", "used_gib_hours"),
    *("used_share", "used_gpu_hours", "idle_gpu_hours", "busy_share"),
)
_CAPTION = "IDLE, BUSY and USED cover only the jobs that were measured."


@click.command()
@click.argument("group", shell_complete=completion.groups)
@click.option("--sort", metavar="NAME", help="Sort by this column.  [default: the first figure]")
@click.option("--desc", is_flag=True, help="Put the largest first.")
@click.option("--history", is_flag=True, help="List each step of each job.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.option("--owner", metavar="NAME", help="Whose group it is.  [default: you]")
@json_option
@url_option
def results(
    group: str,
    sort: str | None,
    desc: bool,
    history: bool,
    as_csv: bool,
    owner: str | None,
    as_json: bool,
) -> None:
    """List the parameters of a group's jobs beside the figures that they reported.

    \b
    Example:
      vramq results sweep --sort accuracy --desc
    """
    if as_csv and as_json:
        raise InputError("--csv and --json cannot be combined. Choose one.")
    if history and (sort or desc):
        raise InputError("--history goes by id and step. Leave out --sort and --desc.")
    service = current_service()
    jobs = service.results(group, owner)
    rows = history_rows(service, jobs) if history else result_rows(jobs, sort, desc)
    header = list(rows[0]) if rows else ["id", "step"]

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
@click.option("--since", metavar="WHEN", help="Like 7d or 2030-01-31.  [default: the beginning]")
@click.option("--until", metavar="WHEN", help="Count only what came before.  [default: now]")
@click.option(
    "--by", type=click.Choice(get_args(UsageBy)), default="owner", help="What each row is for."
)
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
@url_option
def usage(since: str | None, until: str | None, by: UsageBy, as_csv: bool, as_json: bool) -> None:
    """List the GPU time and VRAM that were booked, used and idle.

    A shared card counts by the share that was booked.

    \b
    Example:
      vramq usage --since 7d
    """
    if as_csv and as_json:
        raise InputError("--csv and --json cannot be combined. Choose one.")
    period = selection.parse_past_time("since", since), selection.parse_past_time("until", until)
    totals = current_service().usage(*period, by)
    records = [{by: key, **_record(total)} for key, total in totals.items()]
    if as_json:
        print_json(records)
    elif as_csv:
        print_csv([by, *_record(Usage())], ([*each.values()] for each in records))
    elif totals:
        rows = [
            [
                key,
                f"{total.jobs:,}",
                _hours(total.gpu_hours),
                None if total.busy_share is None else _hours(total.idle_gpu_hours),
                None if total.busy_share is None else f"{total.busy_share:.0%}",
                _hours(total.booked_gib_hours),
                None if total.used_share is None else _hours(total.used_gib_hours),
                None if total.used_share is None else f"{total.used_share:.0%}",
            ]
            for key, total in totals.items()
        ]
        print_table((by.upper(), *_HEADERS), rows, _CAPTION)
    else:
        print("No job has run in that time." if since or until else "No job has run yet.")


def _record(total: Usage) -> dict[str, object]:
    return {name: getattr(total, name) for name in _FIELDS}


def _hours(amount: float) -> str:
    return f"{amount:,.1f}" if amount >= 10 else f"{amount:.3f}"
