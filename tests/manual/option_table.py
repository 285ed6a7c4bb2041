"""Writes the table of options in docs/jobs.md from their declarations. `make docs` runs this."""

import re

from tests.support.site import ROOT
from vramq.broker.config.options import OPTIONS, SWEEP_OPTIONS

PAGE = ROOT / "docs" / "jobs.md"
HEADER = "| Option | Default | Meaning |\n|---|---|---|\n"


def row(name, option):
    flag = f"--{name.replace('_', '-')}"
    usage = f"`{flag} {option.metavar}`" if option.metavar else f"`{flag}`"
    if option.shown_default and not option.metavar:
        usage += f", `--no-{flag[2:]}`"
    more = f" [More]({option.manual})" if option.manual else ""
    cells = usage.replace("|", r"\|"), option.shown_default, option.help + more
    return f"| {' | '.join(cells)} |\n"


def updated_page():
    table = HEADER + "".join(row(*each) for each in (OPTIONS | SWEEP_OPTIONS).items())
    text, found = re.subn(re.escape(HEADER) + r"(\|.*\n)*", lambda _: table, PAGE.read_text())
    assert found == 1
    return text


if __name__ == "__main__":
    PAGE.write_text(updated_page())
