"""The commands that report on the cluster: `status`, `workers` and `gpus`."""

import os
from dataclasses import replace
from typing import Any

import click

from vramq.broker import accounts
from vramq.broker.hosts import Host, Outsider
from vramq.broker.links import LEGEND
from vramq.broker.settings import Settings
from vramq.broker.states import tally
from vramq.broker.text import count, printable, without_password
from vramq.broker.units import GIB, format_size
from vramq.commands.context import current_service, current_settings
from vramq.commands.options import json_option, url_option
from vramq.commands.output import (
    note,
    print_fields,
    print_json,
    print_table,
    print_wide_table,
    url_to_show,
)
from vramq.service import Service
from vramq.stack import shared_home
from vramq.stack.control import Stack
from vramq.stack.options import StackOptions
from vramq.views import cluster_views, job_views
from vramq.views.reasons import NO_HOSTS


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
            "Faults": " ".join(totals["faults"]) or None,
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
    hosts = current_service().hosts()
    cards = cluster_views.gpus(hosts)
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
    rows = [
        [
            f"{card['host']}:{card['index']}",
            card["model"],
            *(
                f"{card[f'{part}_mb'] / GIB:.1f}G"
                for part in ("capacity", "booked", "outside", "free")
            ),
            None if card["busy_percent"] is None else f"{card['busy_percent']}%",
            _card_note(card),
        ]
        for card in cards
    ]
    print_table(["GPU", "MODEL", "SIZE", "BOOKED", "OUTSIDE", "FREE", "BUSY", "NOTE"], rows)
    for card in cards:
        for outsider in map(Outsider.model_validate, card["outsiders"]):
            size = format_size(outsider.vram_mb)
            print(f"{card['host']}:{card['index']} has {size} outside: {outsider.describe()}")
        # A table may cut a long note, and the end of a fault's text says what to do.
        if ". " in (card["problem"] or ""):
            print(printable(f"{card['host']}:{card['index']}: {card['problem']}."))
    for text in notes:
        print(printable(text))


def _card_note(card: dict[str, Any]) -> str:
    problem = (card["problem"] or "").partition(". ")[0]
    notes = {
        problem: problem,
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
