"""Usage: sinfo [OPTIONS]

Lists vramq's hosts by partition. Hosts that agree in every column share a line.

  -N  -p PARTITIONS  -n HOSTS  -t STATES  -s  -h  -o '%P %G'  -O NodeList,Gres
"""

import os
from collections.abc import Callable
from typing import NamedTuple

from vramq.broker.model.hosts import Host
from vramq.commands.context import current_service
from vramq.slurm import columns, nodes
from vramq.slurm.columns import Field
from vramq.slurm.flags import VERSION, Flags, Table, from_variables, listed
from vramq.slurm.rows import partitions
from vramq.slurm.values import format_duration, parse_hosts

_FLAGS = Table.of("sinfo")
_VARIABLES = {"SINFO_PARTITION": "partition", "SINFO_SORT": "sort"}
# Slurm fits the columns of partitions and nodes to the longest name.
_FORMATS = {
    ("list-reasons", "long"): "%20E %12U %19H %6t %N",
    ("list-reasons",): "%20E %9u %19H %N",
    ("summarize",): "%{partition}P %.5a %.10l %.16F %N",
    ("Node", "long"): "%{node}N %.6D %.{partition}P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E",
    ("Node",): "%{node}N %.6D %.{partition}P %6t",
    ("long",): "%{partition}P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N",
    (): "%{partition}P %.5a %.10l %.6D %.6t %N",
}


class Line(NamedTuple):
    partition: str
    is_default: bool
    limit_s: float | None
    default_s: float | None
    hosts: list[Host]
    now: int


def _nodes(host: Host) -> tuple[int, int, int]:
    is_busy = bool(host.booked.get("jobs"))
    return is_busy, host.takes_jobs and not is_busy, not (host.takes_jobs or is_busy)


def _totals(triples: list[tuple[int, int, int]]) -> str:
    sums = [sum(triple[position] for triple in triples) for position in range(3)]
    return "/".join(map(str, [*sums, sum(sums)]))


def _clock(seconds: float | None, otherwise: str) -> str:
    return format_duration(seconds, is_short=True) if seconds else otherwise


def _of_host(letter: str, title: str, value: Callable[[Host], object]) -> Field:
    return _of_host_now(letter, title, lambda host, _: value(host))


def _of_host_now(letter: str, title: str, value: Callable[[Host, int], object]) -> Field:
    return Field(
        letter, title, lambda line: value(line.hosts[0], line.now) if line.hosts else "n/a"
    )


_SUMMED = {
    "nodes": Field("D", "NODES", lambda line: len(line.hosts)),
    "nodelist": Field("N", "NODELIST", lambda line: ",".join(host.name for host in line.hosts)),
    "nodeaiot": Field("F", "NODES(A/I/O/T)", lambda line: _totals([*map(_nodes, line.hosts)])),
    "nodeai": Field(
        "A", "NODES(A/I)", lambda line: _totals([*map(_nodes, line.hosts)]).rsplit("/", 2)[0]
    ),
    "cpusstate": Field("C", "CPUS(A/I/O/T)", lambda line: _totals([*map(nodes.cores, line.hosts)])),
}
FIELDS = _SUMMED | {
    "partition": Field("P", "PARTITION", lambda line: line.partition + "*" * line.is_default),
    "partitionname": Field("R", "PARTITION", lambda line: line.partition),
    "available": Field("a", "AVAIL", lambda _: "up"),
    "time": Field("l", "TIMELIMIT", lambda line: _clock(line.limit_s, "infinite")),
    "defaulttime": Field("L", "DEFAULTTIME", lambda line: _clock(line.default_s, "n/a")),
    "cluster": Field("V", "CLUSTER", lambda _: "vramq"),
    "version": Field("v", "VERSION", lambda _: VERSION),
    "nodehost": _of_host("n", "HOSTNAMES", lambda host: host.name),
    "nodeaddr": _of_host("o", "NODE_ADDR", lambda h: h.inventory.address or h.inventory.hostname),
    "statecompact": _of_host_now("t", "STATE", lambda *at: nodes.shortened(nodes.state(*at))),
    "statelong": _of_host_now("T", "STATE", nodes.state),
    "statecomplete": _of_host_now("", "STATECOMPLETE", lambda *at: "+".join(nodes.states(*at))),
    "cpus": _of_host("c", "CPUS", lambda host: sum(nodes.cores(host))),
    "socketcorethread": _of_host("z", "S:C:T", lambda host: f"{sum(nodes.cores(host))}:1:1"),
    "cpusload": _of_host("O", "CPU_LOAD", nodes.load),
    "memory": _of_host("m", "MEMORY", lambda host: host.inventory.mem_mb),
    "allocmem": _of_host("", "ALLOCMEM", lambda host: host.booked.get("mem_mb", 0)),
    "freemem": _of_host("e", "FREE_MEM", nodes.free_mb),
    "gres": _of_host("G", "GRES", nodes.gres),
    "gresused": _of_host("", "GRES_USED", lambda host: f"gpu:{nodes.booked_cards(host)}"),
    "features": _of_host("f", "AVAIL_FEATURES", nodes.features),
    "features_act": _of_host("b", "ACTIVE_FEATURES", nodes.features),
    "reason": _of_host("E", "REASON", lambda host: nodes.reason(host) or "none"),
    **columns.fixed("all", "g:Groups S:AllocNodes"),
    **columns.fixed("no", "r:Root"),
    **columns.fixed("NO", "h:OverSubscribe"),
    **columns.fixed("0", "d:Disk=TMP_DISK"),
    **columns.fixed("1", "w:Weight I:PriorityJobFactor=PRIO_JOB_FACTOR p:PriorityTier=PRIO_TIER"),
    **columns.fixed("1-infinite", "s:Size=JOB_SIZE"),
    **columns.fixed("UNLIMITED", "B:MaxCPUsPerNode=MAX_CPUS_PER_NODE"),
    **columns.fixed("OFF", "M:PreemptMode=PREEMPT_MODE"),
    **columns.fixed("Unknown", "H:TimeStamp u:User U:UserLong=USER"),
    **columns.fixed("N/A", "X:Sockets Y:Cores Z:Threads Comment Extra Port"),
}


def main(words: list[str]) -> int:
    flags = from_variables(_VARIABLES) | _FLAGS.parse_all(words)
    service = current_service()
    policy, now = service.policy(), service.now()
    hosts = [host for host in service.hosts() if _is_wanted(host, now, flags)]
    known, wanted = partitions(policy), listed(flags, "partition")
    # Without presets, any name is a partition that has all hosts.
    shown = [name for name in wanted if name in known or not policy.presets] if wanted else known
    usual = next(form for names, form in _FORMATS.items() if flags.keys() >= set(names)).format(
        partition=max([9, *(len(name) + 1 for name in shown)]),
        node=max([8, *(len(host.name) for host in hosts)]) + 1,
    )
    chosen = columns.chosen(flags, FIELDS, os.environ.get("SINFO_FORMAT") or usual)
    compared = [column.field.value for column in chosen if column.field not in _SUMMED.values()]

    lines: dict[object, Line] = {}
    for name in shown:
        members = [[host] for host in hosts if nodes.is_in(name, policy, host)]
        for some in members or ([] if flags.keys() & {"list-reasons", "Node"} else [[]]):
            line = Line(name, name == known[0], policy.max_time, policy.default_time, some, now)
            key = (name, some[0].name) if "Node" in flags else (*(f(line) for f in compared),)
            first = lines.setdefault(key, line._replace(hosts=[]))
            first.hosts.extend(host for host in some if host not in first.hosts)
    rows = [*lines.values()]
    columns.sort(rows, [key.lstrip("#") for key in listed(flags, "sort")], FIELDS)
    columns.print_rows(flags, chosen, rows)
    return 0


def _is_wanted(host: Host, now: int, flags: Flags) -> bool:
    names, states = parse_hosts(flags.get("nodes", "")), {*map(str.lower, listed(flags, "states"))}
    is_silent, own = host.status == "offline", nodes.states(host, now)
    return (
        host.name in (names or [host.name])
        and bool(not states or states & {"all", *own, *map(nodes.shortened, own)})
        and not ("dead" in flags and not is_silent)
        and not ("responding" in flags and is_silent)
        and not ("list-reasons" in flags and host.takes_jobs)
    )
