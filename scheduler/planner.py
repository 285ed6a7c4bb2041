"""The planner: a situation in, a plan out. It does no I/O and reads no clock.

The scheduler, `why`, `--dry-run` and the simulator all call `plan`.
"""

import bisect
import functools
import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter

from vramq.broker import fit
from vramq.broker.cluster_state import ClusterState, Preemption, ReadySet, Reservation
from vramq.broker.hosts import Card, Host
from vramq.broker.jobs import Placement
from vramq.broker.policy import Strategy
from vramq.broker.specs import Request
from vramq.broker.text import printable
from vramq.broker.units import format_size
from vramq.scheduler import strategies
from vramq.scheduler.ledger import Ledger, ReservedRoom
from vramq.scheduler.placement import choose_spots, members_for
from vramq.scheduler.preemption import cheapest_eviction, without_jobs
from vramq.scheduler.queue_order import Rank, Ranker
from vramq.scheduler.reasons import Reason
from vramq.scheduler.reservations import reserve
from vramq.scheduler.strategies import Cost, HostSet, Spot

# Keeps the commit script short.
_MOST_PLACEMENTS = 128
_MOST_FAULTS = 8
_COSTS: dict[Strategy, Cost] = {
    "auto": strategies.spread,
    "first-fit": strategies.first_fit,
    "best-fit": strategies.best_fit,
    "worst-fit": strategies.worst_fit,
}


@dataclass
class Plan:
    ledger: Ledger
    placements: list[Placement] = field(default_factory=list)
    preemptions: list[Preemption] = field(default_factory=list)
    reservations: list[Reservation] = field(default_factory=list)
    waiting: list[Request] = field(default_factory=list)
    """One request for each ready set that found no room."""
    capped: dict[str, Reason] = field(default_factory=dict)
    """Which cap holds a ready set back, by its id."""
    partial: bool = False
    """It stopped short of the queue's end, so another plan should follow at once."""
    faults: dict[str, Exception] = field(default_factory=dict)
    """The ready sets that were skipped, by id, each with what planning for it raised."""

    def without_faults(self, cluster: ClusterState) -> ClusterState:
        sound = [ready for ready in cluster.ready_sets if ready.id not in self.faults]
        return replace(cluster, ready_sets=sound) if self.faults else cluster


def plan(cluster: ClusterState) -> Plan:
    """A ready set that makes planning raise is skipped, so that it holds up no other job."""
    cluster = replace(cluster, hosts=sorted(cluster.hosts, key=attrgetter("name")))
    sets = list(cluster.ready_sets)
    faults: dict[str, Exception] = {}

    def attempt(number_of_sets: int) -> Plan | Exception:
        try:
            return _plan(replace(cluster, ready_sets=sets[:number_of_sets]))
        except Exception as error:
            return error

    while isinstance(result := attempt(len(sets)), Exception):
        # Sets are planned for together, so find the shortest prefix of them that raises. Its last
        # set is the one at fault.
        fewest = bisect.bisect(
            range(len(sets)), False, key=lambda number: isinstance(attempt(number), Exception)
        )
        if fewest == 0:
            raise result
        error = attempt(fewest)
        # Each search takes many plans, so after a few of them the rest of the queue must wait.
        end = fewest if len(faults) < _MOST_FAULTS else len(sets)
        faults[sets[fewest - 1].id] = error if isinstance(error, Exception) else result
        del sets[fewest - 1 : end]
    result.faults = faults
    return result


def _plan(cluster: ClusterState) -> Plan:
    strategy = cluster.policy.strategy
    first = _Pass(cluster, _COSTS[strategy], strategy).run()
    # Sharing a card slows its jobs, so `auto` packs only to let more of them start, or to keep a
    # card whole for one that waits.
    if strategy == "auto" and _packing_may_help(cluster, first):
        wanted = _wanted_cards(first)
        packed = _Pass(cluster, strategies.pack(wanted), "auto, packing for the queue").run()
        before, after = ({each.job for each in some.placements} for some in (first, packed))
        if after > before or (after == before and _idle_cards(packed) > _idle_cards(first)):
            return packed
    return first


class _Pass:
    """Goes through the queue once, in order. A job that does not fit lets later ones pass."""

    def __init__(self, cluster: ClusterState, cost: Cost, label: str) -> None:
        self._cluster = cluster
        self._cost, self._label = cost, label
        self._ledger = Ledger(cluster)
        self._ranker = Ranker(cluster)
        self._plan = Plan(self._ledger)
        # With one set there is nothing to rank, and a quick test for room saves nothing.
        self._alone = len(cluster.ready_sets) == 1

    def run(self) -> Plan:
        line = self._line_up()
        while line and not self._plan.partial:
            rank, position, ready, request = heapq.heappop(line)
            # Its owner may have started jobs since it was ranked.
            if self._plan.placements and (again := self._rank(ready, position)) > rank:
                heapq.heappush(line, (again, position, ready, request))
            elif self._serve(ready, request, position) and (position := position + 1) < ready.size:
                heapq.heappush(line, (self._rank(ready, position), position, ready, request))
        placed = {placement.job for placement in self._plan.placements}
        self._plan.reservations = [r for r in self._plan.reservations if r.job not in placed]
        return self._plan

    def _rank(self, ready: ReadySet, position: int) -> Rank:
        if self._alone:
            return 0, 0, 0, 0
        return self._ranker.rank(ready, ready.heads[min(position, len(ready.heads) - 1)])

    def _line_up(self) -> list[tuple[Rank, int, ReadySet, Request]]:
        """The sets that stand a chance, with cards first kept for those that have waited long."""
        cluster, host_set, line = self._cluster, self._ledger.host_set(), []
        for ready in cluster.ready_sets:
            request = ready.request(cluster.hosts)
            if self._alone or host_set.may_fit(request) or ready.priority > self._yields_above:
                line.append((self._rank(ready, 0), 0, ready, request))
            else:
                self._plan.waiting.append(request)
        if line:
            self._plan.reservations = reserve(cluster, self._ledger, self._ranker)
        elif cluster.ready_sets:
            self._plan.reservations = list(cluster.reservations)
        heapq.heapify(line)
        return line

    def _serve(self, ready: ReadySet, request: Request, position: int) -> bool:
        """Places a job, or makes room for it. If neither, the jobs behind it must wait too."""
        result, ledger, known = self._plan, self._ledger, position < len(ready.heads)
        job = ready.heads[position].id if known else 0
        host_set, spots = ledger.host_set(ledger.binding(job, ready.priority, request.time_s)), None
        if self._alone or host_set.may_fit(request):
            spots = choose_spots(request, host_set, self._cost)
        if spots is None:
            result.waiting.append(request)
            return known and self._preempt(ready, request, job, host_set)
        members = members_for(request, spots)
        if ledger.over_cap(ready, job, members):
            spots = choose_spots(request, host_set, strategies.least_share) or spots
            members = members_for(request, spots)
            if cap := ledger.over_cap(ready, job, members):
                result.capped[ready.id] = cap
                return False
        # Past the heads lie jobs that may be next in line, and whose ids are not known.
        if not known or len(result.placements) == _MOST_PLACEMENTS:
            result.partial = True
            result.waiting.append(request)
            return False
        placement = Placement(
            job=job,
            ready_set=ready.id,
            members=members,
            rationale=f"{self._label}: {_describe(request, spots)}{self._why_now(ready, job)}",
            time_s=request.time_s,
            estimate_s=ready.expected_s,
        )
        result.placements.append(placement)
        ledger.book(job, ready.shape.owner, members)
        self._ranker.note_start(ready)
        return True

    def _why_now(self, ready: ReadySet, job: int) -> str:
        if self._ranker.is_pressed(ready):
            return "; moved up for its deadline"
        return "; cards were kept for it" * any(r.job == job for r in self._cluster.reservations)

    def _preempt(self, ready: ReadySet, request: Request, job: int, host_set: HostSet) -> bool:
        if ready.priority <= self._yields_above or request.free_room_only:
            return False
        # Jobs that were already told to stop are as good as gone.
        leaving = {each.job for host in host_set.hosts for each in host.running if each.stopping}
        leaving |= {each.job for each in self._plan.preemptions}
        hosts = [without_jobs(host, leaving) for host in host_set.hosts]
        if not (found := cheapest_eviction(request, ready.priority, hosts)):
            return False
        members = members_for(request, found.spots)
        if self._ledger.over_cap(ready, job, members):
            return False
        self._ledger.reserve(job, ReservedRoom(members, ready.priority, -math.inf, True))
        self._plan.preemptions += [Preemption(each.job, each.token, job) for each in found.victims]
        return True

    @functools.cached_property
    def _yields_above(self) -> float:
        return min([host.yields_above for host in self._cluster.hosts], default=math.inf)


def _packing_may_help(cluster: ClusterState, first: Plan) -> bool:
    """Not if no waiting job would have fitted even before, unless it collects several cards."""
    members = [member for placement in first.placements for member in placement.members]
    hosts = first.ledger.hosts
    if not any(b.vram_mb < hosts[m.host].largest_card_mb for m in members for b in m.bookings):
        return False
    before = HostSet(cluster.hosts)
    return any(each.gpus > 1 or each.nodes or before.may_fit(each) for each in first.waiting)


def _wanted_cards(after: Plan) -> set[str]:
    """The cards on which more free VRAM could let a waiting job start."""
    requests = {strategies.fit_key(r): r for r in after.waiting if r.gpus}.values()
    wanted: set[str] = set()
    for host in after.ledger.hosts.values():
        left = {card.uuid for card in host.inventory.cards}
        for request in requests:
            if not left:
                break
            if fit.host_has_room(request, host):
                uuids = {card.uuid for card in fit.suitable_cards(request, host.inventory.cards)}
                wanted, left = wanted | uuids, left - uuids
    return wanted


def _idle_cards(plan: Plan) -> int:
    return sum(map(fit.idle_cards, plan.ledger.hosts.values()))


def _describe(request: Request, spots: Sequence[Spot]) -> str:
    def one(host: Host, cards: list[Card]) -> str:
        rooms = [f"gpu{c.index} had {format_size(fit.free_mb(host, c))} free" for c in cards]
        holds = [f"holds {request.model}"] * bool(request.model and host.holds_model(request.model))
        return f"{host.name} {', '.join((rooms or ['had cores free']) + holds)}"

    return printable("; ".join(one(spot.host, spot.cards) for spot in spots), 400)
