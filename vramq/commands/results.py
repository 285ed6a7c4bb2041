"""The `results` command, which lists a group's parameters and reported figures."""

import contextlib
import math
import sys
from collections.abc import Sequence
from typing import Any

import click

from vramq.broker import tables
from vramq.broker.errors import InputError, suggestion
from vramq.broker.jobs import JobRecord
from vramq.broker.text import id_ranges, quoted
from vramq.commands import completion
from vramq.commands.context import current_service
from vramq.commands.options import json_option, url_option
from vramq.commands.output import note, print_json, print_wide_table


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
    params = _columns([job.params for job in jobs], ["id", "state"], "param")
    figures = _columns([job.figures for job in jobs], ["id", "state", *params], "figure")
    rows: list[dict[str, Any]] = [
        {"id": job.id, "state": job.state}
        | {column: (job.params or {}).get(name) for column, name in params.items()}
        | {column: (job.figures or {}).get(name) for column, name in figures.items()}
        for job in jobs
    ]
    header = list(rows[0])
    column = sort or next(iter(figures), "id")
    if column not in header:
        raise InputError(f"sort: no column is named {quoted(column)}. {suggestion(column, header)}")
    rows.sort(key=lambda row: _sort_key(row[column], desc), reverse=desc)

    if as_json:
        print_json(rows)
    elif as_csv:
        tables.write_to(sys.stdout, header, ([*row.values()] for row in rows))
    else:
        print_wide_table(
            header,
            ([f"{v:.6g}" if isinstance(v, float) else v for v in row.values()] for row in rows),
        )
    _warn_of_changes(jobs)


def _columns(given: Sequence[dict[str, Any] | None], taken: list[str], kind: str) -> dict[str, str]:
    names = dict.fromkeys(name for each in given for name in each or {})
    return {f"{kind}.{name}" if name in taken else name: name for name in names}


def _sort_key(value: Any, desc: bool) -> tuple[int, float, str]:
    """Puts numbers first, then text, then missing values, in either direction of sorting."""
    sign = -1 if desc else 1
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        number = float(value)
        if not math.isnan(number):
            return 0, number, ""
    return sign * (2 if value is None else 1), 0, str(value)


def _warn_of_changes(jobs: Sequence[JobRecord]) -> None:
    if changed := [job for job in jobs if job.changed_code]:
        note(
            f"Warning: the code changed during the sweep ({changed[-1].changed_code}), before the "
            f"start of {id_ranges(job.id for job in changed)}. --snapshot prevents that."
        )
