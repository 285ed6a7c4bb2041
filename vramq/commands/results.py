"""The `results` command, which lists a group's parameters and reported figures."""

import sys
from collections.abc import Sequence

import click

from vramq.broker import tables
from vramq.broker.errors import InputError
from vramq.broker.reports import Trial
from vramq.broker.text import id_ranges
from vramq.client.results import rows as result_rows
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
    rows = result_rows(jobs, sort, desc)
    header = list(rows[0])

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


def _warn_of_changes(jobs: Sequence[Trial]) -> None:
    if changed := [job for job in jobs if job.changed_code]:
        note(
            f"Warning: the code changed during the sweep ({changed[-1].changed_code}), before the "
            f"start of {id_ranges(job.id for job in changed)}. --snapshot prevents that."
        )
