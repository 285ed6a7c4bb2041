"""The commands that report on hosts and cards, and take them out of service and back."""

import os
import time
from dataclasses import replace
from typing import Any

import click

from vramq.broker.config.settings import Settings
from vramq.broker.errors import InputError
from vramq.broker.host import accounts
from vramq.broker.model.hosts import LEGEND, Card, Host, Outsider
from vramq.broker.model.states import tally
from vramq.broker.text import count, id_ranges, printable, without_password
from vramq.broker.units import GIB, format_size
from vramq.commands import completion
from vramq.commands.context import current_service, current_settings
from vramq.commands.flags import acting_options, json_option, url_option, yes_option
from vramq.commands.output import (
    answer,
    confirm,
    note,
    print_fields,
    print_json,
    print_table,
    print_wide_table,
    say,
    url_to_show,
)
from vramq.service import Service
from vramq.service.models import JobFilter
from vramq.stack import shared_home
from vramq.stack.lifecycle import Stack
from vramq.stack.saved_options import StackOptions
from vramq.views import cluster_views, job_views
from vramq.views.reasons import NO_HOSTS

_RELEASE_TIMEOUT_S = 10
_POLL_S = 0.1
# The alert in examples/alerts.yml has the same threshold, and sends its reader to `gpus`.
_IDLE_PERCENT = 2


@click.command()
@json_option
@url_option
def status(as_json: bool) -> None:
    """Show the cluster's totals, and the daemons that `up` runs on this host.

    \b
    Example:
      vramq status --json
    """
    settings = current_settings()
    service = Service.connect(settings)
    cluster = service.status()
    totals = cluster_views.status(cluster, service.at_risk())
    stack = _stack(settings, service.url)
    if as_json:
        print_json(totals | stack)
        return
    risky = totals["deadlines_at_risk"]
    hit_rate = totals["deadline_hit_rate"]
    hosts = {name: totals[f"{name}_workers"] for name in ("active", "degraded", "offline")}
    simulated = f" ({totals['simulated_gpus']} simulated)" if totals["simulated_gpus"] else ""
    used, total = totals["used_gpu_memory_mb"], totals["total_gpu_memory_mb"]
    print_fields(
        {
            "Hosts": ", ".join(f"{n} {name}" for name, n in hosts.items() if n) or NO_HOSTS,
            "GPUs": f"{totals['total_gpus']}{simulated}",
            "VRAM": f"{format_size(used)} of {format_size(total)} in use" if total else None,
            "Jobs": tally(cluster.counts) or "none",
            "At risk": f"{count(len(risky), 'job')} may miss a deadline: see `vramq ls`"
            if risky
            else None,
            "Deadlines": None if hit_rate is None else f"{hit_rate:.0%} met",
            "Internal errors": " ".join(totals["faults"]) or None,
            "Scheduler": "running"
            if totals["scheduler_running"]
            else "none, so no job will start. Run `vramq up`.",
            "Redis": None if settings.api_url() else without_password(service.url),
            "API": stack.get("api_url"),
            "Flower": url_to_show(stack.get("flower_url")),
            "Daemons": ", ".join(f"{p['role']} {p['pid']}" for p in stack.get("processes", [])),
        }
    )


def _stack(settings: Settings, url: str) -> dict[str, Any]:
    """Describes this host's daemons, as far as the caller may see them."""
    if not settings.api_url():
        return _daemons(settings, url)
    home = settings.shared_home()
    if not (home and home.api_url == url):
        return {"api_url": url}
    if os.geteuid() != 0:
        pages = home.flower_address
        return {"api_url": url, "flower_url": pages.read_text() if pages.exists() else None}
    account = shared_home.owner_of(home)
    with accounts.acting_as(account.pw_uid, account.pw_gid):
        options = StackOptions.saved(home) or StackOptions()
        theirs = replace(settings, home=home.path, url=options.url)
        return _daemons(theirs, url)


def _daemons(settings: Settings, url: str) -> dict[str, Any]:
    stack = Stack(settings, note)
    options = StackOptions.saved(stack.home)
    pids = stack.pids()
    if not options or not pids or settings.url not in (options.url, stack.home.redis_url):
        return {}
    processes = [{"role": role, "pid": pid} for role, pid in pids.items()]
    if host := stack.host(options):
        processes += [
            {"role": "worker", "pid": p} for q, p in host.processes.items() if q != "agent"
        ]
    return {
        "url": url,
        "api_url": stack.home.api_url,
        "flower_url": stack.flower_url(),
        "processes": processes,
    }


@click.command()
@json_option
@url_option
def workers(as_json: bool) -> None:
    """List the hosts.

    \b
    Example:
      vramq workers
    """
    service = current_service()
    listing = cluster_views.workers(service.hosts(), service.now())
    if as_json:
        print_json(listing)
        return
    rows = [
        [
            host["worker_id"],
            host["status"],
            f"{host['gpu_count']}{'*' if host['simulated'] else ''}",
            f"{host['gpu_memory_used'] / GIB:.0f}/{host['gpu_memory_total'] / GIB:.0f}G",
            f"{host['active_jobs']}/{host['max_concurrent_jobs']}",
            f"{host['cpu_percent']:.0f}%",
            f"{host['memory_percent']:.0f}%",
            host["reason"]
            or host["worker_metadata"].get("note")
            or " ".join(f"{key}={value}" for key, value in host["capabilities"].items()),
        ]
        for host in listing["workers"]
    ]
    if not rows:
        print(NO_HOSTS)
        return
    has_simulated = any(host["simulated"] for host in listing["workers"])
    caption = job_views.SIMULATED_NOTE if has_simulated else ""
    print_table(["HOST", "STATUS", "GPUS", "VRAM", "JOBS", "CPU", "RAM", "NOTE"], rows, caption)


@click.command()
@click.option("--links", is_flag=True, help="Show how each host's cards are connected.")
@json_option
@url_option
def gpus(links: bool, as_json: bool) -> None:
    """List the cards, with their VRAM: booked by jobs, used outside the queue, and free.

    \b
    Example:
      vramq gpus
    """
    service = current_service()
    hosts, now = service.hosts(), service.now()
    cards = cluster_views.gpus(hosts, now)
    if as_json:
        print_json(cards)
        return
    note_by_host = {host.name: host.inventory.metadata.get("note") for host in hosts}
    notes = [f"{name}: {text}" for name, text in note_by_host.items() if text]
    if not cards:
        notes.append(f"No GPUs on {count(len(hosts), 'host')}. Try `vramq up --fake-gpus 2x24G`.")
        print(*map(printable, notes), sep="\n")
        return
    if links:
        _print_links(hosts)
        return
    marks = [
        cluster_views.reserved_mark(host, card, now)
        for host in hosts
        for card in host.inventory.cards
    ]
    rows = [
        [
            f"{card['host']}:{card['index']}",
            card["model"],
            *(
                f"{card[f'{part}_mb'] / GIB:.1f}G"
                for part in ("capacity", "booked", "outside", "free")
            ),
            *(
                None if percent is None else f"{percent}%"
                for percent in (card["busy_percent"], card["load_percent"])
            ),
            _card_note(card, mark),
        ]
        for card, mark in zip(cards, marks, strict=True)
    ]
    print_table(["GPU", "MODEL", "SIZE", "BOOKED", "OUTSIDE", "FREE", "BUSY", "LOAD", "NOTE"], rows)
    for card in cards:
        for outsider in map(Outsider.model_validate, card["outsiders"]):
            size = format_size(outsider.vram_mb)
            print(f"{card['host']}:{card['index']} has {size} outside: {outsider.describe()}")
        if (
            card["jobs"]
            and card["busy_percent"] is not None
            and card["busy_percent"] < _IDLE_PERCENT
        ):
            jobs = ", ".join(f"job {job['id']} of {job['owner']}" for job in card["jobs"])
            print(printable(f"{card['host']}:{card['index']} is booked but idle: {jobs}"))
        # A table may cut a long note, and the end of a fault's text says what to do.
        if ". " in (card["problem"] or ""):
            print(printable(f"{card['host']}:{card['index']}: {card['problem']}."))
    for text in [*cluster_views.reserved_lines(hosts, now), *notes]:
        print(printable(text))


def _card_note(card: dict[str, Any], reserved: str | None) -> str:
    problem = (card["problem"] or "").partition(". ")[0]
    notes = {
        problem: problem,
        reserved or "": reserved,
        "released": card["released"],
        f"{format_size(card['excess_mb'])} over": card["excess_mb"],
        f"MIG instance of gpu{card['mig_parent']}": card["mig_parent"] is not None,
    }
    return "; ".join(text for text, applies in notes.items() if applies)


def _print_links(hosts: list[Host]) -> None:
    linked = [host for host in hosts if host.inventory.links]
    for host in linked:
        cards = [card for card in host.inventory.cards if not card.is_mig]
        labels = [cluster_views.links(host, card) for card in cards]
        rows = [
            [f"{host.name}:{card.index}", *(own.get(str(other.index)) for other in cards)]
            for card, own in zip(cards, labels, strict=True)
        ]
        print_wide_table(["GPU", *(str(card.index) for card in cards)], rows)
    print(LEGEND if linked else "No host has reported links between its cards.")


@click.command()
@click.argument("place", metavar="HOST[:GPU]", shell_complete=completion.hosts)
@click.option("--reason", metavar="TEXT", help="Shown in `workers` and `gpus`.")
@acting_options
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
    say(f"{place} takes no new jobs. {running if booked else 'It is idle.'}")
    is_released = not booked and _say_if_released(service, host, card)
    answer(_place(host, card) | {"idle": not booked, "released": is_released})


def _place(host: Host, card: Card | None) -> dict[str, object]:
    return {"host": host.name, "gpu": card and card.index}


def _say_if_released(service: Service, host: Host, card: Card | None) -> bool:
    cards = [each for each in ([card] if card else host.inventory.cards) if not each.simulated]
    if not cards or host.status == "offline":
        return False
    siblings = [
        each for each in host.inventory.cards if card and card.is_mig and each.parent == card.parent
    ]
    if card and any(not host.drain_reason(each) for each in siblings if each != card):
        say(f"To reset or partition its device, drain all of gpu{card.parent}'s instances.")
    elif _await_release(service, host, cards):
        say("vramq has let go of it, so it can be reset.")
        return True
    else:
        say("vramq has not let go of it yet. When it has, `vramq gpus` says `released`.")
    return False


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
@acting_options
def resume(place: str) -> None:
    """Let a drained card, or a host and all its cards, take jobs again.

    \b
    Example:
      vramq resume lab-a
    """
    host, card = current_service().resume(place)
    if card and host.drain_reason(None):
        lines = [f"{place} is resumed, but its host is still drained: vramq resume {host.name}"]
    elif card and (problem := host.card_reading(card).problem):
        lines = [f"{place} is resumed, and takes jobs once this has passed: {problem}."]
    else:
        lines = [f"{place} takes jobs again."]
    for each in [] if card else host.inventory.cards:
        if fault := host.driver_faults.get(each.uuid):
            lines.append(f"{host.name}:{each.index} stays out: {fault}.")
    answer(_place(host, card) | {"remarks": lines}, *lines)


@click.command("give-up")
@click.argument("name", metavar="HOST", shell_complete=completion.hosts)
@acting_options
def give_up(name: str) -> None:
    """Count the jobs of a stopped or silent host as lost, since it is not coming back.

    If they do still run there, second copies may start.

    \b
    Example:
      vramq give-up lab-b
    """
    lost = current_service().give_up(name)
    answer({"host": name, "lost": lost}, f"{name} is offline, with {count(lost, 'job')} lost.")


@click.command("remove-host")
@click.argument("name", metavar="HOST", shell_complete=completion.hosts)
@yes_option
@acting_options
def remove_host(name: str, yes: bool) -> None:
    """Remove a stopped or silent host from the queue, with its drains and reservations.

    Its jobs count as lost. `vramq usage` still has what it has run.

    \b
    Example:
      vramq remove-host lab-b
    """
    service = current_service()
    host = next((each for each in service.hosts() if each.name == name), None)
    if host and host.status == "active":
        raise InputError(f"{name} is live. Run `vramq down` there first.")
    if host and not yes:
        jobs = count(len({each.job for each in host.running}), "job")
        confirm(
            f"This removes {name}, with {count(len(host.drained), 'drain')} and "
            f"{count(len(host.reserved), 'reservation')}. {jobs} there will count as lost."
        )
    lost = service.remove_host(name)
    waiting = service.list_jobs(JobFilter(states=["queued"])).jobs
    pinned = [job.id for job in waiting if job.shape.request.host == name]
    lines = [f"{name} is removed, with {count(lost, 'job')} lost."]
    if pinned:
        lines += [
            f"Job {id_ranges(pinned)} can run only there. Free it: vramq update ID --host any"
        ]
    answer({"host": name, "lost": lost, "pinned": pinned}, *lines)
