"""Reads the state of the cluster, takes hosts and cards out or back in, and reserves cards."""

import json
from datetime import datetime, timedelta
from typing import NamedTuple

from vramq.broker.config.validation import label
from vramq.broker.errors import InputError
from vramq.broker.host import accounts
from vramq.broker.model.cluster_state import ClusterState
from vramq.broker.model.constants import DAY_MS
from vramq.broker.model.hosts import Card, Host, OwnerReservation
from vramq.broker.model.jobs import JobRecord, moment
from vramq.broker.model.states import ACTIVE_STATES
from vramq.broker.store import Store
from vramq.broker.store.leader import leader_version, settings_mismatch
from vramq.broker.store.server_checks import check_rights, durability_warnings
from vramq.broker.text import printable, quoted
from vramq.scheduler import explanations, planner
from vramq.scheduler.explanations import QueueEntry
from vramq.scheduler.queue_pass import Plan
from vramq.service import selection
from vramq.service.models import (
    ClusterStatus,
    Metrics,
    Overview,
    Principal,
    Reserved,
    SetupWarnings,
)

QUEUE_PAGE_SIZE = 50
_MOST_OWN = 10
_MOST_BLOCKED = 20
# Jobs that wait for something other than room have no index, so both ends of the queue are read.
_SEARCHED_FOR_BLOCKED = 100
When = datetime | timedelta
"""A time, or a delay from now."""

# Lua keeps 14 digits of a time in milliseconds.
_FURTHEST_MS = 3650 * DAY_MS


class Target(NamedTuple):
    host: Host
    card: Card | None
    """The card, or None for the whole host."""


def status(store: Store, hosts: list[Host]) -> ClusterStatus:
    return ClusterStatus(
        now=store.connection.now(),
        hosts=hosts,
        counts=store.jobs.counts(),
        scheduler_version=leader_version(store.connection),
        internal_errors=store.internal_errors.recent(),
        deadline_hit_rate=store.jobs.deadline_hit_rate(),
    )


def overview(store: Store, principal: Principal, skip: int) -> Overview:
    if skip < 0:
        raise InputError(f"skip: {skip} is negative. Give a number of jobs.")
    cluster = store.cluster_state.current(with_later=True)
    current = status(store, list(cluster.hosts))
    queued = current.counts["queued"]
    if skip >= queued:
        skip = max(0, queued - 1) // QUEUE_PAGE_SIZE * QUEUE_PAGE_SIZE
    plan = planner.plan(cluster)
    entries = explanations.queue_head(cluster, plan, QUEUE_PAGE_SIZE, skip)
    own_sets = [each for each in cluster.ready_sets if each.shape.owner == principal.name]
    own = explanations.queue_head(cluster, plan, _MOST_OWN, owner=principal.name)
    blocked = []
    if queued > cluster.ready_count:
        jobs = store.jobs.find(store.jobs.ends_of_queue(_SEARCHED_FOR_BLOCKED))
        blocked = [job for job in jobs if job.state == "queued" and not job.is_ready]
    heads = {head.id for each in own_sets for head in each.heads} - {each.job for each in own}
    far_back = store.jobs.find(sorted(heads)[: max(0, _MOST_OWN - len(own))])
    own_blocked = [job for job in blocked if job.owner == principal.name][:_MOST_OWN]
    jobs = store.jobs.find(store.jobs.in_states(ACTIVE_STATES))
    return Overview(
        status=current,
        active=[job for job in jobs if job.state in ACTIVE_STATES and job.attempts],
        ready=_with_records(store, entries),
        blocked=blocked[:_MOST_BLOCKED],
        ready_count=cluster.ready_count,
        own=_with_records(store, own),
        skip=skip,
        unordered=_unordered(store, cluster, plan, entries, skip, queued),
        own_unordered=[job for job in (*far_back, *own_blocked) if job.state == "queued"],
    )


def _unordered(
    store: Store,
    cluster: ClusterState,
    plan: Plan,
    entries: list[QueueEntry],
    skip: int,
    queued: int,
) -> list[JobRecord]:
    """Returns the jobs that fill the page once the planner's order has ended."""
    room = min(QUEUE_PAGE_SIZE, queued - skip) - sum(bool(each.position) for each in entries)
    if room <= 0:
        return []
    ordered = explanations.ordered_ids(cluster, plan)
    ids = store.jobs.queued_except(ordered, max(0, skip - len(ordered)), room)
    shown = {each.job for each in entries}
    return [job for job in store.jobs.find(ids) if job.state == "queued" and job.id not in shown]


def _with_records(store: Store, entries: list[QueueEntry]) -> list[tuple[JobRecord, QueueEntry]]:
    by_job = {entry.job: entry for entry in entries}
    return [(job, by_job[job.id]) for job in store.jobs.find([*by_job]) if job.is_ready]


def metrics(store: Store) -> Metrics:
    current = status(store, store.hosts.all())
    return Metrics(store.cluster_state.levels(), current, store.counters.current())


def setup_warnings(store: Store) -> SetupWarnings:
    policy = store.cluster_state.policy()
    # In personal mode, an owner needs no account.
    capped = json.loads(policy.owner_caps or "{}") if store.mode.is_shared() else ()
    unknown = [
        f"`{key}` names {quoted(name)}, which is no account or group on this host. Correct it."
        for key, names in {"admins": policy.admins.split(","), "owner_caps": capped}.items()
        for name in names
        if name and not accounts.exists(name)
    ]
    about_settings = settings_mismatch(store.connection) + unknown
    return SetupWarnings(durability_warnings(store.connection), about_settings)


def check_redis(store: Store) -> str:
    version = str(store.connection.command("INFO")["redis_version"])
    store.connection.script("probe_write")
    check_rights(store.connection)
    return version


def drain(store: Store, principal: Principal, where: str, reason: str | None) -> Target:
    host, card = target = _target(store, where)
    why = f"drained by {principal.name}" + (f": {printable(reason, 200)}" if reason else "")
    store.hosts.drain(host.name, card, why)
    store.audit.record(principal.name, f"drained {where}" + (f": {reason}" if reason else ""))
    return target


def resume(store: Store, principal: Principal, where: str) -> Target:
    host, card = target = _target(store, where)
    store.hosts.resume(host.name, card)
    store.audit.record(principal.name, f"resumed {where}")
    return target


def give_up(store: Store, principal: Principal, name: str, *, remove: bool = False) -> int:
    host, card = _target(store, name)
    if card:
        verb = "removed" if remove else "given up"
        raise InputError(f"Only a whole host can be {verb}. For a card: vramq drain {name}")
    members = store.hosts.give_up(host.name, remove=remove)
    if members is None:
        fix = "Run `vramq down` there first" if remove else "Drain it, or stop its worker first"
        raise InputError(f"{name} is live. {fix}.")
    store.audit.record(principal.name, f"{'removed the host' if remove else 'gave up'} {name}")
    return members


def _target(store: Store, where: str) -> Target:
    host, cards = selection.select_cards(store, where)
    if len(cards) > 1:
        raise InputError(f"{quoted(where)} is several cards. Name one, or the whole host.")
    return Target(host, cards[0] if cards else None)


def reserve(
    store: Store, principal: Principal, where: str, owner: str, until: When, begin: When | None
) -> Reserved:
    is_group = owner.startswith("@")
    members = accounts.members_of(owner, store.jobs.owner_names()) if is_group else []
    if members is None:
        raise InputError(f"This host has no group named {quoted(owner[1:])}. Check --for.")
    if principal.is_verified and not (is_group or accounts.find(owner)):
        raise InputError(f"This host has no account named {quoted(owner)}. Check --for.")
    host, cards = selection.select_cards(store, where)
    if not host.inventory.cards:
        raise InputError(f"{host.name} has no GPU to reserve. `vramq gpus` lists the cards.")
    now = store.connection.now()
    begin_at, until_at = max(now, as_ms(begin or timedelta(), now)), as_ms(until, now)
    if not begin_at < until_at <= now + _FURTHEST_MS:
        raise InputError("--until must come after --begin and after now, and within ten years.")
    wanted = OwnerReservation(
        owner=label(owner),
        members=members,
        cards=[card.uuid for card in cards or host.inventory.cards],
        begin_at=begin_at,
        until_at=until_at,
        made_by=principal.name,
    )
    id, is_made = store.hosts.reserve(host.name, wanted)
    if not is_made:
        raise InputError(
            f"Reservation {id} has some of those cards at that time. See `vramq reservations`."
        )
    period = " until ".join(f"{moment(at):%Y-%m-%d %H:%M} UTC" for at in (begin_at, until_at))
    store.audit.record(principal.name, f"made reservation {id}: {where} for {owner}, {period}")
    return _describe(host, wanted.model_copy(update={"id": id}), now)


def current_reservations(store: Store) -> list[Reserved]:
    now = store.connection.now()
    found = [
        _describe(host, reservation, now)
        for host in store.hosts.all()
        for reservation in host.reserved
        if reservation.until_at > now
    ]
    return sorted(found, key=lambda each: each.reservation.id)


def unreserve(store: Store, principal: Principal, id: int) -> None:
    found = next((each for each in current_reservations(store) if each.reservation.id == id), None)
    if found is None:
        raise InputError(f"There is no reservation {id}. `vramq reservations` lists them.")
    store.hosts.unreserve(found.host, id)
    store.audit.record(principal.name, f"ended reservation {id}, for {found.reservation.owner}")


def _describe(host: Host, reservation: OwnerReservation, now: int) -> Reserved:
    gpus = [card.index for card in host.inventory.cards if card.uuid in reservation.cards]
    in_the_way = {
        each.job
        for each in host.running
        if reservation.excludes(each.owner, now / 1000, each.ends_by)
        and not each.amounts.keys().isdisjoint(reservation.cards)
    }
    return Reserved(reservation, host.name, gpus, sorted(in_the_way))


def as_ms(when: When, now: int) -> int:
    if isinstance(when, datetime):
        return round(1000 * when.timestamp())
    return now + round(1000 * when.total_seconds())
