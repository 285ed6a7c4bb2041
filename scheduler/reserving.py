"""Keeps cards for a job that has waited long enough, so that smaller ones cannot starve it."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from broker import fit
from broker.hosts import Card, Host
from broker.ready import ReadySet
from broker.situation import Reservation, Situation
from broker.specs import Request
from scheduler.ledger import Hold, Ledger, member_for
from scheduler.ordering import DAY_S, Rank, Ranker
from scheduler.strategies import Spot, fit_key

# A job first lets its equals pass for some multiple of the usual run time: a low one while few
# wait, since kept cards then cost little. Lower lengthens the mean wait; higher, large jobs' waits.
RUNS_PER_WAITING_JOB = 2
MOST_RUNS = 500
SHORTEST_PATIENCE_S = 30
LONGEST_PATIENCE_S = 4 * DAY_S
HOSTS_PER_RESERVATION = 32


class Opening(NamedTuple):
    """Where a job will fit once others have ended. The lowest is the best."""

    by: float
    """When those will have reached their time limits. Infinite if one has none."""
    in_the_way: int
    since: float
    """When the first of them started."""
    spot: Spot


class _Candidate(NamedTuple):
    place: tuple[int, bool, bool, bool]
    rank: Rank
    waited: float
    overdue: bool
    ready: ReadySet


def reserve(situation: Situation, ledger: Ledger, ranker: Ranker) -> list[Reservation]:
    """Puts holds in the ledger for the most urgent of the jobs that are due, a host each."""
    kept = {reservation.job: reservation for reservation in situation.reservations}
    free, reservations = dict(ledger.hosts), []
    most = 1 + len(free) // HOSTS_PER_RESERVATION
    openings: dict[Hashable, Opening | None] = {}
    for _, _, waited, overdue, ready in sorted(_candidates(situation, ranker, kept)):
        job, request = ready.heads[0].id, ready.request(situation.hosts)
        if (key := (fit_key(request), job in kept and job)) not in openings:
            openings[key] = opening(request, free.values(), kept.get(job))
        if not (found := openings[key]) or ledger.over_cap(ready.shape.owner, request, found.spot):
            continue
        # Kept cards idle while they empty, which may take as long again as their jobs have run.
        emptying_s = min(found.by - situation.now, situation.now - found.since)
        if job not in kept and waited < min(emptying_s, LONGEST_PATIENCE_S):
            continue
        member, cards = member_for(request, found.spot), [card.uuid for card in found.spot.cards]
        ledger.hold(job, Hold(member, ready.priority, found.by, overdue))
        reservations.append(Reservation(job=job, host=member.host, cards=cards, overdue=overdue))
        if len(reservations) == most:
            break
        del free[member.host]
        openings.clear()
    return reservations


def _candidates(
    situation: Situation, ranker: Ranker, kept: Mapping[int, Reservation]
) -> Iterator[_Candidate]:
    """Heads of sets that have waited too long, or that less urgent jobs may be passing."""
    lowest = min([ready.priority for ready in situation.ready_sets])
    runs = min(RUNS_PER_WAITING_JOB * sum([each.size for each in situation.ready_sets]), MOST_RUNS)
    patience_s = min(runs * (situation.usual_run_s or math.inf), LONGEST_PATIENCE_S)
    for ready in situation.ready_sets:
        head = ready.heads[0]
        pressed = ready.deadline is not None and ranker.is_pressed(ready)
        waited = math.inf if pressed else situation.now - head.since
        overdue = waited >= patience_s or (head.id in kept and kept[head.id].overdue)
        if waited >= SHORTEST_PATIENCE_S and (overdue or ready.priority > lowest):
            place = (-ready.priority, not pressed, not overdue, head.id not in kept)
            yield _Candidate(place, ranker.rank(ready, head), waited, overdue, ready)


def opening(request: Request, hosts: Iterable[Host], kept: Reservation | None) -> Opening | None:
    """On the cards already kept for the job, or else where it will fit soonest."""
    hosts = [host for host in hosts if host.takes_jobs]
    for host in (host for host in hosts if kept and host.name == kept.host):
        cards = [card for card in host.inventory.cards if kept and card.uuid in kept.cards]
        if found := _opening_on(request, host, cards):
            return found
    key, options = fit_key(request), []
    for host in hosts:
        if key not in host.memo:
            host.remember(key, _opening_on(request, host, host.inventory.cards))
        options.append(host.memo[key])
    return min(filter(None, options), key=lambda each: each[:2], default=None)


def _opening_on(request: Request, host: Host, cards: list[Card]) -> Opening | None:
    """Lets the host's jobs end in turn until the request fits."""
    if not fit.could_host(request, host.inventory):
        return None
    later, ended = host, 0
    leaving = sorted(host.running, key=lambda running: (running.ends_by, -running.since))
    while (chosen := _emptiest(request, host, later, cards)) is None:
        if ended == len(leaving):
            return None
        later, ended = later.without(leaving[ended]), ended + 1
    uuids = {card.uuid for card in chosen}
    gone = [each for each in leaving[:ended] if not uuids.isdisjoint(each.amounts)] or leaving[
        :ended
    ]
    by = leaving[ended - 1].ends_by if ended else -math.inf
    since = min((each.since for each in gone), default=math.inf)
    return Opening(by, len(gone), since, Spot(host, chosen))


def _emptiest(request: Request, now: Host, later: Host, cards: list[Card]) -> list[Card] | None:
    """Of the cards that will have room by then, those that are emptiest now."""
    gpus = request.gpus
    if not fit.may_hold(request, fit.rooms(later)):
        return None
    roomy = (card for card in cards if fit.card_has_room(request, later, card))
    groups = fit.card_groups(request, roomy) if gpus else [[]]
    if not groups or not fit.host_has_room(request, later):
        return None
    return sorted(sorted(groups[0], key=now.booked_mb)[:gpus], key=lambda card: card.index)
