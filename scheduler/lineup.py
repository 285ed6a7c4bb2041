"""The head of the queue in the planner's order, with the main reason that each job waits."""

import heapq
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from broker import fit
from broker.hosts import Host
from broker.ready import ReadySet
from broker.situation import Situation
from broker.specs import Request
from broker.text import count
from scheduler import explaining, planner
from scheduler.ordering import Ranker


class Turn(NamedTuple):
    job: int
    reason: str
    follows: bool
    """It waits only because a like job does."""
    followers: int
    """Like jobs behind it that the planner does not see yet."""
    error: Exception | None = None
    """What kept it from being planned for, or explained."""


def first_turns(situation: Situation, most: int) -> list[Turn]:
    plan = planner.plan(situation)
    placed = {placement.job for placement in plan.placements}
    roomiest = sorted(situation.hosts, key=lambda host: (host.takes_jobs, fit.rooms(host)))[::-1]
    leaders: dict[str, int] = {}
    faulty = [ready for ready in situation.ready_sets if ready.id in plan.faults]
    turns = [_faulty_turn(ready, plan.faults[ready.id]) for ready in faulty]
    situation = plan.without_faults(situation)
    for ready, position in itertools.islice(_in_order(situation), most):
        job = ready.heads[position].id
        if job in placed:
            reason = "It has room, and is next to start."
        elif (leader := leaders.setdefault(ready.id, job)) != job:
            reason = f"Behind job {leader}, which needs the same."
        else:
            try:
                reason = _reason(situation, plan, roomiest, ready, job)
            except Exception as error:
                turns.append(_faulty_turn(ready, error))
                continue
        follows = leaders.get(ready.id, job) != job
        is_last = position + 1 == len(ready.heads)
        turns.append(Turn(job, reason, follows, ready.size - len(ready.heads) if is_last else 0))
    return turns


def _faulty_turn(ready: ReadySet, error: Exception) -> Turn:
    return Turn(ready.heads[0].id, explaining.fault(error), False, ready.size - 1, error)


def _in_order(situation: Situation) -> Iterator[tuple[ReadySet, int]]:
    """As they would start, were there room for all. Each start counts against its owner."""
    ranker = Ranker(situation)
    line = [(ranker.rank(ready, ready.heads[0]), 0, ready) for ready in situation.ready_sets]
    heapq.heapify(line)
    while line:
        rank, position, ready = heapq.heappop(line)
        if (again := ranker.rank(ready, ready.heads[position])) > rank:
            heapq.heappush(line, (again, position, ready))
            continue
        yield ready, position
        ranker.note_start(ready)
        if (position := position + 1) < len(ready.heads):
            heapq.heappush(line, (ranker.rank(ready, ready.heads[position]), position, ready))


def _reason(
    situation: Situation, plan: planner.Plan, hosts: list[Host], ready: ReadySet, job: int
) -> str:
    """What is in the way on the hosts that come nearest to having room."""
    request = ready.request(situation.hosts)
    verdicts = " ".join(explaining.verdicts(plan, job, ready))
    if found := explaining.why_never(situation, request) or verdicts:
        return found
    binding = plan.ledger.binding(job, ready.priority, request.time_s)
    able = (host for host in hosts if not fit.why_no_member(request, [host.inventory]))
    for host in itertools.islice(able, request.nodes or 1):
        if obstacles := explaining.obstacles(request, host):
            return _shortfall(request, host) or obstacles[0]
        if kept := explaining.kept(plan, binding, host):
            return kept
    return (
        "The cards have too little room together."
        if request.shard_layers
        else "Jobs ahead take the room."
    )


def _shortfall(request: Request, host: Host) -> str | None:
    """For a job that needs several cards, of which no single one is the obstacle."""
    if request.gpus < 2 or not fit.host_has_room(request, host):
        return None
    cards = fit.suitable_cards(request, host.inventory.cards)
    roomy = sum(fit.card_has_room(request, host, card) for card in cards)
    return f"{host.name} has room on {count(roomy, 'card')}, and it needs {request.gpus} alike."
