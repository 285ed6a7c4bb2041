"""Usage: squeue [OPTIONS]

Lists vramq's jobs that have not ended.

  -j IDS  -u USERS  --me  -n NAMES  -p PARTITIONS  -t STATES  -w HOSTS  -r  -h  -l  -S ORDER
  -o '%i %t'  -O JobID,State
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from vramq.commands.context import current_service
from vramq.service.models import JobFilter
from vramq.slurm import columns, jobs
from vramq.slurm.columns import Field
from vramq.slurm.flags import Table, from_variables, listed
from vramq.slurm.rows import (
    CODES,
    Listing,
    Row,
    folded,
    format_time,
    group_of,
    uid_of,
    vramq_states,
)
from vramq.slurm.values import format_duration

SHOWN_AFTER_END_S = 300

_FLAGS = Table.of("squeue")
_VARIABLES = {
    "SQUEUE_ACCOUNT": "account",
    "SQUEUE_ARRAY": "array",
    "SQUEUE_NAMES": "name",
    "SQUEUE_PARTITION": "partition",
    "SQUEUE_QOS": "qos",
    "SQUEUE_SORT": "sort",
    "SQUEUE_STATES": "state",
    "SQUEUE_USERS": "user",
}
_USUAL = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_START = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R"
_SORT_KEYS: dict[str, Callable[[Any], object]] = {
    "i": lambda row: (row.array_id, row.index or 0),
    "t": lambda row: [*CODES].index(row.state),
    "M": lambda row: row.elapsed_s,
}


def _clock(seconds: float | None) -> str:
    return format_duration(seconds, is_short=True)


def _hosts_or_reason(row: Row) -> str:
    return ",".join(row.hosts) if row.reason == "None" else f"({row.reason})"


FIELDS = {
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
    "stdin": Field("", "STDIN", lambda row: row.file("input")),
    "groupname": Field("g", "GROUP", lambda row: group_of(row.owner)[0]),
    "groupid": Field("G", "GROUP", lambda row: group_of(row.owner)[1]),
    "feature": Field("f", "FEATURES", lambda row: row.request.gpu_type or "(null)"),
    "reqnodes": Field("n", "REQ_NODES", lambda row: row.request.host or ""),
    "excnodes": Field("x", "EXC_NODES", lambda row: ",".join(row.request.exclude or ())),
    "oversubscribe": Field("h", "OVER_SUBSCRIBE", lambda r: "NO" if r.request.exclusive else "OK"),
    "cluster": Field("", "CLUSTER", lambda _: "vramq"),
    "deadline": Field("", "DEADLINE", lambda row: format_time(row.job.deadline, "N/A")),
    "pendingtime": Field("", "PENDING_TIME", lambda row: row.waited_s),
    "requeue": Field("", "REQUEUE", lambda row: int(row.may_requeue)),
    "nodes": Field("", "NODELIST", lambda row: ",".join(row.hosts)),
    "selectjobinfo": Field("s", "", lambda _: "", is_measured=False),
    **columns.fixed("0", "d:MinTmpDisk=MIN_TMP_DISK O:Contiguous y:Nice Reboot"),
    **columns.fixed("*", "H:Sockets=SOCKETS_PER_NODE I:Cores=CORES_PER_SOCKET z:SCT=S:C:T"),
    **columns.fixed("*", "J:Threads=THREADS_PER_CORE"),
    **columns.fixed("(null)", "v:Reservation w:WCKey W:Licenses Y:SchedNodes"),
    **columns.fixed(
        "N/A",
        """AccrueTime admin_comment AllocNodes AllocSID AssocID BatchFlag BoardsPerNode BurstBuffer
        BurstBufferState ClusterFeature Container X:CoreSpec=CORE_SPEC CPUFreq cpus-per-task
        cpus-per-tres DelayBoot DerivedEC EligibleTime HetJobID HetJobIDSet HetJobOffset
        LastSchedEval MaxCPUs MaxNodes MCSLabel mem-per-tres MinTime Network NTPerBoard NTPerCore
        NTPerNode NTPerSocket Origin OriginRaw PreemptTime Prefer Profile ReqSwitch ResizeTime
        ResvPort SiblingsActive SiblingsActiveRaw SiblingsViable
        SiblingsViableRaw SPerBoard StepID StepName StepState system_comment tres-bind tres-freq
        tres-per-job tres-per-socket tres-per-step tres-per-task""",
    ),
}


def main(words: list[str]) -> int:
    given = _FLAGS.parse_all(words)
    aliases = {"states": "state", "users": "user", "job": "jobs"}
    flags = from_variables(_VARIABLES) | {aliases.get(k, k): v for k, v in given.items()}
    if flags.keys().isdisjoint({"format", "Format", "long", "start"}):
        flags |= from_variables({"SQUEUE_FORMAT": "format", "SQUEUE_FORMAT2": "Format"})
    usual = _START if "start" in flags else _LONG if "long" in flags else _USUAL
    chosen = columns.chosen(flags, FIELDS, usual)
    flags.setdefault("state", "PD" if "start" in flags else "PD,R,CG")

    service = current_service()
    if "jobs" in flags:
        ids, fold = jobs.split_ids([flags["jobs"]]), "array" not in flags
        found = jobs.find(service, jobs.as_meant_here(ids), must_exist=len(ids) == 1, fold=fold)
    else:
        since = timedelta(seconds=SHOWN_AFTER_END_S)
        found = jobs.matching(service, JobFilter(vramq_states(flags), since=since), flags)
    rows = Listing(service).rows(found.jobs, flags)
    rows = rows if "array" in flags else [*folded(rows, found.folded)]
    columns.sort(rows, [*(listed(flags, "sort") or ["P", "t", "-p"]), "i"], FIELDS, _SORT_KEYS)
    columns.print_rows(flags, chosen, rows)
    return 0
