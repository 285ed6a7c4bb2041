"""Reserves cards for a job that has waited long, so that smaller jobs cannot starve it."""

import bisect
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from vramq.broker.model import fit
from vramq.broker.model.cluster_state import ClusterState, ReadySet, Reservation
from vramq.broker.model.hosts import Card, Host
from vramq.broker.model.specs import Request
from vramq.scheduler.ledger import Ledger, ReservedRoom
from vramq.scheduler.placement import choose_spots, members_for
from vramq.scheduler.preemption import without_jobs
from vramq.scheduler.queue_order import DAY_S, Rank, Ranker
from vramq.scheduler.strategies import HostSet, Spot, fit_key, spread

# A job becomes overdue after a multiple of the usual run time. Until then, jobs of its priority may
# overtake it. The multiple grows with the queue, leaving out the other owner who has queued the
# most. Lower values lengthen the mean wait, and higher values the longest wait.
RUNS_PER_WAITING_JOB = 2
MOST_RUNS = 500
SHORTEST_WAIT_S = 30
LONGEST_WAIT_S = 4 * DAY_S
HOSTS_PER_RESERVATION = 32


class Opening(NamedTuple):
    """A place where a job will fit once other jobs have ended."""

    by: float
    """When those jobs will have reached their time limits. It is infinite if one has no limit."""
    in_the_way: int
    since: float
    """When the first of them started."""
    spots: list[Spot]


class _Candidate(NamedTuple):
    precedence: tuple[int, bool, bool, bool]
    rank: Rank
    waited: float
    overdue: bool
    ready: ReadySet


class Patience:
    """Tells after how long a wait a job is overdue."""

    def __init__(self, cluster: ClusterState) -> None:
        queued = cluster.totals.jobs if cluster.totals else Counter()
        for ready in () if cluster.totals else cluster.ready_sets:
            queued[ready.shape.owner] += ready.size
        self._floods, self._total = queued.most_common(2), queued.total()
        self._usual_s = cluster.usual_run_s or math.inf

    def of(self, owner: str, is_overtaken: bool) -> float:
        flood = next((number for other, number in self._floods if other != owner), 0)
        # While more urgent jobs keep coming, they would take the reserved room, so do not hurry.
        ahead = self._total if is_overtaken else self._total - flood
        return min(min(RUNS_PER_WAITING_JOB * ahead, MOST_RUNS) * self._usual_s, LONGEST_WAIT_S)


def reserve(cluster: ClusterState, ledger: Ledger, ranker: Ranker) -> list[Reservation]:
    """Reserves room in the ledger for the most urgent candidates, each on hosts of its own."""
    kept = {reservation.job: reservation for reservation in cluster.reservations}
    if not (kept or cluster.may_reserve):
        return []
    if not (candidates := sorted(_candidates(cluster, ranker, kept))):
        return []
    free = dict(ledger.hosts)
    reservations, served = [], []
    most = 1 + len(free) // HOSTS_PER_RESERVATION
    openings: dict[Hashable, Opening | None] = {}
    for _, _, waited, overdue, ready in candidates:
        job, request = ready.heads[0].id, cluster.request(ready)
        key = (fit_key(request), job if job in kept else None)
        if key not in openings:
            openings[key] = find_opening(request, free.values(), kept.get(job))
        if not (found := openings[key]):
            continue
        # Reserved cards idle while they empty, which may take as long as their jobs have run.
        emptying_s = min(found.by - cluster.now, cluster.now - found.since)
        if job not in kept and waited < min(emptying_s, LONGEST_WAIT_S):
            continue
        room = ReservedRoom(
            members_for(request, found.spots), ranker.priority(ready), found.by, overdue
        )
        if ledger.over_cap(ready, job, room.members):
            policy = cluster.policy.for_owner(ready.shape.owner)
            if not fit.why_over_cap(request, policy, (h.inventory for h in cluster.hosts)):
                ledger.cap_reservations.setdefault(ready.shape.owner, (job, room))
            continue
        ledger.reserve(job, room)
        hosts = sorted({spot.host.name for spot in found.spots})
        cards = [card.uuid for spot in found.spots for card in spot.cards]
        reservations.append(Reservation(job=job, hosts=hosts, cards=cards, overdue=overdue))
        served.append(request)
        # At the limit, later jobs may reserve only hosts that the served jobs cannot use.
        wanted = served if len(reservations) >= most else []
        free = {n: h for n, h in free.items() if n not in hosts and not _suits_any(h, wanted)}
        openings.clear()
        if not free:
            break
    return reservations


def _suits_any(host: Host, requests: Iterable[Request]) -> bool:
    for request in requests:
        key = ("suits", fit_key(request))
        if key not in host.memo:
            host.remember(key, not fit.why_no_member(request, [host.inventory]))
        if host.memo[key]:
            return True
    return False


def _candidates(
    cluster: ClusterState, ranker: Ranker, kept: Mapping[int, Reservation]
) -> Iterator[_Candidate]:
    """Yields the sets whose first job is overdue, or may be overtaken by less urgent jobs."""
    lowest = min(map(ranker.priority, cluster.ready_sets))
    patience = Patience(cluster)
    for ready in cluster.ready_sets:
        head = ready.heads[0]
        if not (cluster.may_reserve or head.id in kept):
            continue
        pressed = ranker.is_pressed(ready) and ranker.is_in_time(ready)
        waited = math.inf if pressed else cluster.now - head.since
        overdue = waited >= patience.of(ready.shape.owner, ranker.is_overtaken(ready))
        overdue = overdue or (head.id in kept and kept[head.id].overdue)
        priority = ranker.priority(ready)
        if waited >= SHORTEST_WAIT_S and (overdue or priority > lowest):
            precedence = (-priority, not pressed, not overdue, head.id not in kept)
            if not ready.request(cluster.hosts).free_room_only:
                yield _Candidate(precedence, ranker.rank(ready, head), waited, overdue, ready)


def find_opening(
    request: Request, hosts: Iterable[Host], kept: Reservation | None
) -> Opening | None:
    """Finds an opening on the cards already reserved for the job, or else the earliest one."""
    hosts = [host for host in hosts if host.takes_jobs]
    before = [host for host in hosts if kept and host.name in kept.hosts]
    if request.is_gang:
        return _gang_opening(request, before) or _gang_opening(request, hosts)
    for host in before:
        cards = [card for card in host.inventory.cards if kept and card.uuid in kept.cards]
        if found := _opening_on(request, host, cards):
            return found
    key = fit_key(request)
    options = []
    for host in hosts:
        if key not in host.memo:
            host.remember(key, _opening_on(request, host, host.inventory.cards))
        options.append(host.memo[key])
    return min(filter(None, options), key=lambda each: each[:2], default=None)


def _gang_opening(request: Request, hosts: list[Host]) -> Opening | None:
    """Lets the jobs of all these hosts end in turn until the whole gang fits."""
    leaving = sorted((r for h in hosts for r in h.running), key=lambda r: (r.ends_by, -r.since))

    def spots_after(ended: int) -> list[Spot] | None:
        gone = {each.job for each in leaving[:ended]}
        return choose_spots(request, HostSet([without_jobs(host, gone) for host in hosts]), spread)

    ended = bisect.bisect(range(len(leaving)), False, key=lambda n: bool(spots_after(n)))
    if not (spots := spots_after(ended)):
        return None
    used = {spot.host.name for spot in spots}
    tokens = {each.token for host in hosts if host.name in used for each in host.running}
    gone = [each for each in leaving[:ended] if each.token in tokens]
    by = leaving[ended - 1].ends_by if ended else -math.inf
    return Opening(by, len(gone), min((each.since for each in gone), default=math.inf), spots)


def _opening_on(request: Request, host: Host, cards: list[Card]) -> Opening | None:
    """Lets the host's jobs end in turn until the request fits."""
    if not fit.could_host(request, host.inventory):
        return None
    later, ended = host, 0
    leaving = sorted(host.running, key=lambda running: (running.ends_by, -running.since))
    chosen = _emptiest(request, host, later, cards)
    while chosen is None:
        if ended == len(leaving):
            return None
        later = later.without(leaving[ended])
        ended += 1
        chosen = _emptiest(request, host, later, cards)
    uuids = {card.uuid for card in chosen}
    gone = [each for each in leaving[:ended] if not uuids.isdisjoint(each.amounts)]
    gone = gone or leaving[:ended]
    by = leaving[ended - 1].ends_by if ended else -math.inf
    since = min((each.since for each in gone), default=math.inf)
    return Opening(by, len(gone), since, [Spot(host, chosen)])


def _emptiest(request: Request, now: Host, later: Host, cards: list[Card]) -> list[Card] | None:
    """Returns the cards that are emptiest now, among those that will have room later."""
    gpus = request.gpus
    if not fit.may_hold(request, fit.rooms(later)):
        return None
    roomy = (card for card in cards if fit.card_has_room(request, later, card))
    groups = fit.card_groups(request, roomy) if gpus else [[]]
    if not groups or not fit.host_has_room(request, later):
        return None
    return sorted(sorted(groups[0], key=now.booked_mb)[:gpus], key=lambda card: card.index)
