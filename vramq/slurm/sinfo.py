"""Usage: sinfo [OPTIONS]

Lists vramq's hosts by partition. Hosts that agree in every column share a line.

  -N  -p PARTITIONS  -n HOSTS  -t STATES  -s  -h  -o '%P %G'  -O NodeList,Gres
"""

import os
import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from vramq.broker.config.options import Options
from vramq.broker.model import fit
from vramq.broker.model.hosts import Host
from vramq.broker.model.specs import Request
from vramq.commands.context import current_service
from vramq.slurm import columns
from vramq.slurm.columns import Field
from vramq.slurm.flags import Table, listed
from vramq.slurm.rows import partitions
from vramq.slurm.values import format_duration, parse_hosts

_FLAGS = Table(
    "a:all M:clusters= e:exact o:format= O:Format= l:long N:Node n:nodes= h:noheader noconvert",
    "p:partition= t:states= s:summarize",
)
_USUAL = "%9P %.5a %.10l %.6D %.6t %N"
_FORMATS = {
    "long": "%20N %.6D %9P %.11T %.4c %.8m %.10l %G",
    "Node": "%20N %.6D %9P %6t",
    "summarize": "%9P %.5a %.10l %.16F  %N",
}
_SHORT_STATES = {"allocated": "alloc", "mixed": "mix", "drained": "drain", "draining": "drng"}


class Line(NamedTuple):
    partition: str
    is_default: bool
    limit_s: float | None
    hosts: list[Host]


def _state(host: Host) -> str:
    if host.status == "offline":
        return "down"
    is_busy = bool(host.booked.get("jobs"))
    if not host.takes_jobs:
        return "draining" if is_busy else "drained"
    has_room = any(fit.rooms(host)) if host.inventory.cards else _cores(host)[1]
    return "idle" if not is_busy else "mixed" if has_room else "allocated"


def _short_state(host: Host) -> str:
    return _SHORT_STATES.get(_state(host), _state(host))


def _cores(host: Host) -> tuple[int, int, int]:
    """Returns the cores that are booked, idle and out of service."""
    booked = host.booked.get("millicores", 0) // 1000
    rest = host.inventory.millicores // 1000 - booked
    return (booked, rest, 0) if host.takes_jobs else (booked, 0, rest)


def _nodes(host: Host) -> tuple[int, int, int]:
    is_busy = bool(host.booked.get("jobs"))
    return is_busy, host.takes_jobs and not is_busy, not (host.takes_jobs or is_busy)


def _totals(triples: list[tuple[int, int, int]]) -> str:
    sums = [sum(triple[position] for triple in triples) for position in range(3)]
    return "/".join(map(str, [*sums, sum(sums)]))


def _gres(host: Host) -> str:
    models = Counter(re.sub(r"\W+", "_", card.model.lower()) for card in host.inventory.cards)
    return ",".join(f"gpu:{model}:{number}" for model, number in models.items()) or "(null)"


def _booked_cards(host: Host) -> int:
    return sum(host.booked_mb(card) > 0 for card in host.inventory.cards)


def _features(host: Host) -> str:
    return ",".join(map("=".join, host.inventory.capabilities.items())) or "(null)"


def _limit(line: Line) -> str:
    return format_duration(line.limit_s, is_short=True) if line.limit_s else "infinite"


def _of_host(letter: str, title: str, value: Callable[[Host], object]) -> Field:
    return Field(letter, title, lambda line: value(line.hosts[0]) if line.hosts else "n/a")


_SUMMED = {
    "nodes": Field("D", "NODES", lambda line: len(line.hosts)),
    "nodelist": Field("N", "NODELIST", lambda line: ",".join(host.name for host in line.hosts)),
    "nodeaiot": Field("F", "NODES(A/I/O/T)", lambda line: _totals([*map(_nodes, line.hosts)])),
    "cpusstate": Field("C", "CPUS(A/I/O/T)", lambda line: _totals([*map(_cores, line.hosts)])),
}
_FIELDS = _SUMMED | {
    "partition": Field("P", "PARTITION", lambda line: line.partition + "*" * line.is_default),
    "partitionname": Field("R", "PARTITION", lambda line: line.partition),
    "available": Field("a", "AVAIL", lambda _: "up"),
    "time": Field("l", "TIMELIMIT", _limit),
    "nodehost": _of_host("n", "HOSTNAMES", lambda host: host.name),
    "statecompact": _of_host("t", "STATE", _short_state),
    "statelong": _of_host("T", "STATE", _state),
    "cpus": _of_host("c", "CPUS", lambda host: host.inventory.millicores // 1000),
    "memory": _of_host("m", "MEMORY", lambda host: host.inventory.mem_mb),
    "gres": _of_host("G", "GRES", _gres),
    "gresused": _of_host("", "GRES_USED", lambda host: f"gpu:{_booked_cards(host)}"),
    "features": _of_host("f", "AVAIL_FEATURES", _features),
    "reason": _of_host(
        "E", "REASON", lambda host: host.drain_reason(None) or host.reason or "none"
    ),
}


def main(words: list[str]) -> int:
    flags = _FLAGS.parse_all(words)
    usual = next((form for name, form in _FORMATS.items() if name in flags), _USUAL)
    chosen = columns.chosen(flags, _FIELDS, os.environ.get("SINFO_FORMAT") or usual)
    compared = [column.field.value for column in chosen if column.field not in _SUMMED.values()]
    names, states = parse_hosts(flags.get("nodes", "")), {*map(str.lower, listed(flags, "states"))}

    service = current_service()
    policy = service.policy()
    hosts = [host for host in service.hosts() if host.name in (names or [host.name])]
    hosts = [host for host in hosts if not states or states & {_state(host), _short_state(host)}]
    known, wanted = partitions(policy), listed(flags, "partition")
    # Without presets, any name is a partition that has all hosts.
    shown = [name for name in wanted if name in known or not policy.presets] if wanted else known
    lines: dict[object, Line] = {}
    for name in shown:
        request = Request.from_options(Options.parse(policy.preset_options().get(name, {})))
        members = [host for host in hosts if _could_run(request, host)]
        for some in [[host] for host in members] or [[]]:
            line = Line(name, name == known[0], policy.max_time, some)
            key = (
                (name, some[0].name)
                if some and "Node" in flags
                else (*(f(line) for f in compared),)
            )
            first = lines.setdefault(key, line._replace(hosts=[]))
            first.hosts.extend(host for host in some if host not in first.hosts)
    columns.print_rows(flags, chosen, lines.values())
    return 0


def _could_run(request: Request, host: Host) -> bool:
    needs_cards = request.gpu_type or request.vram_mb
    has_cards = not needs_cards or fit.card_groups(request, host.inventory.cards)
    return bool(fit.could_host(request, host.inventory) and has_cards)
