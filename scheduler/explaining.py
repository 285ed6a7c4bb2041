"""Why a request finds no room now, host by host, by the rules that the planner goes by."""

from collections.abc import Iterator, Mapping, Sequence

from broker import fit
from broker.hosts import Card, Host
from broker.specs import Request
from broker.text import count
from broker.units import GIB, format_size

_JOBS_NAMED = 5


def obstacles(request: Request, host: Host, jobs_by_card: Mapping[str, Sequence[int]]) -> list[str]:
    """Sentences, for a host that could run the request if it were idle."""
    found = [f"{host.name} {obstacle}." for obstacle in _host_obstacles(request, host)]
    groups = fit.card_groups(request, host.inventory.cards) if request.gpus else []
    cards = [card for group in groups for card in group]
    roomy = [card for card in cards if fit.card_has_room(request, host, card)]
    if not fit.card_groups(request, roomy):
        blocked = sorted((c for c in cards if c not in roomy), key=lambda c: -fit.free_mb(host, c))
        found += [_card_obstacle(host, card, jobs_by_card.get(card.uuid, [])) for card in blocked]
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


def _card_obstacle(host: Host, card: Card, jobs: Sequence[int]) -> str:
    place, reading = f"{host.name} gpu{card.index}", host.card_reading(card)
    if problem := host.card_problem(card) or host.drain_reason(card):
        return f"{place} takes no jobs: {problem}."
    uses = []
    if booked := host.booked_mb(card):
        ids = ", ".join(map(str, jobs[:_JOBS_NAMED])) + (", …" if len(jobs) > _JOBS_NAMED else "")
        uses.append(f"{booked / GIB:.1f} booked by job{'s' if len(jobs) > 1 else ''} {ids}")
    if reading.excess_mb:
        uses.append(f"{reading.excess_mb / GIB:.1f} used beyond that")
    if reading.outside_mb:
        who = "; ".join(outsider.describe() for outsider in reading.outsiders)
        uses.append(
            f"{reading.outside_mb / GIB:.1f} used outside the queue" + (f" ({who})" if who else "")
        )
    alone = ", and takes one job at a time" if card.exclusive else ""
    return f"{place} has {fit.free_mb(host, card) / GIB:.1f} GiB{alone}: {', '.join(uses)}."
