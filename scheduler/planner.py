"""The planner turns a cluster state into a plan. It does no I/O and reads no clock.

The scheduler, `why`, `--dry-run` and the simulator all call `plan`.
"""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from operator import attrgetter

from vramq.broker.model import fit
from vramq.broker.model.cluster_state import ClusterState
from vramq.broker.model.constants import Strategy
from vramq.broker.model.hosts import Host
from vramq.scheduler import strategies
from vramq.scheduler.preemption import (
    for_owner_reservations,
)
from vramq.scheduler.queue_index import Walk
from vramq.scheduler.queue_pass import Plan, QueuePass
from vramq.scheduler.strategies import Cost, HostSet, TightFit

_MOST_ERRORS = 8
# `auto` packs once less than this share of the cards is idle. A higher share leaves more room for
# the jobs to come, and a lower one lets more jobs run at full speed.
_SCARCE_SHARE = 1 / 3
_COSTS: dict[Strategy, Cost] = {
    "first-fit": strategies.first_fit,
    "worst-fit": strategies.worst_fit,
}


def plan(cluster: ClusterState, walks: Sequence[Walk] = ()) -> Plan:
    """Returns a plan. A ready set that raises an error is skipped, so it holds up no other job.

    On a long queue, the cluster state has only the first sets, and `walks` lead to the others.
    """
    cluster = replace(cluster, hosts=sorted(cluster.hosts, key=attrgetter("name")))
    sets = list(cluster.ready_sets)
    errors: dict[str, Exception] = {}

    def attempt(number_of_sets: int, walks: Sequence[Walk] = ()) -> Plan | Exception:
        try:
            return _plan(replace(cluster, ready_sets=sets[:number_of_sets]), walks)
        except Exception as error:
            return error

    result = attempt(len(sets), walks)
    if isinstance(result, Exception) and walks:
        sets = [*{each.id: each for each in chain(sets, *(w.visited for w in walks))}.values()]
        result = attempt(len(sets))
    while isinstance(result, Exception):
        # Sets are planned for together, so find the shortest prefix of them that raises. Its last
        # set is the one at fault.
        fewest = bisect.bisect(
            range(len(sets)), False, key=lambda number: isinstance(attempt(number), Exception)
        )
        if fewest == 0:
            raise result
        error = attempt(fewest)
        # Each search takes many plans, so after a few of them the rest of the queue must wait.
        end = fewest if len(errors) < _MOST_ERRORS else len(sets)
        errors[sets[fewest - 1].id] = error if isinstance(error, Exception) else result
        del sets[fewest - 1 : end]
        result = attempt(len(sets))
    result.errors = errors
    if cluster.owner_reservations:
        result.preemptions += for_owner_reservations(cluster)
    return result


def _plan(cluster: ClusterState, walks: Sequence[Walk]) -> Plan:
    def run(cost: Cost, label: str, avoids_slowing: bool = False) -> Plan:
        return QueuePass(cluster, walks, cost, label, avoids_slowing).run()

    strategy = cluster.policy.strategy
    if strategy == "best-fit":
        return run(TightFit.on(cluster.hosts), strategy)
    if strategy != "auto":
        return run(_COSTS[strategy], strategy)
    if _idle_cards_are_scarce(cluster):
        return run(TightFit.on(cluster.hosts), "auto, with few cards idle", avoids_slowing=True)
    first = run(strategies.Spread.on(cluster.hosts), strategy, avoids_slowing=True)
    # Sharing a card slows its jobs, so a quiet cluster packs only to let more of them start, or to
    # keep a card whole for one that waits.
    if _packing_may_help(cluster, first):
        wanted = _wanted_cards(first, first.ledger.hosts.values())
        packed = run(strategies.pack(wanted), "auto, packing for the queue")
        before = {each.job for each in first.placements}
        after = {each.job for each in packed.placements}
        if after > before or (after == before and _idle_cards(packed) > _idle_cards(first)):
            return packed
    return first


def _idle_cards_are_scarce(cluster: ClusterState) -> bool:
    """Returns False too if no card is idle, since packing then has none to keep whole."""
    spare = sum(map(attrgetter("unbooked_cards"), cluster.hosts))
    return bool(0 < spare < _SCARCE_SHARE * sum(map(attrgetter("open_cards"), cluster.hosts)))


def _packing_may_help(cluster: ClusterState, first: Plan) -> bool:
    """Returns whether a pass that packs jobs onto fewer cards could do better than `first`.

    That takes a job placed on part of a card, and a waiting job that could use that host and
    either needs several cards or might have fitted before the plan.
    """
    members = [member for placement in first.placements for member in placement.members]
    hosts = first.ledger.hosts
    if not any(b.vram_mb < hosts[m.host].largest_card_mb for m in members for b in m.bookings):
        return False
    if not _wanted_cards(first, (hosts[member.host] for member in members)):
        return False
    before = HostSet(cluster.hosts)
    return any(each.gpus > 1 or each.nodes or before.may_fit(each) for each in first.waiting)


def _wanted_cards(after: Plan, hosts: Iterable[Host]) -> set[str]:
    """Returns the cards on which more free VRAM could let a waiting job start."""
    requests = {strategies.fit_key(r): r for r in after.waiting if r.gpus}.values()
    wanted: set[str] = set()
    for host in hosts:
        left = {card.uuid for card in host.inventory.cards}
        for request in requests:
            if not left:
                break
            if fit.host_has_room(request, host):
                uuids = {card.uuid for card in fit.suitable_cards(request, host.inventory.cards)}
                wanted |= uuids
                left -= uuids
    return wanted


def _idle_cards(plan: Plan) -> int:
    return sum(map(fit.idle_cards, plan.ledger.hosts.values()))
