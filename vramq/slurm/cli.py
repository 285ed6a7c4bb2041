"""The commands `vramq slurm` and `vramq sbatch`, through which all of Slurm's commands start."""

import importlib
import sys

import click

from vramq.broker.errors import Error, InputError, suggestion
from vramq.broker.text import printable, quoted
from vramq.commands.flags import wants_json
from vramq.slurm import flags, folder


class _Verbatim(click.Command):
    """A command whose words click leaves alone, since Slurm's rules apply to them."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args[:1] == ["--help"]:
            return super().parse_args(ctx, args)
        ctx.params["words"] = args
        return []


@click.command(cls=_Verbatim, options_metavar="path | COMMAND [WORDS]...")
def slurm(words: list[str]) -> int:
    """Print the folder that holds sbatch, srun, squeue, sacct and Slurm's other commands.

    Put it first on PATH. You can also name one of those commands here, to run it.

    \b
    Examples:
      export PATH="$(vramq slurm path):$PATH"
      vramq slurm squeue --me
    """
    name, *rest = words or [""]
    if words == ["path"]:
        print(folder.create())
        return 0
    if name not in folder.COMMANDS:
        problem = f"{quoted(' '.join(words))} is unknown" if words else "Say what to do"
        raise InputError(f"{problem}. {suggestion(name, ['path', *folder.COMMANDS])}")
    return _run(name, rest)


@click.command(cls=_Verbatim, options_metavar="[SLURM'S OPTIONS] SCRIPT [ARGUMENTS]...")
def sbatch(words: list[str]) -> int:
    """Queue a script that has #SBATCH lines, as Slurm's sbatch does.

    \b
    Example:
      vramq sbatch --time 2:00:00 job.sh
    """
    return _run("sbatch", words)


def _run(name: str, words: list[str]) -> int:
    """Reports errors as Slurm does, with the command's name and status 1."""
    command = importlib.import_module(f"vramq.slurm.{name}")
    try:
        status: int = command.main(words)
    except flags.Answered as answer:
        print(answer.text or command.__doc__, end="\n" if answer.text else "")
        return 0
    except Error as error:
        if wants_json():
            raise
        print(f"{name}: error: {printable(str(error))}", file=sys.stderr)
        return 1
    return status
