"""Describes hosts, cards and cluster totals, as JSON and in words."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from vramq.broker.model import fit
from vramq.broker.model.hosts import Card, Host, OwnerReservation, Status
from vramq.broker.model.jobs import JobRecord, local_moment, moment
from vramq.broker.model.states import FINAL_STATES
from vramq.broker.text import count
from vramq.scheduler import sharing
from vramq.service.models import ClusterStatus
from vramq.views.job_views import iso_time


def health(host: Host) -> tuple[Status, str | None]:
    """Returns a status and its reason. A bad card degrades a host, but other cards take jobs."""
    cards = {card.index: host.card_problem(card) for card in host.inventory.cards}
    bad = [f"gpu{index}: {problem}" for index, problem in cards.items() if problem]
    problems = "; ".join(host.inventory.broken + bad)
    if host.status != "active":
        return host.status, host.reason
    if problems:
        return "degraded", problems
    if fit.ram_is_full(host.reading):
        return "degraded", f"RAM is over {fit.FULL_RAM_PERCENT}% full"
    drains = {card.index: host.drain_reason(card) for card in host.inventory.cards}
    drained = [f"gpu{index} {reason}" for index, reason in drains.items() if reason]
    return "active", host.drain_reason(None) or "; ".join(drained) or None


def worker(host: Host, now: int) -> dict[str, Any]:
    inventory = host.inventory
    condition, reason = health(host)
    busy = [host.card_reading(card).busy_percent for card in inventory.cards]
    measured = [percent for percent in busy if percent is not None]
    jobs = host.booked.get("jobs", 0)
    return {
        "worker_id": host.name,
        "hostname": inventory.hostname,
        "status": condition,
        "reason": reason,
        "drained": bool(host.drain_reason(None)),
        "simulated": any(card.simulated for card in inventory.cards),
        "gpu_count": len(inventory.cards),
        "gpu_memory_total": sum(card.capacity_mb for card in inventory.cards),
        "gpu_memory_used": sum(map(host.used_mb, inventory.cards)),
        "gpu_usage_percent": round(fmean(measured or [0]), 1),
        "active_jobs": jobs,
        "max_concurrent_jobs": inventory.max_jobs,
        "load_factor": round(jobs / inventory.max_jobs, 4),
        "capabilities": inventory.capabilities,
        "models": list(host.models),
        "worker_metadata": inventory.metadata,
        "cpu_percent": host.reading.cpu_percent,
        "memory_percent": host.reading.memory_percent,
        "last_heartbeat": _iso(host.last_heartbeat) if host.last_heartbeat else None,
        "registered_at": _iso(host.registered_at),
        "uptime_seconds": 0 if condition == "offline" else (now - host.registered_at) / 1000,
    }


def workers(hosts: Sequence[Host], now: int) -> dict[str, Any]:
    rows = [worker(host, now) for host in hosts]
    statuses = Counter(row["status"] for row in rows)
    counts = {"total": len(rows), "active": statuses["active"], "offline": statuses["offline"]}
    return counts | {"workers": rows}


def gpu(host: Host, card: Card) -> dict[str, Any]:
    reading = host.card_reading(card)
    absent = None if host.status == "active" else f"host {host.status}"
    return {
        "host": host.name,
        "index": card.index,
        "uuid": card.uuid,
        "model": card.model,
        "simulated": card.simulated,
        "mig_parent": card.parent,
        "links": links(host, card),
        "capacity_mb": card.capacity_mb,
        "booked_mb": host.booked_mb(card),
        "used_mb": host.used_mb(card),
        "outside_mb": reading.outside_mb,
        "free_mb": fit.free_mb(host, card),
        "busy_percent": reading.busy_percent,
        "load_percent": _load(host, card),
        "jobs": [
            {"id": each.job, "owner": each.owner}
            for each in host.running
            if card.uuid in each.amounts
        ],
        "outsiders": [outsider.model_dump() for outsider in reading.outsiders],
        "excess_mb": reading.excess_mb,
        "released": reading.is_released,
        "problem": host.card_problem(card)
        or host.drain_reason(card)
        or host.drain_reason(None)
        or absent,
    }


def _load(host: Host, card: Card) -> int | None:
    if host.card_reading(card).busy_percent is None:
        return None
    return sharing.load(host, card, (each for each in host.running if card.uuid in each.amounts))


def links(host: Host, card: Card) -> dict[str, str]:
    """Returns the label of the card's link to each other card, by that card's index."""
    return {
        str(link.second if link.first == card.index else link.first): link.label
        for link in host.inventory.links
        if card.index in (link.first, link.second)
    }


def reservations(host: Host, card: Card, now: int) -> list[OwnerReservation]:
    """Returns the card's reservations that have not ended, the earliest first."""
    found = (kept for kept in host.reserved if card.uuid in kept.cards and kept.until_at > now)
    return sorted(found, key=lambda kept: kept.begin_at)


def reserved_note(host: Host, card: Card, now: int) -> str | None:
    """Says for whom the card is kept, now or next, and for how long."""
    found = reservations(host, card, now)
    if not found:
        return None
    kept, *later = found
    begin, until = (f"{local_moment(at):%Y-%m-%d %H:%M}" for at in (kept.begin_at, kept.until_at))
    period = f"from {begin} until {until}" if kept.begin_at > now else f"until {until}"
    more = f", with {count(len(later), 'more reservation')} after that" if later else ""
    return f"reserved for {kept.owner} {period}{more}"


def is_reserved(host: Host, card: Card, now: int) -> bool:
    return any(kept.begin_at <= now for kept in reservations(host, card, now))


def reserved_mark(host: Host, card: Card, now: int) -> str | None:
    """Returns a mark that fits in a table's cell, where the whole note would be cut."""
    if is_reserved(host, card, now):
        return "reserved"
    return "reserved later" if reservations(host, card, now) else None


def reserved_lines(hosts: Sequence[Host], now: int) -> Iterator[str]:
    """Yields the cards' notes. Cards of one host share a line if their notes are the same."""
    for host in hosts:
        cards_by_note = defaultdict(list)
        for card in host.inventory.cards:
            if note := reserved_note(host, card, now):
                cards_by_note[note].append(str(card.index))
        for note, indexes in cards_by_note.items():
            yield f"{host.name}:{','.join(indexes)} is {note}"


def gpus(hosts: Sequence[Host], now: int) -> list[dict[str, Any]]:
    return [
        gpu(host, card) | _reserved(host, card, now)
        for host in hosts
        for card in host.inventory.cards
    ]


def _reserved(host: Host, card: Card, now: int) -> dict[str, Any]:
    return {
        "reserved": is_reserved(host, card, now),
        "reservations": [
            {
                "id": kept.id,
                "owner": kept.owner,
                "begin": iso_time(kept.begin_at),
                "until": iso_time(kept.until_at),
            }
            for kept in reservations(host, card, now)
        ],
    }


def status(cluster: ClusterStatus, at_risk: Sequence[JobRecord]) -> dict[str, Any]:
    return totals(cluster) | {
        "deadline_hit_rate": cluster.deadline_hit_rate,
        "deadlines_at_risk": [job.id for job in at_risk],
        "faults": cluster.internal_errors,
        "scheduler_running": bool(cluster.scheduler_version),
    }


def totals(cluster: ClusterStatus) -> dict[str, Any]:
    """Returns the cluster's totals. Those for cards and load leave out offline hosts."""
    rows = [worker(host, cluster.now) for host in cluster.hosts]
    jobs = cluster.counts
    statuses = Counter(row["status"] for row in rows)
    present = [row for row in rows if row["status"] != "offline"]
    ended = sum(jobs[state] for state in FINAL_STATES)
    return {
        "total_workers": len(rows),
        "active_workers": statuses["active"],
        "degraded_workers": statuses["degraded"],
        "offline_workers": statuses["offline"],
        "total_gpus": sum(row["gpu_count"] for row in present),
        "simulated_gpus": sum(row["gpu_count"] for row in present if row["simulated"]),
        "total_gpu_memory_mb": sum(row["gpu_memory_total"] for row in present),
        "used_gpu_memory_mb": sum(row["gpu_memory_used"] for row in present),
        "total_active_jobs": jobs["starting"] + jobs["running"] + jobs["stopping"],
        "average_load_factor": round(fmean([row["load_factor"] for row in present] or [0]), 4),
        "queue_length": jobs["queued"],
        "completion_rate": jobs["complete"] / ended if ended else None,
    }


def _iso(ms: int) -> str:
    return moment(ms).isoformat().replace("+00:00", "Z")
