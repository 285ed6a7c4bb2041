"""The fields of sacct and sstat, and the table that both print."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from vramq.broker.errors import InputError
from vramq.broker.text import printable, quoted
from vramq.slurm.flags import Flags, listed
from vramq.slurm.rows import Row, format_time, group_of, uid_of
from vramq.slurm.values import format_duration


class Field(NamedTuple):
    width: int
    """A negative width aligns the text to the left."""
    value: Callable[[Row], object]
    of_step: Callable[[Row], object] | None = None
    """The value in the row of the script's step, if that differs."""


def blank(_: Row) -> str:
    return ""


def state_of(row: Row) -> str:
    by = row.job.cancelled_by
    # Slurm's accounts know no COMPLETING, and some clients would take it for an end.
    state = "RUNNING" if row.state == "COMPLETING" else row.state
    return f"{state} by {uid_of(by)}" if by and row.job.ended and state == "CANCELLED" else state


def _step_state(row: Row) -> str:
    return "CANCELLED" if row.state in ("TIMEOUT", "DEADLINE", "CANCELLED") else state_of(row)


def _limit_minutes(row: Row) -> object:
    return round(row.request.time_s / 60) if row.request.time_s else "UNLIMITED"


def _exit_code(row: Row) -> str:
    """Only the step of a job that was stopped has the signal."""
    return "0:0" if _step_state(row) == "CANCELLED" else row.exit_code


def _eligible(row: Row) -> str:
    return format_time(row.job.begin_at or row.job.submitted_at, "Unknown")


def _waited(row: Row) -> str:
    return format_duration(row.waited_s)


_EXTREMES = ("MaxDiskRead", "MaxDiskWrite", "MaxPages", "MaxRSS", "MaxVMSize", "MinCPU")
_USES = [f"TRESUsage{way}" for way in ("In", "Out")]
_UNMEASURED = " ".join(
    [
        """AdminComment AssocID AveCPU AveCPUFreq AveDiskRead AveDiskWrite AvePages AveRSS AveVMSize
        BlockID ConsumedEnergy ConsumedEnergyRaw Container DBIndex Extra FailedNode Flags Layout
        Licenses McsLabel Pids PlannedCPU PlannedCPURAW QOSRAW ReqCPUFreq ReqCPUFreqGov
        ReqCPUFreqMax ReqCPUFreqMin Reservation ReservationId ResvCPU ResvCPURAW SystemComment
        SystemCPU UserCPU WCKey WCKeyID""",
        *(f"{use}Ave {use}Tot" for use in _USES),
        *(
            f"{name} {name}Node {name}Task"
            for name in (*_EXTREMES, *(use + end for use in _USES for end in ("Max", "Min")))
        ),
    ]
)
FIELDS = {
    "JobID": Field(-12, lambda row: row.id, lambda row: f"{row.id}.batch"),
    "JobIDRaw": Field(-12, lambda row: row.job.id, lambda row: f"{row.job.id}.batch"),
    "JobName": Field(10, lambda row: row.name, lambda _: "batch"),
    "User": Field(9, lambda row: row.owner, blank),
    "UID": Field(6, lambda row: uid_of(row.owner), blank),
    "Partition": Field(10, lambda row: row.partition, blank),
    "Account": Field(10, lambda row: row.account),
    "QOS": Field(10, lambda row: row.qos, blank),
    "Comment": Field(14, lambda row: row.comment, blank),
    "Cluster": Field(10, lambda _: "vramq"),
    "State": Field(10, state_of, _step_state),
    "Reason": Field(22, lambda row: row.reason, blank),
    "ExitCode": Field(8, _exit_code, lambda row: row.exit_code),
    "DerivedExitCode": Field(15, lambda row: row.exit_code, blank),
    "Restarts": Field(8, lambda row: row.restarts, blank),
    "Priority": Field(10, lambda row: row.job.priority, blank),
    "Submit": Field(19, lambda row: format_time(row.job.submitted_at, "Unknown")),
    "Start": Field(19, lambda row: format_time(row.started_at, "Unknown")),
    "End": Field(19, lambda row: format_time(row.job.finished_at, "Unknown")),
    "Elapsed": Field(10, lambda row: format_duration(row.elapsed_s)),
    "ElapsedRaw": Field(10, lambda row: row.elapsed_s),
    "Timelimit": Field(10, lambda row: format_duration(row.request.time_s), blank),
    "TimelimitRaw": Field(10, _limit_minutes, blank),
    "CPUTime": Field(10, lambda row: format_duration(row.cpus * row.elapsed_s)),
    "CPUTimeRAW": Field(10, lambda row: row.cpus * row.elapsed_s),
    "TotalCPU": Field(10, lambda row: format_duration(row.cpu_s)),
    "NodeList": Field(15, lambda row: ",".join(row.hosts) or "None assigned"),
    **dict.fromkeys(["NNodes", "AllocNodes", "ReqNodes"], Field(8, lambda row: row.nodes)),
    **dict.fromkeys(["AllocCPUS", "NCPUS", "ReqCPUS"], Field(10, lambda row: row.cpus)),
    "NTasks": Field(8, blank, lambda _: 1),
    "ReqMem": Field(10, lambda row: row.memory, blank),
    "ReqTRES": Field(10, lambda row: row.tres, blank),
    "AllocTRES": Field(10, lambda row: row.tres if row.members else ""),
    "WorkDir": Field(20, lambda row: row.folder, blank),
    "Group": Field(9, lambda row: group_of(row.owner)[0], blank),
    "GID": Field(6, lambda row: group_of(row.owner)[1], blank),
    "Constraints": Field(19, lambda row: row.request.gpu_type or "", blank),
    "Eligible": Field(19, _eligible),
    **dict.fromkeys(["Planned", "Reserved"], Field(10, _waited, blank)),
    "Suspended": Field(10, lambda _: format_duration(0)),
    "SubmitLine": Field(20, lambda row: row.command, blank),
    # vramq does not measure these, but many people's usual format has them.
    **{name: Field(max(10, len(name)), blank) for name in _UNMEASURED.split()},
}


def print_table(flags: Flags, lines: Callable[[list[Field]], Iterable[Sequence[object]]]) -> None:
    """Prints the fields of --format. `lines` takes them, and yields the cells of each line."""
    entries = listed(flags, "format") or [""]
    if "all" in map(str.lower, entries):
        entries = sorted(FIELDS, key=str.lower)
    names, widths = zip(*map(_column, entries), strict=True)
    is_parsable = "parsable" in flags or "parsable2" in flags
    header: list[Sequence[object]] = []
    if "noheader" not in flags:
        header = [names] if is_parsable else [names, ["-" * abs(width) for width in widths]]
    for cells in [*header, *lines([FIELDS[name] for name in names])]:
        texts = [printable(str(cell)) for cell in cells]
        if is_parsable:
            print(*texts, *[""] * ("parsable2" not in flags), sep=flags.get("delimiter", "|"))
        else:
            print("".join(map(_padded, texts, widths)))


def of_step(row: Row, fields: Sequence[Field]) -> list[object]:
    return [(field.of_step or field.value)(row) for field in fields]


def _column(entry: str) -> tuple[str, int]:
    """Reads an entry like `State%20`. As in Slurm, the start of a name will do."""
    word, _, width = entry.partition("%")
    exact = [name for name in FIELDS if name.lower() == word.lower()]
    names = exact or sorted(
        (n for n in FIELDS if word and n.lower().startswith(word.lower())), key=str.lower
    )
    if not names or not re.fullmatch(r"(-?[0-9]{1,4})?", width):
        raise InputError(f"Invalid field requested: {quoted(entry)}. --helpformat lists them.")
    return names[0], int(width or 0) or FIELDS[names[0]].width


def _padded(text: str, width: int) -> str:
    size = abs(width)
    text = text if len(text) <= size else f"{text[: size - 1]}+"
    return f"{text.ljust(size) if width < 0 else text.rjust(size)} "
