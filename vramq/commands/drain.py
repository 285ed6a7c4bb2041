"""The commands that take hosts out of service and back: `drain`, `resume` and `give-up`."""

import click

from vramq.broker.text import count
from vramq.commands import completion
from vramq.commands.context import current_service
from vramq.commands.options import url_option


@click.command()
@click.argument("place", metavar="HOST[:GPU]", shell_complete=completion.hosts)
@click.option("--reason", metavar="TEXT", help="Shown in `workers` and `gpus`.")
@url_option
def drain(place: str, reason: str | None) -> None:
    """Keep new jobs off a host or a card, until it is resumed. Running jobs go on.

    \b
    Example:
      vramq drain lab-a:1 --reason "fan is failing"
    """
    host, card = current_service().drain(place, reason)
    booked = host.booked_mb(card) if card else host.booked.get("jobs", 0)
    running = "Its jobs go on." if card else f"{count(booked, 'job')} there will go on."
    print(f"{place} takes no new jobs. {running if booked else 'It is idle.'}")


@click.command()
@click.argument("place", metavar="HOST[:GPU]", shell_complete=completion.hosts)
@url_option
def resume(place: str) -> None:
    """Let a drained card, or a host and all its cards, take jobs again.

    \b
    Example:
      vramq resume lab-a
    """
    host, card = current_service().resume(place)
    if card and host.drain_reason(None):
        print(f"{place} is resumed, but its host is still drained: vramq resume {host.name}")
    else:
        print(f"{place} takes jobs again.")


@click.command("give-up")
@click.argument("name", metavar="HOST", shell_complete=completion.hosts)
@url_option
def give_up(name: str) -> None:
    """Count the jobs of a stopped or silent host as lost, since it is not coming back.

    If they do still run there, second copies may start.

    \b
    Example:
      vramq give-up lab-b
    """
    lost = current_service().give_up(name)
    print(f"{name} is offline, with {count(lost, 'job')} lost.")
