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

from broker import fit
from broker.hosts import Card, Host
from broker.jobs import Placement
from broker.policy import Strategy
from broker.ready import ReadySet
from broker.situation import Preemption, Reservation, Situation
from broker.specs import Request
from broker.text import printable
from broker.units import format_size
from scheduler import gangs, preempting, reserving, strategies
from scheduler.ledger import Hold, Ledger
from scheduler.ordering import Rank, Ranker
from scheduler.strategies import Cost, Market, Spot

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
    capped: dict[str, str] = field(default_factory=dict)
    """Which cap holds a ready set back, by its id."""
    partial: bool = False
    """It stopped short of the queue's end, so another plan should follow at once."""
    faults: dict[str, Exception] = field(default_factory=dict)
    """The ready sets that were skipped, by id, each with what planning for it raised."""

    def without_faults(self, situation: Situation) -> Situation:
        sound = [ready for ready in situation.ready_sets if ready.id not in self.faults]
        return replace(situation, ready_sets=sound) if self.faults else situation


def plan(situation: Situation) -> Plan:
    """A ready set that makes planning raise is skipped, so that it holds up no other job."""
    situation = replace(situation, hosts=sorted(situation.hosts, key=attrgetter("name")))
    sets = list(situation.ready_sets)
    faults: dict[str, Exception] = {}

    def attempt(number_of_sets: int) -> Plan | Exception:
        try:
            return _plan(replace(situation, ready_sets=sets[:number_of_sets]))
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


def _plan(situation: Situation) -> Plan:
    strategy = situation.policy.strategy
    first = _Pass(situation, _COSTS[strategy], strategy).run()
    # Sharing a card slows its jobs, so `auto` packs only to let more of them start, or to keep a
    # card whole for one that waits.
    if strategy == "auto" and _packing_may_help(situation, first):
        wanted = _wanted_cards(first)
        packed = _Pass(situation, strategies.pack(wanted), "auto, packing for the queue").run()
        before, after = ({each.job for each in some.placements} for some in (first, packed))
        if after > before or (after == before and _idle_cards(packed) > _idle_cards(first)):
            return packed
    return first


class _Pass:
    """Goes through the queue once, in order. A job that does not fit lets later ones pass."""

    def __init__(self, situation: Situation, cost: Cost, label: str) -> None:
        self._situation = situation
        self._cost, self._label = cost, label
        self._ledger = Ledger(situation)
        self._ranker = Ranker(situation)
        self._plan = Plan(self._ledger)
        # With one set there is nothing to rank, and a quick test for room saves nothing.
        self._alone = len(situation.ready_sets) == 1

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
        situation, market, line = self._situation, self._ledger.market(), []
        for ready in situation.ready_sets:
            request = ready.request(situation.hosts)
            if self._alone or market.may_fit(request) or ready.priority > self._yields_above:
                line.append((self._rank(ready, 0), 0, ready, request))
            else:
                self._plan.waiting.append(request)
        if line:
            self._plan.reservations = reserving.reserve(situation, self._ledger, self._ranker)
        elif situation.ready_sets:
            self._plan.reservations = list(situation.reservations)
        heapq.heapify(line)
        return line

    def _serve(self, ready: ReadySet, request: Request, position: int) -> bool:
        """Places a job, or makes room for it. If neither, the jobs behind it must wait too."""
        result, ledger, known = self._plan, self._ledger, position < len(ready.heads)
        job = ready.heads[position].id if known else 0
        market, spots = ledger.market(ledger.binding(job, ready.priority, request.time_s)), None
        if self._alone or market.may_fit(request):
            spots = gangs.choose(request, market, self._cost)
        if spots is None:
            result.waiting.append(request)
            return known and self._preempt(ready, request, job, market)
        members = gangs.members_for(request, spots)
        if ledger.over_cap(ready, job, members):
            spots = gangs.choose(request, market, strategies.least_share) or spots
            members = gangs.members_for(request, spots)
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
        return "; cards were kept for it" * any(r.job == job for r in self._situation.reservations)

    def _preempt(self, ready: ReadySet, request: Request, job: int, market: Market) -> bool:
        # A function that has a warm process already takes only cards that are free.
        if ready.priority <= self._yields_above or (request.pool and request.avoid):
            return False
        # Jobs that were already told to stop are as good as gone.
        leaving = {each.job for host in market.hosts for each in host.running if each.stopping}
        leaving |= {each.job for each in self._plan.preemptions}
        hosts = [preempting.without(host, leaving) for host in market.hosts]
        if not (found := preempting.cheapest(request, ready.priority, hosts)):
            return False
        members = gangs.members_for(request, found.spots)
        if self._ledger.over_cap(ready, job, members):
            return False
        self._ledger.hold(job, Hold(members, ready.priority, -math.inf, True))
        self._plan.preemptions += [Preemption(each.job, each.token, job) for each in found.victims]
        return True

    @functools.cached_property
    def _yields_above(self) -> float:
        return min([host.yields_above for host in self._situation.hosts], default=math.inf)


def _packing_may_help(situation: Situation, first: Plan) -> bool:
    """Not if no waiting job would have fitted even before, unless it collects several cards."""
    members = [member for placement in first.placements for member in placement.members]
    hosts = first.ledger.hosts
    if not any(b.vram_mb < hosts[m.host].largest_card_mb for m in members for b in m.bookings):
        return False
    before = Market(situation.hosts)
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
