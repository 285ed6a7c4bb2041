"""The rule for what fits a card and a host, now or ever."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from vramq.broker.model import busy
from vramq.broker.model.hosts import Card, CardReading, Host, Inventory, Reading
from vramq.broker.model.policy import Policy
from vramq.broker.model.specs import Request
from vramq.broker.text import count, printable, quoted
from vramq.broker.units import GIB, format_size

# A card counts as idle while outside processes, such as a desktop, hold no more than this. A higher
# value lets a whole-card job start beside someone's notebook.
DESKTOP_MB = 512
# Each shard needs this much for its CUDA context and activations.
SHARD_OVERHEAD_MB = GIB
FULL_RAM_PERCENT = 90
# Every CUDA context is larger than this.
_NO_CONTEXT_MB = 200

_SOLD_GIB = (
    *(2, 3, 4, 5, 6, 8, 10, 11, 12, 16, 20, 24, 32, 40, 48, 64, 72, 80, 94, 96),
    *(141, 144, 180, 192, 288),
)
# ECC takes a sixteenth of some cards, and the driver reserves a little more.
_LEAST_USABLE_SHARE = 0.9


def advertised_mb(card: Card) -> int:
    """Returns the size that the card is sold as, such as 24G for 23.6 usable GiB."""
    sold = next((size * GIB for size in _SOLD_GIB if size * GIB >= card.capacity_mb), 0)
    if sold and card.capacity_mb >= sold * _LEAST_USABLE_SHARE:
        return sold
    return math.ceil(card.capacity_mb / GIB) * GIB


def is_sold_size(vram_mb: int | None) -> bool:
    return (vram_mb or 0) / GIB in _SOLD_GIB


def booking_mb(request: Request, card: Card) -> int:
    """Returns what the request would book on this card, which may exceed its capacity."""
    if request.vram_mb is None:
        return card.capacity_mb
    if request.vram_mb <= card.capacity_mb:
        return card.capacity_mb if card.exclusive else request.vram_mb
    will_do = request.least_mb is not None and request.least_mb <= card.capacity_mb
    if will_do or request.vram_mb == advertised_mb(card):
        return card.capacity_mb
    return request.vram_mb


def unified_mb(request: Request, card: Card, booked_mb: int) -> int:
    """Returns the RAM that a booking takes. A whole card includes the job's own --mem."""
    return min(booked_mb, card.capacity_mb - request.mem_mb) if card.unified else 0


def _needed_mb(request: Request, card: Card) -> int:
    """Returns the room that the request needs on the card, with its --mem on unified memory."""
    booked_mb = booking_mb(request, card)
    return (
        booked_mb + request.mem_mb if card.unified and booked_mb < card.capacity_mb else booked_mb
    )


def free_mb(host: Host, card: Card) -> int:
    reading = host.card_reading(card)
    free = card.capacity_mb - host.booked_mb(card) - reading.excess_mb - reading.outside_mb
    if card.unified:
        free = min(free, host.inventory.mem_mb - host.booked.get("mem_mb", 0))
    return max(0, free)


def is_idle(host: Host, card: Card) -> bool:
    tolerated_mb = _NO_CONTEXT_MB if card.exclusive else DESKTOP_MB
    return host.booked_mb(card) == 0 and free_mb(host, card) >= card.capacity_mb - tolerated_mb


def is_saturated(reading: CardReading) -> bool:
    return (reading.busy_percent or 0) >= busy.SATURATED


def card_has_room(request: Request, host: Host, card: Card) -> bool:
    if not _is_in_service(host, card):
        return False
    wanted = _needed_mb(request, card)
    if card.unified and wanted > host.inventory.mem_mb - host.booked.get("mem_mb", 0):
        return False
    if is_idle(host, card):
        return wanted <= card.capacity_mb
    if request.auto and wanted == card.capacity_mb and not (card.exclusive or host.booked_mb(card)):
        # The job wants a whole card only to be measured, and an outside process may never end.
        wanted = max(request.least_mb or 0, card.capacity_mb // 2)
    return wanted <= free_mb(host, card)


def rooms(host: Host) -> tuple[float, ...]:
    """Returns each usable card's free MiB, largest first. An idle card counts as infinite."""
    found: tuple[float, ...] | None = host.memo.get("rooms")
    if found is None:
        cards = (c for c in host.inventory.cards if host.takes_jobs and _is_in_service(host, c))
        sizes = (math.inf if is_idle(host, card) else free_mb(host, card) for card in cards)
        found = host.memo["rooms"] = tuple(sorted(sizes, reverse=True))
    return found


def total_room_mb(host: Host) -> float:
    if "total room" not in host.memo:
        host.memo["total room"] = sum(min(room, host.largest_card_mb) for room in rooms(host))
    total: float = host.memo["total room"]
    return total


def idle_cards(host: Host) -> int:
    return rooms(host).count(math.inf)


def idle_indices(host: Host) -> list[int]:
    cards = host.inventory.cards
    return [card.index for card in cards if _is_in_service(host, card) and is_idle(host, card)]


def may_hold(request: Request, rooms: Sequence[float]) -> bool:
    """Makes a quick first test, which fails only if these rooms cannot take the request."""
    gpus = request.gpus
    least_mb = (request.least_mb or 1) if request.auto else request.vram_mb or math.inf
    return (
        not gpus
        or bool(request.shard_layers)
        or (gpus <= len(rooms) and rooms[gpus - 1] >= least_mb)
    )


def ram_is_full(reading: Reading) -> bool:
    return reading.memory_percent > FULL_RAM_PERCENT


def host_has_room(request: Request, host: Host) -> bool:
    """Tells whether the host could take the job now, apart from VRAM."""
    inventory, booked = host.inventory, host.booked
    return (
        host.takes_jobs
        and booked.get("jobs", 0) < inventory.max_jobs
        and booked.get("millicores", 0) + request.millicores <= inventory.millicores
        and booked.get("mem_mb", 0) + request.mem_mb <= inventory.mem_mb
        and not ram_is_full(host.reading)
        and not is_port_booked(request, host)
        and not booked.get("jobs" if request.exclusive else "exclusive")
        and not (request.exclusive and _has_closed_card(request, inventory))
        and request.allows_host(inventory.name)
        and _has_capabilities(request, inventory)
    )


def _has_closed_card(request: Request, inventory: Inventory) -> bool:
    """A job that had the host to itself would keep a person from the card reserved for them."""
    return any(card.uuid in (request.avoid or ()) for card in inventory.cards)


def cards_of_whole_host(host: Host, chosen: Sequence[Card]) -> list[Card]:
    """Adds the other idle cards to those that an exclusive job needs."""
    if any(card.is_mig for card in chosen):
        return [*chosen]
    idle = idle_indices(host)
    return [c for c in host.inventory.cards if c in chosen or (c.index in idle and not c.is_mig)]


def is_port_booked(request: Request, host: Host) -> bool:
    return bool(request.port and host.booked.get(f"port:{request.port}"))


def could_host(request: Request, inventory: Inventory) -> bool:
    """Tells whether the host could take the job if it were idle, apart from cards."""
    return (
        request.allows_host(inventory.name)
        and _has_capabilities(request, inventory)
        and request.millicores <= inventory.millicores
        and request.mem_mb <= inventory.mem_mb
    )


def usable_cards(request: Request, host: Host) -> list[Card]:
    """Returns the cards that the job could get here once their current jobs have ended."""
    if not host.takes_jobs or not could_host(request, host.inventory):
        return []
    return suitable_cards(request, (c for c in host.inventory.cards if _is_in_service(host, c)))


def card_groups(request: Request, cards: Iterable[Card]) -> list[list[Card]]:
    """Returns the groups of cards of one model that could hold the request if they were empty."""
    groups = defaultdict(list)
    # A job gets at most one MIG instance, since instances cannot talk to each other.
    takes_several = request.gpus > 1 or request.is_gang
    for card in cards:
        if takes_several and card.is_mig:
            continue
        large_enough = _needed_mb(request, card) <= card.capacity_mb
        if large_enough and card.uuid not in (request.avoid or ()) and is_type(request, card):
            groups[card.model].append(card)
    return [group for group in groups.values() if len(group) >= request.gpus]


def suitable_cards(request: Request, cards: Iterable[Card]) -> list[Card]:
    return [card for group in card_groups(request, cards) for card in group]


def _is_in_service(host: Host, card: Card) -> bool:
    return not (host.card_problem(card) or host.drain_reason(card))


def _has_capabilities(request: Request, inventory: Inventory) -> bool:
    if request.has_image and not inventory.apptainer:
        return False
    return request.require.items() <= inventory.capabilities.items()


def is_type(request: Request, card: Card) -> bool:
    """Matches whole words, so that A10 does not match A100. Case and separators are ignored."""
    if request.gpu_type is None:
        return True
    models = (
        "[ _-]*".join(map(re.escape, re.sub("[ _-]", "", each)))
        for each in request.gpu_type.split("|")
    )
    pattern = rf"(?<![a-z0-9])({'|'.join(filter(None, models))})(?![a-z0-9])"
    return re.search(pattern, card.model, re.IGNORECASE) is not None


def why_never(request: Request, inventories: Sequence[Inventory]) -> str | None:
    """Returns why these hosts could not run the job even when idle, or None if they could."""
    # Most jobs suit the first host, and a check of a thousand hosts takes 20 ms.
    if len(inventories) > 1 and why_never(request, inventories[:1]) is None:
        return None
    problem = why_no_member(request, inventories)
    if problem or not request.is_gang:
        return problem
    able = [host for host in inventories if not why_no_member(request, [host])]
    if len(able) < (request.nodes or 0):
        return f"Only {count(len(able), 'host')} could take a member. Ask for fewer --nodes"
    if layers := request.shard_layers:
        cards = [card for host in able for card in suitable_cards(request, host.cards)]
        most = sum(layers_held(request, card.capacity_mb) for card in cards)
        if most < layers:
            return (
                f"The cards together hold {most} of its {layers} layers, "
                f"with {format_size(SHARD_OVERHEAD_MB)} of overhead each. Use a smaller model"
            )
    return None


def layers_held(request: Request, room_mb: int) -> int:
    layers, size_mb = request.shard_layers or 0, request.model_size_mb or 1
    return max(0, (room_mb - SHARD_OVERHEAD_MB) * layers // size_mb)


def why_over_cap(request: Request, policy: Policy, inventories: Iterable[Inventory]) -> str | None:
    """Returns why the job would exceed its owner's cap even if it ran alone, or None."""
    if not ((request.gpus or request.exclusive) and policy.has_caps):
        return None
    if request.exclusive:
        return _why_whole_hosts_pass_cap(request, policy, inventories)
    cards = [card for host in inventories for card in suitable_cards(request, host.cards)]
    number = request.gpus * (request.nodes or 1)
    sizes = [
        (request.model_size_mb or number * booking_mb(request, c), c.capacity_mb) for c in cards
    ]
    problems = [policy.cap_passed(size_mb / card_mb, size_mb) for size_mb, card_mb in sizes]
    if problems and all(problems):
        return f"Even alone it would hold {problems[0]}. Ask for less"
    return None


def _why_whole_hosts_pass_cap(
    request: Request, policy: Policy, inventories: Iterable[Inventory]
) -> str | None:
    able = (host for host in inventories if not why_no_member(request, [host]))
    sizes = ([card.capacity_mb for card in host.cards if not card.is_mig] for host in able)
    taken = [size for each in sorted(sizes, key=len)[: request.nodes or 1] for size in each]
    problem = policy.cap_passed(len(taken), sum(taken))
    return problem and f"With all of a host's cards it would hold {problem}. Drop --exclusive"


def why_no_member(request: Request, inventories: Sequence[Inventory]) -> str | None:
    """Returns why none of these hosts could run even one member of the job, or None."""
    # A card is avoided only for a while, so it still counts here.
    if request.avoid:
        request = request.model_copy(update={"avoid": None})
    hosts = [host for host in inventories if request.host in (None, host.name)]
    if not hosts:
        names = _listed(host.name for host in inventories)
        return f"No host is named {quoted(request.host)}. Use one of: {names}"
    hosts = [host for host in hosts if request.allows_host(host.name)]
    if not hosts:
        return "Every host is excluded. Exclude fewer"
    if request.has_image and not any(host.apptainer for host in hosts):
        return "No suitable host has Apptainer, which --image needs. See `vramq doctor`"
    hosts = [host for host in hosts if _has_capabilities(request, host)]
    if not hosts:
        wanted = _listed(f"{key}={value}" for key, value in request.require.items())
        return f"No host offers {wanted}. Start a worker with that --capability"
    if request.gpus:
        if problem := _why_no_cards(request, hosts):
            return problem
        hosts = [host for host in hosts if card_groups(request, host.cards)]
    cores = max(host.millicores for host in hosts)
    if request.millicores > cores:
        return (
            f"No suitable host has {request.millicores / 1000:g} cores; "
            f"the most is {cores / 1000:g}. Ask for fewer"
        )
    hosts = [host for host in hosts if host.millicores >= request.millicores]
    ram = max(host.mem_mb for host in hosts)
    if request.mem_mb > ram:
        return (
            f"No suitable host has {format_size(request.mem_mb)} of RAM; "
            f"the most is {format_size(ram)}. Ask for less"
        )
    return None


def _why_no_cards(request: Request, hosts: Sequence[Inventory]) -> str | None:
    if any(card_groups(request, host.cards) for host in hosts):
        return None
    cards = [card for host in hosts for card in host.cards]
    if not cards:
        return (
            "No suitable host has a GPU. Use --gpus 0 for a CPU-only job, "
            "or simulate cards with `vramq up --fake-gpus 2x24G`"
        )
    if request.gpus > 1 or request.is_gang:
        cards = [card for card in cards if not card.is_mig]
        if not cards:
            return "All the cards are MIG instances, and a job gets at most one. Ask for one GPU"
    typed = [card for card in cards if is_type(request, card)]
    if not typed:
        models = _listed(card.model for card in cards)
        return f"No card is of type {quoted(request.gpu_type)}. Use one of: {models}"
    if request.vram_mb and all(booking_mb(request, card) > card.capacity_mb for card in typed):
        largest = max(card.capacity_mb for card in typed)
        return (
            f"No card holds {format_size(request.vram_mb)}; "
            f"the largest has {format_size(largest)} ({largest} MiB). Ask for less"
        )
    if all(_needed_mb(request, card) > card.capacity_mb for card in typed):
        pool = format_size(max(card.capacity_mb for card in typed))
        return f"--vram and --mem come from the same {pool} of unified memory. Ask for less in all"
    single = request.model_copy(update={"gpus": 1})
    whole = ([card for card in host.cards if not card.is_mig] for host in hosts)
    widest = max(len(group) for each in whole for group in card_groups(single, each))
    return (
        f"No host has {count(request.gpus, 'suitable GPU')} of one model; "
        f"the most is {widest}. Ask for fewer"
    )


def _listed(names: Iterable[str]) -> str:
    return printable(", ".join(sorted(set(names))), 200)
