"""Usage: sacct [OPTIONS]

Lists vramq's jobs, ended ones too. The default is your own jobs since midnight.

  -j IDS  -u USERS  -a  --name NAMES  -s STATES  -S START  -E END  -X  -n  -p  -P  -b
  -o JobID,State%20,ExitCode

`sacct --helpformat` lists the fields.
"""

import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from vramq.broker.errors import InputError, suggestion
from vramq.broker.model.jobs import JobRecord
from vramq.broker.text import printable, quoted
from vramq.commands.context import current_service
from vramq.service import Service
from vramq.service.models import JobFilter
from vramq.slurm import jobs
from vramq.slurm.flags import Flags, Table, listed
from vramq.slurm.rows import Listing, Row, folded, format_time, uid_of
from vramq.slurm.values import format_duration, parse_time

_FLAGS = Table(
    "A:accounts= L:allclusters X:allocations a:allusers array b:brief M:clusters= delimiter=",
    "D:duplicates E:endtime= o:format+ fields+ e:helpformat j:jobs+ local name= noconvert",
    "N:nodelist= n:noheader p:parsable P:parsable2 r:partition= q:qos= S:starttime= s:state=",
    "T:truncate u:user= uid= units=",
)
_USUAL = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_BRIEF = "JobID,State,ExitCode"


class Field(NamedTuple):
    width: int
    """A negative width aligns the text to the left."""
    value: Callable[[Row], object]
    of_step: Callable[[Row], object] | None = None
    """The value in the row of the script's step, if that differs."""


def _blank(_: Row) -> str:
    return ""


def _state(row: Row) -> str:
    by = row.job.cancelled_by
    # Slurm's accounts know no COMPLETING, and some clients would take it for an end.
    state = "RUNNING" if row.state == "COMPLETING" else row.state
    return f"{state} by {uid_of(by)}" if by and row.job.ended and state == "CANCELLED" else state


def _step_state(row: Row) -> str:
    return "CANCELLED" if row.state in ("TIMEOUT", "DEADLINE", "CANCELLED") else _state(row)


def _limit_minutes(row: Row) -> object:
    return round(row.request.time_s / 60) if row.request.time_s else "UNLIMITED"


def _cpu_s(row: Row) -> float:
    return sum(member.cpu_s or 0 for member in row.members)


_FIELDS = {
    "JobID": Field(-12, lambda row: row.id, lambda row: f"{row.id}.batch"),
    "JobIDRaw": Field(-12, lambda row: row.job.id, lambda row: f"{row.job.id}.batch"),
    "JobName": Field(10, lambda row: row.name, lambda _: "batch"),
    "User": Field(9, lambda row: row.owner, _blank),
    "UID": Field(6, lambda row: uid_of(row.owner), _blank),
    "Partition": Field(10, lambda row: row.partition, _blank),
    "Account": Field(10, lambda row: row.account),
    "QOS": Field(10, lambda row: row.qos, _blank),
    "Comment": Field(14, lambda row: row.comment, _blank),
    "Cluster": Field(10, lambda _: "vramq"),
    "State": Field(10, _state, _step_state),
    "Reason": Field(22, lambda row: row.reason, _blank),
    "ExitCode": Field(8, lambda row: row.exit_code),
    "DerivedExitCode": Field(15, lambda row: row.exit_code, _blank),
    "Restarts": Field(8, lambda row: row.restarts, _blank),
    "Priority": Field(10, lambda row: row.job.priority, _blank),
    "Submit": Field(19, lambda row: format_time(row.job.submitted_at, "Unknown")),
    "Start": Field(19, lambda row: format_time(row.started_at, "Unknown")),
    "End": Field(19, lambda row: format_time(row.job.finished_at, "Unknown")),
    "Elapsed": Field(10, lambda row: format_duration(row.elapsed_s)),
    "ElapsedRaw": Field(10, lambda row: row.elapsed_s),
    "Timelimit": Field(10, lambda row: format_duration(row.request.time_s), _blank),
    "TimelimitRaw": Field(10, _limit_minutes, _blank),
    "CPUTime": Field(10, lambda row: format_duration(row.cpus * row.elapsed_s)),
    "CPUTimeRAW": Field(10, lambda row: row.cpus * row.elapsed_s),
    "TotalCPU": Field(10, lambda row: format_duration(_cpu_s(row))),
    "NodeList": Field(15, lambda row: ",".join(row.hosts) or "None assigned"),
    **dict.fromkeys(["NNodes", "AllocNodes", "ReqNodes"], Field(8, lambda row: row.nodes)),
    **dict.fromkeys(["AllocCPUS", "NCPUS", "ReqCPUS"], Field(10, lambda row: row.cpus)),
    "NTasks": Field(8, _blank, lambda _: 1),
    "ReqMem": Field(10, lambda row: row.memory, _blank),
    "ReqTRES": Field(10, lambda row: row.tres, _blank),
    "AllocTRES": Field(10, lambda row: row.tres if row.members else ""),
    "WorkDir": Field(20, lambda row: row.folder, _blank),
    # vramq does not measure these, but many people's usual format has them.
    **dict.fromkeys(["MaxRSS", "AveRSS", "MaxVMSize", "AveCPU"], Field(10, _blank)),
}


def main(words: list[str]) -> int:
    flags = _FLAGS.parse_all(words)
    if "helpformat" in flags:
        print(*sorted(_FIELDS), sep="\n")
        return 0
    for alias, name in (("fields", "format"), ("uid", "user"), ("accounts", "account")):
        if alias in flags:
            flags[name] = flags[alias]
    flags.setdefault(
        "format", _BRIEF if "brief" in flags else os.environ.get("SACCT_FORMAT") or _USUAL
    )
    names, widths = zip(*map(_column, listed(flags, "format") or [""]), strict=True)
    fields = [_FIELDS[name] for name in names]

    service = current_service()
    rows = Listing(service).rows(_records(service, flags), flags)
    rows = rows if "array" in flags else [*folded(rows)]
    rows.sort(key=lambda row: (row.array_id, row.is_folded, row.index or 0))
    is_parsable = "parsable" in flags or "parsable2" in flags
    lines: list[Sequence[object]] = []
    if "noheader" not in flags:
        lines = [names] if is_parsable else [names, ["-" * abs(width) for width in widths]]
    for cells in [*lines, *(cells for row in rows for cells in _lines(row, fields, flags))]:
        texts = [printable(str(cell)) for cell in cells]
        if is_parsable:
            print(*texts, *[""] * ("parsable2" not in flags), sep=flags.get("delimiter", "|"))
        else:
            print("".join(map(_padded, texts, widths)))
    return 0


def _column(entry: str) -> tuple[str, int]:
    """Reads an entry like `State%20`. As in Slurm, the start of a name will do."""
    word, _, width = entry.partition("%")
    exact = [name for name in _FIELDS if name.lower() == word.lower()]
    names = exact or [name for name in _FIELDS if word and name.lower().startswith(word.lower())]
    if not names or not re.fullmatch(r"(-?[0-9]{1,4})?", width):
        raise InputError(f"Invalid field requested: {quoted(entry)}. {suggestion(word, _FIELDS)}")
    return names[0], int(width or 0) or _FIELDS[names[0]].width


def _records(service: Service, flags: Flags) -> list[JobRecord]:
    now = datetime.now()
    start = parse_time("starttime", flags.get("starttime", "today"), now, is_ahead=False)
    if "jobs" in flags:
        records = jobs.named(service, jobs.split_ids([flags["jobs"]]))
    else:
        is_mine = flags.keys().isdisjoint({"allusers", "user"})
        records = service.list_jobs(JobFilter(mine=is_mine, since=start.astimezone())).jobs
    if "starttime" in flags:
        records = [
            job for job in records if (job.finished_at or math.inf) >= 1000 * start.timestamp()
        ]
    # This machine's clock may be behind the broker's, so `now` sets no limit.
    if flags.get("endtime", "now") != "now":
        end = parse_time("endtime", flags["endtime"], now, is_ahead=False)
        records = [job for job in records if job.submitted_at <= 1000 * end.timestamp()]
    return records


def _lines(row: Row, fields: list[Field], flags: Flags) -> Iterator[list[object]]:
    yield [field.value(row) for field in fields]
    if row.members and "allocations" not in flags:
        yield [(field.of_step or field.value)(row) for field in fields]


def _padded(text: str, width: int) -> str:
    size = abs(width)
    text = text if len(text) <= size else f"{text[: size - 1]}+"
    return f"{text.ljust(size) if width < 0 else text.rjust(size)} "
