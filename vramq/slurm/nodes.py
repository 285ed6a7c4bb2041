"""A host as Slurm's listings describe it."""

import re
from collections import Counter

from vramq.broker.config.options import Options
from vramq.broker.model import fit
from vramq.broker.model.hosts import Host
from vramq.broker.model.policy import Policy
from vramq.broker.model.specs import Request

_SHORT_STATES = {
    "allocated": "alloc",
    "mixed": "mix",
    "drained": "drain",
    "draining": "drng",
    "reserved": "resv",
}


def states(host: Host, now: int) -> list[str]:
    """Returns the state, and then Slurm's flag for a node in a reservation that has begun."""
    is_reserved = any(kept.begin_at <= now < kept.until_at for kept in host.reserved)
    return [_base_state(host), *["reserved"] * is_reserved]


def state(host: Host, now: int) -> str:
    """Returns the state in one word. As in Slurm, a reservation shows only on an idle node."""
    found = states(host, now)
    return found[-1] if found[0] == "idle" else found[0]


def _base_state(host: Host) -> str:
    if host.status == "offline":
        return "down"
    is_busy = bool(host.booked.get("jobs"))
    if not host.takes_jobs:
        return "draining" if is_busy else "drained"
    has_room = any(fit.rooms(host)) if host.inventory.cards else cores(host)[1]
    is_open = has_room and not host.booked.get("exclusive")
    return "idle" if not is_busy else "mixed" if is_open else "allocated"


def shortened(state: str) -> str:
    return _SHORT_STATES.get(state, state)


def cores(host: Host) -> tuple[int, int, int]:
    """Returns the cores that are booked, idle and out of service."""
    total = host.inventory.millicores // 1000
    booked = total if host.booked.get("exclusive") else host.booked.get("millicores", 0) // 1000
    return (booked, total - booked, 0) if host.takes_jobs else (booked, 0, total - booked)


def gres(host: Host) -> str:
    models = Counter(re.sub(r"\W+", "_", card.model.lower()) for card in host.inventory.cards)
    return ",".join(f"gpu:{model}:{number}" for model, number in models.items()) or "(null)"


def booked_cards(host: Host) -> int:
    return sum(host.booked_mb(card) > 0 for card in host.inventory.cards)


def features(host: Host) -> str:
    return ",".join(map("=".join, host.inventory.capabilities.items())) or "(null)"


def reason(host: Host) -> str | None:
    return host.drain_reason(None) or host.reason


def load(host: Host) -> str:
    return f"{host.reading.cpu_percent / 100 * sum(cores(host)):.2f}"


def free_mb(host: Host) -> int:
    return round(host.inventory.mem_mb * (1 - host.reading.memory_percent / 100))


def is_in(partition: str, policy: Policy, host: Host) -> bool:
    request = Request.from_options(Options.parse(policy.preset_options().get(partition, {})))
    needs_cards = request.gpu_type or request.vram_mb
    has_cards = not needs_cards or fit.card_groups(request, host.inventory.cards)
    return bool(fit.could_host(request, host.inventory) and has_cards)
