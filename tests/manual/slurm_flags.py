"""Writes docs/slurm-flags.md from the table of flags and the fields. `make docs` runs this."""

import textwrap

from tests.support.site import ROOT
from vramq.slurm import accounting, job_flags, sinfo, squeue
from vramq.slurm.flag_table import GROUPS
from vramq.slurm.flags import parts_of

PAGE = ROOT / "docs" / "slurm-flags.md"
START = """# Slurm's flags and fields

`make docs` writes this page from `vramq/slurm/flag_table.py`. [Slurm's commands](slurm.md) says
how the flags are followed.

A *harmless* flag is accepted and ignored, since it cannot change a result here. A *refused* one
gives an error that names it, and so does a flag that is not on this page.
"""


def _names(names):
    return ", ".join(f"`{name}`" for name in names)


def _flags(groups):
    return _names(sorted(f"--{parts_of(e)[1]}" for group in groups for e in group.flags.split()))


def _section(command):
    groups = [group for group in GROUPS if command in group.commands.split()]
    items = [
        f"**{verdict.title()}:** {_flags(g for g in groups if g.verdict == verdict)}."
        for verdict in ("followed", "harmless")
    ]
    for fix in dict.fromkeys(group.fix for group in groups if group.fix):
        items.append(f"**Refused:** {_flags(g for g in groups if g.fix == fix)}. {fix}")
    if variables := job_flags.VARIABLES.get(command):
        items.append(f"**Variables that stand for a flag:** {_names(sorted(variables))}.")
    if fields := {"squeue": squeue.FIELDS, "sinfo": sinfo.FIELDS}.get(command):
        known = sorted(name for name, field in fields.items() if field.is_measured)
        items.append(f"**Fields with values:** {_names(known)}. Slurm's others show a fixed text.")
    if command == "sacct":
        known = sorted(n for n, f in accounting.FIELDS.items() if f.value is not accounting.blank)
        items.append(f"**Fields with values:** {_names(known)}. Slurm's others are blank.")
    wrap = {"width": 120, "subsequent_indent": "  ", "break_on_hyphens": False}
    return f"\n## {command}\n\n" + "".join(f"{textwrap.fill(f'- {i}', **wrap)}\n" for i in items)


def updated_page():
    commands = dict.fromkeys(name for group in GROUPS for name in group.commands.split())
    return START + "".join(map(_section, commands))


if __name__ == "__main__":
    PAGE.write_text(updated_page())
