"""Finds out why jobs wait, by running the planner and looking at what stood in their way."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from vramq.broker.model import fit
from vramq.broker.model.cluster_state import ClusterState, QueuePosition, ReadySet
from vramq.broker.model.hosts import Card, Host, OwnerReservation
from vramq.broker.model.specs import Request
from vramq.broker.text import summary
from vramq.scheduler import forecast, planner, reasons, start_order
from vramq.scheduler.forecast import Start
from vramq.scheduler.placement import members_for
from vramq.scheduler.queue_order import Ranker
from vramq.scheduler.queue_pass import Plan
from vramq.scheduler.reasons import Reason
from vramq.scheduler.reservations import find_opening


class Explanation(NamedTuple):
    request: Request
    reasons: list[Reason]
    """The reasons that concern the job and the queue."""
    obstacles: list[Reason]
    """The reasons that concern hosts and cards."""
    feasible: list[str]
    """The cards that could hold the job, each as HOST:GPU."""
    suggested: list[str]
    start: Start | None


class QueueEntry(NamedTuple):
    job: int
    reasons: list[Reason]
    """The main reasons why the job waits."""
    followers: int
    """The number of like jobs behind this one that are not listed."""
    position: int | None = None
    """Its place in the queue, from 1, or None if the planner skips it."""


def explain(cluster: ClusterState, job: int, ready: ReadySet, ahead: int) -> Explanation:
    """Explains why a job waits. `ready` is its ready set, in which `ahead` jobs come before it."""
    try:
        return _explain(cluster, job, ready, ahead)
    except Exception as error:
        return Explanation(ready.shape.request, [_failure(error)], [], [], [], None)


def queue_head(
    cluster: ClusterState, plan: Plan, most: int, skip: int = 0, owner: str | None = None
) -> list[QueueEntry]:
    """Returns the first waiting jobs after `skip`, in the planner's order: all, or one owner's."""
    placed = {placement.job for placement in plan.placements}
    roomiest = sorted(cluster.hosts, key=lambda host: (host.takes_jobs, fit.rooms(host)))[::-1]
    entries = [
        QueueEntry(ready.heads[0].id, [_failure(plan.errors[ready.id])], ready.size - 1)
        for ready in cluster.ready_sets
        if ready.id in plan.errors and not skip and owner in (None, ready.shape.owner)
    ]
    cluster = plan.without_errors(cluster)
    wanted = (
        (position, each)
        for position, each in enumerate(start_order.in_order(cluster, len(placed)), 1)
        if each.is_known and owner in (None, each.ready.shape.owner)
    )
    size = sum(ready.size for ready in cluster.ready_sets if owner in (None, ready.shape.owner))
    listed = list(itertools.islice(wanted, skip, min(skip + most, size)))
    last_of_set = {each.ready.id: each.ahead for _, each in listed}
    for position, (ready, ahead, head) in listed:
        job = head.id
        first_left = next((each.id for each in ready.heads if each.id not in placed), job)
        found: list[Reason]
        if job in placed:
            found = [reasons.NextToStart()]
        elif job != first_left:
            found = [reasons.BehindLikeJob(job=first_left)]
        else:
            try:
                found = _main_reasons(cluster, plan, roomiest, ready, job)
            except Exception as error:
                found = [_failure(error)]
        followers = ready.size - ahead - 1 if last_of_set[ready.id] == ahead else 0
        entries.append(QueueEntry(job, found, followers, position))
    return entries


def ordered_ids(cluster: ClusterState, plan: Plan) -> set[int]:
    """Returns the jobs that have a position on some page of `queue_head`."""
    order = start_order.in_order(plan.without_errors(cluster), len(plan.placements))
    return {each.head.id for each in order if each.is_known}


def obstacles(
    request: Request, host: Host, closed: Mapping[str, OwnerReservation] | None = None
) -> list[Reason]:
    """Tells what is in the way on a host that could run the request if it were idle.

    `closed` holds the reservations for other owners that the request avoids, by card UUID.
    """
    closed = closed or {}
    found = list(_host_obstacles(request, host))
    cards = fit.suitable_cards(request, host.inventory.cards) if request.gpus else []
    roomy = [card for card in cards if fit.card_has_room(request, host, card)]
    full = [card for card in cards if card not in roomy]
    if request.shard_layers:
        found += [*_reserved_cards(host, closed), *(_card_obstacle(host, card) for card in full)]
    elif not fit.card_groups(request, roomy):
        found += _reserved_cards(host, closed)
        full.sort(key=lambda card: -fit.free_mb(host, card))
        found += [_card_obstacle(host, card) for card in full]
        has_sibling = bool(request.one_per_card)
        found += [
            reasons.CardAvoided(host=host.name, index=card.index, has_sibling=has_sibling)
            for card in host.inventory.cards
            if card.uuid in (request.avoid or ()) and card.uuid not in closed
        ]
    elif request.exclusive:
        found += _reserved_cards(host, closed)
    return found


def _reserved_cards(host: Host, closed: Mapping[str, OwnerReservation]) -> Iterator[Reason]:
    for reservation in host.reserved:
        gpus = [card.index for card in host.inventory.cards if closed.get(card.uuid) == reservation]
        if gpus:
            yield reasons.ReservedForOwner(host=host.name, gpus=gpus, reservation=reservation)


def _failure(error: Exception) -> Reason:
    return reasons.PlanningFailed(error=summary(error))


def _explain(cluster: ClusterState, job: int, ready: ReadySet, ahead: int) -> Explanation:
    request = ready.request(cluster.hosts)
    found = Explanation(request, [], [], [], [], None)
    if request.auto and not request.vram_mb:
        found.reasons.append(reasons.Unmeasured())
    if never := _why_never(cluster, ready):
        found.reasons.append(never)
        return found

    request, closed = cluster.request(ready), cluster.closed_to(ready)
    plan = planner.plan(cluster)
    if ready.id in plan.errors:
        raise plan.errors[ready.id]
    cluster = plan.without_errors(cluster)
    found.reasons.extend(_place_in_queue(cluster, plan, ready, ahead))
    found.reasons.extend(_decisions(plan, job, ready))
    binding = plan.ledger.binding(job, Ranker(cluster).priority(ready), request.time_s)
    for host in cluster.hosts:
        if fit.why_no_member(request, [host.inventory]):
            continue
        cards = fit.usable_cards(request, host) if request.gpus else []
        found.feasible.extend(f"{host.name}:{card.index}" for card in cards)
        found.obstacles.extend(
            obstacles(request, host, closed)
            or _kept_off(plan, binding, ready, host)
            or [reasons.HasRoom(host=host.name)]
        )
    position = QueuePosition(ready.id, ahead)
    outlook = forecast.outlook_for(cluster, [position])
    if outlook.is_too_late(position):
        found.reasons.append(reasons.DeadlineComesFirst())
        return found
    start = outlook.starts.get(position)
    if start and start.victims and start.at > cluster.now:
        found.reasons.append(reasons.PreemptsLater(jobs=[*start.victims]))
    members = start.placement.members if start else []
    if not start:
        reservation = next((each for each in plan.reservations if each.job == job), None)
        opening = find_opening(request, cluster.hosts, reservation)
        members = members_for(request, opening.spots) if opening else []
    found.suggested.extend(f"{m.host}:{booking.index}" for m in members for booking in m.bookings)
    end = (start.at if start else cluster.now) + (ready.expected_s or 0)
    if ready.deadline is not None and end > ready.deadline:
        found.reasons.append(reasons.MissesDeadline(late_s=end - ready.deadline))
    return found._replace(start=start)


def _main_reasons(
    cluster: ClusterState, plan: Plan, hosts: list[Host], ready: ReadySet, job: int
) -> list[Reason]:
    """Looks only at the hosts that come nearest to having room, which are first in `hosts`."""
    if never := _why_never(cluster, ready):
        return [never]
    request = cluster.request(ready)
    if decisions := list(_decisions(plan, job, ready)):
        return decisions
    binding = plan.ledger.binding(job, Ranker(cluster).priority(ready), request.time_s)
    able = (host for host in hosts if not fit.why_no_member(request, [host.inventory]))
    for host in itertools.islice(able, request.nodes or 1):
        if in_the_way := obstacles(request, host, cluster.closed_to(ready)):
            return [_too_few_cards(request, host) or in_the_way[0]]
        if kept_off := _kept_off(plan, binding, ready, host):
            return kept_off[:1]
    return [reasons.TooLittleRoomForShards() if request.shard_layers else reasons.RoomTaken()]


def _why_never(cluster: ClusterState, ready: ReadySet) -> Reason | None:
    request = ready.request(cluster.hosts)
    inventories = [host.inventory for host in cluster.hosts]
    if not inventories:
        return reasons.NoHosts()
    refusal = fit.why_never(request, inventories)
    if refusal and ready.unreachable_on:
        return reasons.Unreachable(hosts=[*ready.unreachable_on])
    refusal = refusal or fit.why_over_cap(
        request, cluster.policy.for_owner(ready.shape.owner), inventories
    )
    return reasons.NeverFits(refusal=refusal) if refusal else None


def _place_in_queue(
    cluster: ClusterState, plan: Plan, ready: ReadySet, ahead: int
) -> Iterator[Reason]:
    counts, is_rough = start_order.jobs_ahead(cluster, len(plan.placements), ready, ahead)
    if counts.total():
        sets = (*cluster.ready_sets, *cluster.unread.samples)
        urgent = sum(counts[s.id] for s in sets if s.priority > ready.priority)
        others = counts.total() - urgent - ahead
        yield reasons.Behind(
            more_urgent=urgent, ranked_higher=others, alike=ahead, is_rough=is_rough
        )
    ranker = Ranker(cluster)
    if ranker.is_pressed(ready):
        yield reasons.MovedUpForDeadline()
    if ranker.is_quick(ready):
        yield reasons.InQuickLane()
    if cluster.policy.order == "fifo":
        return
    times = cluster.limit_ratios.get(ready.shape.owner, 1)
    if cluster.limit_s(ready) and round(times, 1) > 1:
        yield reasons.LimitsOverrun(owner=ready.shape.owner, times=times)
    if ready.ran_s:
        yield reasons.RanBefore(ran_s=ready.ran_s, left_s=cluster.run_time(ready))


def _decisions(plan: Plan, job: int, ready: ReadySet) -> Iterator[Reason]:
    """Tells what the plan does about a job that it does not place."""
    if ready.id in plan.capped:
        yield plan.capped[ready.id]
    if victims := [each.job for each in plan.preemptions if each.for_job == job]:
        yield reasons.Preempts(jobs=victims)
    if job in plan.ledger.reserved:
        hosts = dict.fromkeys(member.host for member in plan.ledger.reserved[job].members)
        yield reasons.RoomReserved(hosts=list(hosts))


def _kept_off(plan: Plan, binding: tuple[int, ...], ready: ReadySet, host: Host) -> list[Reason]:
    """Tells why the plan does not put a job on a host that has room for it."""
    found: list[Reason] = [e for e in plan.unshared.get(ready.id, ()) if e.host == host.name]
    for other in binding:
        room = plan.ledger.reserved[other]
        if any(member.host == host.name for member in room.members):
            left_s = room.by - plan.ledger.now
            return [*found, reasons.ReservedForOther(host=host.name, job=other, left_s=left_s)]
    return found


def _too_few_cards(request: Request, host: Host) -> Reason | None:
    """Counts the cards with room if the job needs several, since no one card is then at fault."""
    if request.gpus < 2 or not fit.host_has_room(request, host):
        return None
    cards = fit.suitable_cards(request, host.inventory.cards)
    free = sum(fit.card_has_room(request, host, card) for card in cards)
    return reasons.TooFewCards(host=host.name, free=free, needed=request.gpus)


def _host_obstacles(request: Request, host: Host) -> Iterator[Reason]:
    name, inventory, booked = host.name, host.inventory, host.booked
    free_cores = (inventory.millicores - booked.get("millicores", 0)) / 1000
    free_mb = inventory.mem_mb - booked.get("mem_mb", 0)
    if host.status != "active":
        yield reasons.HostNotActive(host=name, status=host.status, cause=host.reason)
    if cause := host.drain_reason(None):
        yield reasons.HostDrained(host=name, cause=cause)
    if fit.ram_is_full(host.reading):
        yield reasons.RamFull(host=name, percent=host.reading.memory_percent)
    if booked.get("jobs", 0) >= inventory.max_jobs:
        yield reasons.JobCapReached(host=name, max_jobs=inventory.max_jobs)
    if booked.get("jobs" if request.exclusive else "exclusive"):
        jobs = sorted({each.job for each in host.running})
        yield reasons.HostNotShared(host=name, jobs=jobs, is_theirs=bool(booked.get("exclusive")))
    if request.port and fit.is_port_booked(request, host):
        holder = next((r.job for r in host.running if f"port:{request.port}" in r.amounts), None)
        yield reasons.PortBooked(host=name, port=request.port, job=holder)
    if free_cores < request.millicores / 1000:
        yield reasons.TooFewCores(host=name, free=free_cores, needed=request.millicores / 1000)
    if free_mb < request.mem_mb:
        yield reasons.TooLittleRam(host=name, free_mb=free_mb, needed_mb=request.mem_mb)


def _card_obstacle(host: Host, card: Card) -> Reason:
    if cause := host.card_problem(card) or host.drain_reason(card):
        return reasons.CardOutOfService(host=host.name, index=card.index, cause=cause)
    reading = host.card_reading(card)
    return reasons.CardFull(
        host=host.name,
        index=card.index,
        exclusive=card.exclusive,
        free_mb=fit.free_mb(host, card),
        booked_mb=host.booked_mb(card),
        jobs=[each.job for each in host.running if card.uuid in each.amounts],
        excess_mb=reading.excess_mb,
        outside_mb=reading.outside_mb,
        outsiders=reading.outsiders,
        ram_mb=host.booked.get("mem_mb", 0) - host.booked_mb(card) if card.unified else 0,
    )
