"""Usage: scontrol [-o] COMMAND

show job [ID]   show node [LIST]   show partition [NAME]   show hostnames [LIST]   show config
requeue IDS     hold IDS           release IDS             ping
update JobId=ID TimeLimit=[+]TIME ArrayTaskThrottle=N
"""

import functools
import os
from collections.abc import Callable, Mapping
from datetime import timedelta

from vramq.broker.errors import Error, InputError, suggestion
from vramq.broker.model.jobs import JobRecord
from vramq.broker.model.states import LIVE_STATES
from vramq.broker.text import printable
from vramq.commands.context import current_service
from vramq.service import Service, changes
from vramq.service.models import Changes, JobFilter, Selection, Update
from vramq.slurm import descriptions, jobs
from vramq.slurm.flags import VERSION, Table, number, unsupported
from vramq.slurm.rows import Listing, partitions
from vramq.slurm.squeue import SHOWN_AFTER_END_S
from vramq.slurm.values import parse_hosts, parse_limit

_FLAGS = Table.of("scontrol")
_COMMANDS = (
    "Use show job, node, partition, hostnames or config, or requeue, hold, release or update."
)
_KINDS = {
    **dict.fromkeys(["job", "jobid"], "job"),
    **dict.fromkeys(["node", "nodename"], "node"),
    **dict.fromkeys(["part", "partition", "partitionname"], "partition"),
}
_CHANGEABLE = {"timelimit", "arraytaskthrottle"}
_CONFIG = {
    "ClusterName": "vramq",
    "JobRequeue": 1,
    "KillWait": "30 sec",
    "MaxArraySize": jobs.MOST_ARRAY_TASKS + 1,
    "MinJobAge": f"{SHOWN_AFTER_END_S} sec",
    "SLURM_VERSION": VERSION,
}


def main(words: list[str]) -> int:
    flags, rest = _FLAGS.parse(words, mixed=True)
    keywords = [word.lower() for word in rest]
    match keywords:
        case ["show", "hostname" | "hostnames", *_]:
            hosts = ",".join(rest[2:]) or os.environ.get("SLURM_JOB_NODELIST")
            if not hosts:
                raise InputError("host list is empty. Give one, like gpu[01-04].")
            print(*map(printable, parse_hosts(hosts)), sep="\n")
        case ["show", "config" | "conf"]:
            print(*(f"{name:23} = {value}" for name, value in _CONFIG.items()), sep="\n")
        case ["show", what, *_] if kind := _KINDS.get(what.partition("=")[0].removesuffix("s")):
            names = ",".join(filter(None, [rest[1].partition("=")[2], *rest[2:]]))
            _show(kind, names, is_one_line="oneliner" in flags)
        case ["ping"]:
            current_service().now()
            print("Slurmctld(primary) at vramq is UP")
        case ["requeue" | "hold" | "uhold" | "release" as verb, _, *_]:
            service = current_service()
            ids = jobs.split_ids(word.removeprefix("jobid=") for word in keywords[1:])
            _CHANGES[verb](service, _named(service, ids))
        case ["update", *pairs]:
            _update(current_service(), dict(pair.partition("=")[::2] for pair in pairs))
        case _:
            raise unsupported(f"`{' '.join(['scontrol', *rest])}`", _COMMANDS)
    return 0


def _named(service: Service, ids: list[str]) -> list[JobRecord]:
    return jobs.named(service, jobs.as_meant_here(ids), must_exist=True)


def _change(name: str, change: Callable[[Selection], Changes], records: list[JobRecord]) -> None:
    for id, refusal in change(jobs.selection(records)).refused.items() if records else ():
        raise Error(changes.describe_refusal(name, id, refusal))


def _requeue(service: Service, records: list[JobRecord]) -> None:
    for job in records:
        if jobs.label(job, "requeue") == "no":
            raise Error(f"Job {job.id} was submitted with --no-requeue. Submit it anew.")
    _change("requeue", service.requeue, [job for job in records if not job.ended])
    _change("retry", service.retry, [job for job in records if job.ended])


def _hold(service: Service, records: list[JobRecord]) -> None:
    # Of an array, only the tasks that still wait are held.
    _change("hold", service.hold, [job for job in records if job.state == "queued"] or records)


def _release(service: Service, records: list[JobRecord]) -> None:
    live = [job for job in records if not job.ended] or records
    _change("release", service.release, [job for job in live if not job.unmet])
    for id in (job.id for job in live if job.unmet):
        raise Error(f"Job {id} has a dependency that failed. To run it anyway: vramq release {id}")


_CHANGES = {"requeue": _requeue, "hold": _hold, "uhold": _hold, "release": _release}


def _update(service: Service, pairs: Mapping[str, str]) -> None:
    if "dependency" in pairs:
        fix = "If the dependency has failed, `vramq release ID` runs the job anyway."
        raise unsupported("Changing a dependency", fix)
    ids, limit = pairs.get("jobid") or pairs.get("job"), pairs.get("timelimit")
    seconds = limit and parse_limit(limit.removeprefix("+"))
    changed = pairs.keys() - {"jobid", "job"}
    if not (ids and changed and changed <= _CHANGEABLE) or ("timelimit" in pairs and not seconds):
        fix = "Give JobId with ArrayTaskThrottle or a finite TimeLimit, or use `vramq update`."
        raise unsupported("That update", fix)
    records = _named(service, jobs.split_ids([ids]))
    records = [job for job in records if not job.ended] or records
    if (cap := number(dict(pairs), "arraytaskthrottle", 0)) is not None:
        _change_to(service, records, max_running=cap or jobs.MOST_ARRAY_TASKS)
    if limit and seconds and not limit.startswith("+"):
        _change_to(service, records, time=timedelta(seconds=seconds))
    elif seconds:
        for job in records:
            if before := job.shape.request.time_s:
                _change_to(service, [job], time=timedelta(seconds=before + seconds))


def _change_to(service: Service, records: list[JobRecord], **options: object) -> None:
    _change("update", functools.partial(service.update, update=Update.parse(options)), records)


def _describe(service: Service, kind: str, names: str) -> list[descriptions.Lines]:
    if kind == "job":
        ids = jobs.split_ids([names])
        records = _named(service, ids) if ids else service.list_jobs(JobFilter(LIVE_STATES)).jobs
        return [*map(descriptions.of_job, Listing(service).rows(records, {}))]
    policy, hosts = service.policy(), service.hosts()
    if kind == "node":
        now = service.now()
        known = {host.name: descriptions.of_node(host, policy, now) for host in hosts}
    else:
        # Without presets, any name is a partition that has all hosts.
        shown = partitions(policy) if policy.presets or not names else parse_hosts(names)
        known = {name: descriptions.of_partition(name, policy, hosts) for name in shown}
    if unknown := [name for name in parse_hosts(names) if name not in known]:
        raise Error(f"{kind.title()} {unknown[0]} not found. {suggestion(unknown[0], known)}")
    return [known[name] for name in parse_hosts(names) or known]


def _show(kind: str, names: str, *, is_one_line: bool) -> None:
    if not (found := _describe(current_service(), kind, names)):
        print(f"No {kind}s in the system")
    for each in found:
        lines = (" ".join(f"{k}={v}" for k, v in line.items()) for line in each if line)
        separator, end = (" ", "\n") if is_one_line else ("\n   ", "\n\n")
        print(*map(printable, lines), sep=separator, end=end)
