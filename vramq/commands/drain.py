"""The commands that take hosts out of service and back: `drain`, `resume` and `give-up`."""

import time

import click

from vramq.broker.hosts import Card, Host
from vramq.broker.text import count, printable
from vramq.commands import completion
from vramq.commands.context import current_service
from vramq.commands.options import url_option
from vramq.service import Service

_RELEASE_TIMEOUT_S = 10
_POLL_S = 0.1


@click.command()
@click.argument("place", metavar="HOST[:GPU]", shell_complete=completion.hosts)
@click.option("--reason", metavar="TEXT", help="Shown in `workers` and `gpus`.")
@url_option
def drain(place: str, reason: str | None) -> None:
    """Keep new jobs off a host or a card, until it is resumed. Running jobs go on.

    Once a drained card is idle, vramq lets go of it, so that it can be reset or partitioned.

    \b
    Example:
      vramq drain lab-a:1 --reason "fan is failing"
    """
    service = current_service()
    host, card = service.drain(place, reason)
    booked = host.booked_mb(card) if card else host.booked.get("jobs", 0)
    running = "Its jobs go on." if card else f"{count(booked, 'job')} there will go on."
    print(f"{place} takes no new jobs. {running if booked else 'It is idle.'}", flush=True)
    cards = [each for each in ([card] if card else host.inventory.cards) if not each.simulated]
    if booked or not cards or host.status == "offline":
        return
    siblings = [
        each for each in host.inventory.cards if card and card.is_mig and each.parent == card.parent
    ]
    if card and any(not host.drain_reason(each) for each in siblings if each != card):
        print(f"To reset or partition its device, drain all of gpu{card.parent}'s instances.")
    elif _await_release(service, host, cards):
        print("vramq has let go of it, so it can be reset.")
    else:
        print("vramq has not let go of it yet. When it has, `vramq gpus` says `released`.")


def _await_release(service: Service, host: Host, cards: list[Card]) -> bool:
    give_up_at = time.monotonic() + _RELEASE_TIMEOUT_S
    while time.monotonic() < give_up_at:
        host = next((each for each in service.hosts() if each.name == host.name), host)
        if all(host.card_reading(card).is_released for card in cards):
            return True
        time.sleep(_POLL_S)
    return False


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
    elif card and (problem := host.card_reading(card).problem):
        print(f"{place} is resumed, and takes jobs once this has passed: {printable(problem)}.")
    else:
        print(f"{place} takes jobs again.")
    for each in [] if card else host.inventory.cards:
        if fault := host.driver_faults.get(each.uuid):
            print(f"{host.name}:{each.index} stays out: {printable(fault)}.")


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
