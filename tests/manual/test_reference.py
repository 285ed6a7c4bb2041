"""The manual and --help against the product's own lists."""

import re
import shlex

import click
import pytest

from tests.manual import option_table, slurm_flags
from tests.manual.pages import PAGES, examples
from tests.support.site import ROOT
from vramq import cli
from vramq.broker.config.settings import SETTINGS

CONTEXT = click.Context(cli.vramq)
COMMANDS = {name: cli.vramq.get_command(CONTEXT, name) for name in cli.vramq.list_commands(CONTEXT)}


def text(*names):
    return "".join((ROOT / "docs" / f"{name}.md").read_text() for name in names)


def parse(line):
    """Raises for a command or a flag that does not exist."""
    if found := re.search(r"(?:^|[ (])(vramq|submit) ([^|)]*)", line):
        words = shlex.split(found[2], comments=True)
        name = "submit" if found[1] == "submit" else words.pop(0)
        COMMANDS[name].make_context(name, words)
    return found


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_is_in_the_reference_and_has_an_example(name):
    assert re.search(rf"`{name}[ `]", text("commands"))
    reference = text("commands", "jobs", "simulator")
    for option in COMMANDS[name].params:
        for flag in option.opts if isinstance(option, click.Option) else []:
            assert re.search(rf"[` ]{flag}[` ]", reference), flag
    shown = COMMANDS[name].help.partition("Example")[2].splitlines()[1:]
    assert [line for line in shown if parse(line.strip())]


def test_each_setting_is_in_the_reference():
    assert [key for key in SETTINGS if f"`{key}`" not in text("settings")] == []


def test_the_commands_that_no_test_runs_exist():
    unrun = [each for page in PAGES for each in examples(page) if not each.runs]
    assert [command for each in unrun for command, _ in each.steps() if parse(command)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("module", [option_table, slurm_flags])
def test_the_generated_pages_are_up_to_date(module):
    assert module.PAGE.read_text() == module.updated_page(), "Run `make docs`."
