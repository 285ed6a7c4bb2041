"""Usage: squeue [OPTIONS]

Lists vramq's jobs that have not ended.

  -j IDS  -u USERS  --me  -n NAMES  -p PARTITIONS  -t STATES  -w HOSTS  -r  -h  -l  -S ORDER
  -o '%i %t'  -O JobID,State
"""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from vramq.broker.errors import InputError
from vramq.broker.model.states import LIVE_STATES, STATES
from vramq.broker.text import quoted
from vramq.commands.context import current_service
from vramq.service.models import JobFilter
from vramq.slurm import columns, jobs
from vramq.slurm.columns import Field
from vramq.slurm.flags import Table, listed
from vramq.slurm.rows import CODES, Listing, Row, folded, format_time, uid_of
from vramq.slurm.values import format_duration

SHOWN_AFTER_END_S = 300

_FLAGS = Table(
    "A:account= a:all r:array M:clusters= o:format= O:Format= hide j:jobs+ job+ local l:long me",
    "n:name= w:nodelist= h:noheader noconvert p:partition= q:qos= S:sort= start t:states= state=",
    "u:user= users=",
)
_USUAL = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_START = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %R"
_SORT_KEYS: dict[str, Callable[[Any], object]] = {
    "i": lambda row: (row.array_id, row.index or 0),
    "t": lambda row: [*CODES].index(row.state),
    "M": lambda row: row.elapsed_s,
}


def _clock(seconds: float | None) -> str:
    return format_duration(seconds, is_short=True)


def _hosts_or_reason(row: Row) -> str:
    return ",".join(row.hosts) if row.reason == "None" else f"({row.reason})"


_FIELDS = {
    "jobarrayid": Field("i", "JOBID", lambda row: row.id),
    "jobid": Field("A", "JOBID", lambda row: row.job.id),
    "arrayjobid": Field("F", "ARRAY_JOB_ID", lambda row: row.array_id),
    "arraytaskid": Field("K", "ARRAY_TASK_ID", lambda row: row.indices or "N/A"),
    "name": Field("j", "NAME", lambda row: row.name),
    "username": Field("u", "USER", lambda row: row.owner),
    "userid": Field("U", "UID", lambda row: uid_of(row.owner)),
    "partition": Field("P", "PARTITION", lambda row: row.partition),
    "account": Field("a", "ACCOUNT", lambda row: row.account or "(null)"),
    "qos": Field("q", "QOS", lambda row: row.qos),
    "comment": Field("k", "COMMENT", lambda row: row.comment or "(null)"),
    "statecompact": Field("t", "ST", lambda row: CODES[row.state]),
    "state": Field("T", "STATE", lambda row: row.state),
    "reason": Field("r", "REASON", lambda row: row.reason),
    "reasonlist": Field("R", "NODELIST(REASON)", _hosts_or_reason),
    "nodelist": Field("N", "NODELIST", lambda row: ",".join(row.hosts)),
    "batchhost": Field("B", "EXEC_HOST", lambda row: (row.hosts or ["n/a"])[0]),
    "numnodes": Field("D", "NODES", lambda row: row.nodes),
    "numtasks": Field("", "TASKS", lambda row: row.tasks),
    "numcpus": Field("C", "CPUS", lambda row: row.cpus),
    "mincpus": Field("c", "MIN_CPUS", lambda row: row.cpus // row.nodes),
    "minmemory": Field("m", "MIN_MEMORY", lambda row: row.memory),
    "tres-per-node": Field("b", "TRES_PER_NODE", lambda row: row.gres),
    "gres": Field("", "GRES", lambda row: row.gres),
    "tres-alloc": Field("", "TRES_ALLOC", lambda row: row.tres),
    "timeused": Field("M", "TIME", lambda row: _clock(row.elapsed_s)),
    "timelimit": Field("l", "TIME_LIMIT", lambda row: _clock(row.request.time_s)),
    "timeleft": Field("L", "TIME_LEFT", lambda row: _clock(row.left_s)),
    "submittime": Field("V", "SUBMIT_TIME", lambda row: format_time(row.job.submitted_at, "N/A")),
    "starttime": Field("S", "START_TIME", lambda row: format_time(row.expected_start, "N/A")),
    "endtime": Field("e", "END_TIME", lambda row: format_time(row.ends_at, "N/A")),
    "priority": Field("p", "PRIORITY", lambda row: row.job.priority),
    "prioritylong": Field("Q", "PRIORITY", lambda row: row.job.priority),
    "dependency": Field("E", "DEPENDENCY", lambda row: row.dependency),
    "restartcnt": Field("", "RESTART_COUNT", lambda row: row.restarts),
    "exit_code": Field("", "EXIT_CODE", lambda row: row.job.exit_code or 0),
    "command": Field("o", "COMMAND", lambda row: row.command),
    "workdir": Field("Z", "WORK_DIR", lambda row: row.folder),
    "stdout": Field("", "STDOUT", lambda row: row.file("output")),
    "stderr": Field("", "STDERR", lambda row: row.file("error")),
}


def main(words: list[str]) -> int:
    flags = _FLAGS.parse_all(words)
    for alias, name in (("states", "state"), ("users", "user"), ("job", "jobs")):
        if alias in flags:
            flags[name] = flags[alias]
    usual = _LONG if "long" in flags else os.environ.get("SQUEUE_FORMAT") or _USUAL
    chosen = columns.chosen(flags, _FIELDS, _START if "start" in flags else usual)
    flags.setdefault("state", "PD" if "start" in flags else "PD,R,CG")

    service = current_service()
    listing = Listing(service)
    if "jobs" in flags:
        ids = jobs.split_ids([flags["jobs"]])
        records = jobs.named(service, jobs.as_meant_here(ids), must_exist=len(ids) == 1)
    else:
        states = LIVE_STATES if flags["state"] == "PD,R,CG" else STATES
        since = timedelta(seconds=SHOWN_AFTER_END_S)
        records = service.list_jobs(JobFilter(states, since=since)).jobs
    rows = listing.rows(records, flags)
    rows = rows if "array" in flags else [*folded(rows)]
    for key in reversed([*(listed(flags, "sort") or ["P", "t", "-p"]), "i"]):
        _sort(rows, key)
    columns.print_rows(flags, chosen, rows)
    return 0


def _sort(rows: list[Row], key: str) -> None:
    letter = key.lstrip("+-")
    by_letter = {field.letter: field.value for field in _FIELDS.values() if field.letter}
    if letter not in by_letter:
        raise InputError(f"{quoted(key)} is no field to sort by. Use a letter of --format.")
    value: Any = (by_letter | _SORT_KEYS)[letter]
    rows.sort(key=value, reverse=key.startswith("-"))
