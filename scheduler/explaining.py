"""Why a job waits, in the planner's own terms."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from broker import fit
from broker.hosts import Card, Host
from broker.ready import ReadySet
from broker.situation import Reservation, Situation, Standing
from broker.specs import Request
from broker.text import count, summary
from broker.units import GIB, format_duration, format_size
from scheduler import forecasting, gangs, planner, reserving
from scheduler.forecasting import Start
from scheduler.ordering import Ranker

NO_HOSTS = "No host has joined. Start one with `vramq up` or `vramq worker`."
_JOBS_NAMED = 5


class Explanation(NamedTuple):
    request: Request
    reasons: list[str]
    """About the job and the queue."""
    obstacles: list[str]
    """About hosts and cards."""
    feasible: list[str]
    """The cards that could hold it, as HOST:GPU."""
    suggested: list[str]
    start: Start | None
    error: Exception | None = None
    """What kept it from being explained."""


def explain(situation: Situation, job: int, ready: ReadySet, ahead: int) -> Explanation:
    """`ready` is the job's set in the situation, where `ahead` jobs come before it."""
    try:
        return _explain(situation, job, ready, ahead)
    except Exception as error:
        return Explanation(ready.shape.request, [fault(error)], [], [], [], None, error)


def fault(error: Exception) -> str:
    return f"vramq cannot plan for it, which is a bug ({summary(error)}). Other jobs go on."


def _explain(situation: Situation, job: int, ready: ReadySet, ahead: int) -> Explanation:
    request = ready.request(situation.hosts)
    found = Explanation(request, [], [], [], [], None)
    if request.auto and not request.vram_mb:
        found.reasons.append("No job of its kind has been measured, so it gets a card to itself.")
    if never := why_never(situation, request):
        found.reasons.append(never)
        return found

    plan = planner.plan(situation)
    if ready.id in plan.faults:
        raise plan.faults[ready.id]
    situation = plan.without_faults(situation)
    found.reasons.extend(_reasons(situation, plan, job, ready, ahead))
    binding = plan.ledger.binding(job, ready.priority, request.time_s)
    for host in situation.hosts:
        if fit.why_no_member(request, [host.inventory]):
            continue
        cards = fit.usable_cards(request, host) if request.gpus else []
        found.feasible.extend(f"{host.name}:{card.index}" for card in cards)
        found.obstacles.extend(
            obstacles(request, host) or [kept(plan, binding, host) or f"{host.name} has room."]
        )
    start = forecasting.starts(situation, {job: Standing(ready.id, ahead)}).get(job)
    members = start.placement.members if start else []
    if not start and (
        opening := reserving.opening(request, situation.hosts, _reservation(plan, job))
    ):
        members = gangs.members_for(request, opening.spots)
    found.suggested.extend(f"{m.host}:{booking.index}" for m in members for booking in m.bookings)
    end = (start.at if start else situation.now) + (ready.expected_s or 0)
    if ready.deadline is not None and end > ready.deadline:
        late = format_duration(round(end - ready.deadline))
        found.reasons.append(f"It is expected to miss its deadline, by {late} or more.")
    return found._replace(start=start)


def why_never(situation: Situation, request: Request) -> str | None:
    if not (inventories := [host.inventory for host in situation.hosts]):
        return NO_HOSTS
    never = fit.why_never(request, inventories) or fit.why_over_cap(
        request, situation.policy, inventories
    )
    return never and f"{never}."


def _reasons(
    situation: Situation, plan: planner.Plan, job: int, ready: ReadySet, ahead: int
) -> Iterator[str]:
    ranker = Ranker(situation)
    own = ranker.rank(ready, ready.heads[min(ahead, len(ready.heads) - 1)])
    before = [
        s for s in situation.ready_sets if s.id != ready.id and ranker.rank(s, s.heads[0]) < own
    ]
    urgent = sum(each.size for each in before if each.priority > ready.priority)
    parts = [
        urgent and f"{urgent:,} of higher priority",
        (others := sum(each.size for each in before) - urgent)
        and f"{others:,} ahead by size, age, deadline or fair share",
        ahead and f"{ahead:,} just like it",
    ]
    if total := urgent + others + ahead:
        yield f"It comes after {count(total, 'job')}: {'; '.join(str(p) for p in parts if p)}."
    if ranker.is_pressed(ready):
        yield "It has moved up for its deadline."
    yield from verdicts(plan, job, ready)


def verdicts(plan: planner.Plan, job: int, ready: ReadySet) -> Iterator[str]:
    """What the plan does about a job that it does not place."""
    if ready.id in plan.capped:
        yield f"It waits on a cap: {plan.capped[ready.id]}."
    if victims := [each.job for each in plan.preemptions if each.for_job == job]:
        yield f"It displaces {_jobs(victims)}."
    if job in plan.ledger.holds:
        hosts = dict.fromkeys(member.host for member in plan.ledger.holds[job].members)
        yield f"Room on {', '.join(hosts)} is being kept for it."


def _reservation(plan: planner.Plan, job: int) -> Reservation | None:
    return next((each for each in plan.reservations if each.job == job), None)


def kept(plan: planner.Plan, binding: tuple[int, ...], host: Host) -> str | None:
    for other in binding:
        hold = plan.ledger.holds[other]
        if any(member.host == host.name for member in hold.members):
            left_s = hold.by - plan.ledger.now
            way_in = (
                f" A --time under {format_duration(left_s)} would let it in."
                if 1 < left_s < math.inf
                else ""
            )
            return f"{host.name} has room, but is keeping some for job {other}.{way_in}"
    return None


def _jobs(ids: list[int]) -> str:
    named = ", ".join(map(str, sorted(ids)[:_JOBS_NAMED])) + ", …" * (len(ids) > _JOBS_NAMED)
    return f"job{'s' * (len(ids) > 1)} {named}"


def obstacles(request: Request, host: Host) -> list[str]:
    """Sentences, for a host that could run the request if it were idle."""
    found = [f"{host.name} {obstacle}." for obstacle in _host_obstacles(request, host)]
    cards = fit.suitable_cards(request, host.inventory.cards) if request.gpus else []
    roomy = [card for card in cards if fit.card_has_room(request, host, card)]
    if request.shard_layers:
        found += [_card_obstacle(host, card) for card in cards if card not in roomy]
    elif not fit.card_groups(request, roomy):
        blocked = sorted((c for c in cards if c not in roomy), key=lambda c: -fit.free_mb(host, c))
        found += [_card_obstacle(host, card) for card in blocked]
        why = "is avoided for a while, since the job failed there"
        if request.pool:
            why = "already has a warm process of its function"
        avoided = (card for card in host.inventory.cards if card.uuid in (request.avoid or ()))
        found += [f"{host.name} gpu{card.index} {why}." for card in avoided]
    return found


def _host_obstacles(request: Request, host: Host) -> Iterator[str]:
    inventory, booked = host.inventory, host.booked
    if host.status != "active":
        yield f"is {host.status}" + (f": {host.reason}" if host.reason else "")
    if reason := host.drain_reason(None):
        yield f"is {reason}"
    if fit.ram_is_full(host.reading):
        yield f"has {host.reading.memory_percent:.0f}% of its RAM in use"
    if booked.get("jobs", 0) >= inventory.max_jobs:
        yield f"runs {count(inventory.max_jobs, 'job')}, which is its cap"
    if (cores := inventory.millicores - booked.get("millicores", 0)) < request.millicores:
        yield f"has {cores / 1000:g} cores free, and the job needs {request.millicores / 1000:g}"
    if (ram := inventory.mem_mb - booked.get("mem_mb", 0)) < request.mem_mb:
        yield f"has {format_size(ram)} of RAM free, and the job needs {format_size(request.mem_mb)}"


def _card_obstacle(host: Host, card: Card) -> str:
    place, reading = f"{host.name} gpu{card.index}", host.card_reading(card)
    if problem := host.card_problem(card) or host.drain_reason(card):
        return f"{place} takes no jobs: {problem}."
    uses = []
    if booked := host.booked_mb(card):
        jobs = [each.job for each in host.running if card.uuid in each.amounts]
        uses.append(f"{booked / GIB:.1f} booked by {_jobs(jobs)}")
    if reading.excess_mb:
        uses.append(f"{reading.excess_mb / GIB:.1f} used beyond that")
    if reading.outside_mb:
        who = "; ".join(outsider.describe() for outsider in reading.outsiders)
        uses.append(
            f"{reading.outside_mb / GIB:.1f} used outside the queue" + (f" ({who})" if who else "")
        )
    alone = ", and takes one job at a time" if card.exclusive else ""
    return f"{place} has {fit.free_mb(host, card) / GIB:.1f} GiB{alone}: {', '.join(uses)}."
