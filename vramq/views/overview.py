"""The cluster at one moment, as the GPUs page and `top` show it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from broker import fit
from broker.hosts import Card, Host
from broker.jobs import ACTIVE_STATES, JobRecord, State
from broker.store import Store
from broker.store.leader import leader_version
from broker.units import GIB
from scheduler import lineup
from scheduler.explaining import NO_HOSTS
from vramq.views import cluster_views

_MOST_READY = 50
_MOST_BLOCKED = 20
# Jobs that wait for something other than room have no index, so both ends of the queue are read.
_SEARCHED_FOR_BLOCKED = 100


class Slice(NamedTuple):
    """A part of a card's VRAM."""

    kind: str
    """job, excess, outside or free."""
    vram_mb: int
    job: int | None = None


class Waiting(NamedTuple):
    job: JobRecord
    reason: str
    follows: bool = False


@dataclass(frozen=True)
class Overview:
    now: int
    hosts: list[Host]
    counts: dict[State, int]
    totals: dict[str, Any]
    active: dict[int, JobRecord]
    queue: list[Waiting]
    """Its head, in the planner's order; then jobs that wait for something other than room."""
    alarm: str | None
    """Why no job can start, or else the latest fault."""


def current(store: Store) -> Overview:
    situation, counts = store.situations.current(), store.jobs.counts()
    now, hosts = round(situation.now * 1000), list(situation.hosts)
    turns = {turn.job: turn for turn in lineup.first_turns(situation, _MOST_READY)}
    queue = [
        Waiting(job, _with_followers(turns[job.id]), turns[job.id].follows)
        for job in store.jobs.find([*turns])
        if job.is_ready
    ]
    if counts["queued"] > sum(ready.size for ready in situation.ready_sets):
        queue += _blocked(store)
    alarm = next(iter(store.faults.recent()), None) if hosts else NO_HOSTS
    if not leader_version(store.connection):
        alarm = "No scheduler is running, so no job will start. Run `vramq up`."
    active = store.jobs.find(store.jobs.in_states(ACTIVE_STATES))
    return Overview(
        now=now,
        hosts=hosts,
        counts=counts,
        totals=cluster_views.totals(hosts, counts, now),
        active={job.id: job for job in active if job.state in ACTIVE_STATES and job.attempts},
        queue=queue,
        alarm=alarm,
    )


def slices(host: Host, card: Card) -> list[Slice]:
    """They add up to the card, or to more when it is overrun."""
    reading = host.card_reading(card)
    jobs = sorted((each.job, each.amounts.get(card.uuid, 0)) for each in host.running)
    parts = [
        *(Slice("job", vram_mb, job) for job, vram_mb in jobs),
        Slice("excess", reading.excess_mb),
        Slice("outside", reading.outside_mb),
        Slice("free", fit.free_mb(host, card)),
    ]
    return [part for part in parts if part.vram_mb]


def in_gib(vram_mb: float) -> str:
    return f"{vram_mb / GIB:,.1f}"


def _with_followers(turn: lineup.Turn) -> str:
    return turn.reason + f" {turn.followers:,} more like it follow." * bool(turn.followers)


def _blocked(store: Store) -> list[Waiting]:
    jobs = store.jobs.find(store.jobs.ends_of_queue(_SEARCHED_FOR_BLOCKED))
    blocked = [job for job in jobs if job.state == "queued" and not job.is_ready]
    return [Waiting(job, _sentence(job.info().reason or "")) for job in blocked[:_MOST_BLOCKED]]


def _sentence(reason: str) -> str:
    return f"{reason[:1].upper()}{reason[1:]}."
