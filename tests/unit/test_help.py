"""`vramq --help`. test_imports.py checks that it loads no heavy module."""

import re

import click
from click.testing import CliRunner

from vramq import cli


def sections():
    """Returns the commands under each heading, in the order shown."""
    shown = CliRunner().invoke(cli.vramq, ["--help"], terminal_width=80).output
    found = re.findall(r"(?m)^(\S.*):\n((?:  \w.*\n)+)", shown)
    return {heading: re.findall(r"(?m)^  (\S+)", rows) for heading, rows in found}


def test_commands_are_grouped_by_who_needs_them_with_the_everyday_ones_first():
    assert [(heading, " ".join(names)) for heading, names in sections().items()] == [
        ("Run jobs", "submit run sbatch slurm"),
        ("Follow jobs", "ls show why logs wait results"),
        ("Reach into a job", "exec forward fetch"),
        ("Change jobs", "cancel prune retry requeue signal hold release update rm"),
        ("See the cluster", "top status workers gpus usage reservations"),
        ("Set up your account", "token completion"),
        (
            "Run a queue (admins)",
            "up down doctor service backup restore rotate scheduler worker flower",
        ),
        (
            "Manage cards and people (admins)",
            "drain resume give-up remove-host place reserve unreserve remove-user audit",
        ),
        ("Study the scheduler", "simulate scenarios"),
    ]


def test_only_the_commands_that_print_a_stream_or_a_script_lack_json():
    context = click.Context(cli.vramq)
    commands = {
        name: cli.vramq.get_command(context, name) for name in cli.vramq.list_commands(context)
    }
    commands |= commands.pop("token").commands
    lacking = {
        name for name, each in commands.items() if not any("--json" in p.opts for p in each.params)
    }
    # Slurm's commands parse their own words.
    slurm, daemons = {"sbatch", "slurm"}, {"scheduler", "worker", "flower"}
    assert lacking == {"logs", "top", "completion"} | slurm | daemons
