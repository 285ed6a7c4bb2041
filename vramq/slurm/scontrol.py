"""Usage: scontrol [-o] COMMAND

show job [ID]   show hostnames [LIST]   show config   ping
requeue IDS     hold IDS                release IDS
update JobId=ID TimeLimit=[+]TIME
"""

import functools
import os
from collections.abc import Callable, Mapping
from datetime import timedelta

from vramq.broker.errors import Error, InputError
from vramq.broker.model.jobs import JobRecord
from vramq.broker.model.states import LIVE_STATES
from vramq.broker.text import printable
from vramq.commands.context import current_service
from vramq.service import Service, changes
from vramq.service.models import Changes, JobFilter, Selection, Update
from vramq.slurm import jobs
from vramq.slurm.flags import VERSION, Table, unsupported
from vramq.slurm.rows import Listing, Row, format_time, uid_of
from vramq.slurm.squeue import SHOWN_AFTER_END_S
from vramq.slurm.values import format_duration, parse_hosts, parse_limit

_FLAGS = Table("a:all M:clusters= d:details o:oneliner Q:quiet")
_COMMANDS = "Use show job, show hostnames, show config, requeue, hold, release or update."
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
        case ["show", what, *_] if what.partition("=")[0] in ("job", "jobs", "jobid"):
            ids = jobs.split_ids([what.partition("=")[2], *rest[2:]])
            _show_jobs(current_service(), ids, is_one_line="oneliner" in flags)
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
    if not (ids and limit and seconds) or len(pairs) > 2:
        raise unsupported(
            "That update", "Give JobId and a finite TimeLimit, or use `vramq update`."
        )
    records = _named(service, jobs.split_ids([ids]))
    for job in [job for job in records if not job.ended] or records:
        before = job.shape.request.time_s if limit.startswith("+") else 0
        if before is not None:
            new = Update.parse({"time": timedelta(seconds=before + seconds)})
            _change("update", functools.partial(service.update, update=new), [job])


def _show_jobs(service: Service, ids: list[str], *, is_one_line: bool) -> None:
    records = _named(service, ids) if ids else service.list_jobs(JobFilter(LIVE_STATES)).jobs
    if not records:
        print("No jobs in the system")
    for row in Listing(service).rows(records, {}):
        lines = (" ".join(f"{k}={v}" for k, v in line.items()) for line in _describe(row) if line)
        separator, end = (" ", "\n") if is_one_line else ("\n   ", "\n\n")
        print(*map(printable, lines), sep=separator, end=end)


def _describe(row: Row) -> list[Mapping[str, object]]:
    job = row.job
    array = {"ArrayJobId": row.array_id, "ArrayTaskId": row.indices} if row.indices else {}
    return [
        {"JobId": job.id, **array, "JobName": row.name},
        {"UserId": f"{row.owner}({uid_of(row.owner)})"},
        {
            "Priority": 0 if job.held else job.priority,
            "Account": row.account or "(null)",
            "QOS": row.qos,
        },
        {"JobState": row.state, "Reason": row.reason, "Dependency": row.dependency},
        {
            "Requeue": int(jobs.label(job, "requeue") != "no"),
            "Restarts": row.restarts,
            "BatchFlag": 1,
            "ExitCode": row.exit_code,
        },
        {
            "RunTime": format_duration(row.elapsed_s),
            "TimeLimit": format_duration(row.request.time_s),
        },
        {"SubmitTime": format_time(job.submitted_at, "Unknown")},
        {
            "StartTime": format_time(row.started_at, "Unknown"),
            "EndTime": format_time(row.ends_at, "Unknown"),
            "Deadline": format_time(job.deadline, "N/A"),
        },
        {"Partition": row.partition},
        {"NodeList": ",".join(row.hosts) or "(null)"},
        {"BatchHost": row.hosts[0]} if row.hosts else {},
        {"NumNodes": row.nodes, "NumCPUs": row.cpus, "NumTasks": row.tasks},
        {"TRES": row.tres},
        {"MinCPUsNode": row.cpus // row.nodes, "MinMemoryNode": row.memory},
        {"Command": row.command},
        {"WorkDir": row.folder},
        {"Comment": row.comment} if row.comment else {},
        {"StdErr": row.file("error")},
        {"StdIn": row.file("input")},
        {"StdOut": row.file("output")},
        {"TresPerNode": row.gres} if row.request.gpus else {},
    ]
