"""A job as Slurm's listings describe it."""

import contextlib
import functools
import grp
import math
import os
import pwd
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence

from vramq.broker.errors import InputError, suggestion
from vramq.broker.model.attempts import Member
from vramq.broker.model.jobs import JobRecord, local_moment
from vramq.broker.model.policy import Policy
from vramq.broker.model.states import STATES, State
from vramq.broker.text import id_ranges, quoted
from vramq.service import Service
from vramq.service.models import JobDetails
from vramq.slurm import allocation, jobs
from vramq.slurm.flags import Flags, listed
from vramq.slurm.values import format_memory, parse_hosts

_USUAL_PARTITION = "main"
_MOST_FORECASTS = 20
CODES = {
    "PENDING": "PD",
    "RUNNING": "R",
    "COMPLETING": "CG",
    "COMPLETED": "CD",
    "FAILED": "F",
    "CANCELLED": "CA",
    "TIMEOUT": "TO",
    "NODE_FAIL": "NF",
    "DEADLINE": "DL",
    # No job is ever in these states, but scripts ask for them.
    "SUSPENDED": "S",
    "CONFIGURING": "CF",
    "PREEMPTED": "PR",
    "REQUEUED": "RQ",
    "OUT_OF_MEMORY": "OOM",
    "BOOT_FAIL": "BF",
    "RESIZING": "RS",
    "STOPPED": "ST",
}
_STATES = {
    "queued": "PENDING",
    "starting": "RUNNING",
    "running": "RUNNING",
    "stopping": "COMPLETING",
    "complete": "COMPLETED",
    "failed": "FAILED",
    "cancelled": "CANCELLED",
    "timed_out": "TIMEOUT",
}
_SHOWN_FOR = {"DEADLINE": "TIMEOUT", "NODE_FAIL": "FAILED"}
_LAST_REASONS = {"FAILED": "NonZeroExitCode", "TIMEOUT": "TimeLimit", "NODE_FAIL": "NodeDown"}


def partitions(policy: Policy) -> list[str]:
    """Returns the admin's presets, or else one name. The first is the default."""
    return [*policy.preset_options()] or [_USUAL_PARTITION]


class Listing:
    """What the rows of one command share."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.now = service.now()
        self.partitions = partitions(service.policy())
        self.forecasts = _MOST_FORECASTS
        """How many more starts may be estimated. Each takes a run of the planner."""

    def rows(self, records: Iterable[JobRecord], flags: Flags) -> list["Row"]:
        """Returns the rows that pass the filters among the flags."""
        rows = [Row(self, job) for job in records]
        wanted = {
            "owner": {*map(jobs.user_name, listed(flags, "user"))},
            "state": parse_states(listed(flags, "state")),
            **{name: {*listed(flags, name)} for name in ("name", "partition", "account", "qos")},
        }
        if "me" in flags:
            wanted["owner"].add(self.service.caller().name)
        for name, choices in wanted.items():
            rows = [row for row in rows if not choices or getattr(row, name) in choices]
        hosts = set(parse_hosts(flags.get("nodelist", "")))
        return [row for row in rows if not hosts or hosts.intersection(row.hosts)]


class Row:
    def __init__(self, listing: Listing, job: JobRecord) -> None:
        self.job, self.request, self._listing = job, job.shape.request, listing
        self.attempt = job.current_attempt
        self.members: Sequence[Member] = self.attempt.members if self.attempt else ()
        self.index = jobs.array_index(job)
        self.indices = "" if self.index is None else str(self.index)
        """The row's tasks, like `3`, or `4-9%2` if it stands for several."""
        self.owner, self.name = job.owner, job.name
        self.partition = (
            jobs.label(job, "partition") or job.labels.get("preset") or listing.partitions[0]
        )
        self.account, self.comment = jobs.label(job, "account"), jobs.label(job, "comment")
        self.qos = jobs.label(job, "qos") or "normal"
        self.is_folded = False

    @property
    def id(self) -> str:
        indices = f"[{self.indices}]" if self.is_folded else self.indices
        return f"{self.job.first_id}_{indices}" if indices else str(self.job.id)

    @property
    def array_id(self) -> int:
        return (self.indices and self.job.first_id) or self.job.id

    @property
    def state(self) -> str:
        cause = self.attempt and self.attempt.cause
        if self.job.state == "timed_out" and cause != "time_limit":
            return "DEADLINE"
        is_lost = self.job.state == "failed" and cause in ("lost", "bad_gpu")
        return "NODE_FAIL" if is_lost else _STATES[self.job.state]

    @property
    def reason(self) -> str:
        job = self.job
        if job.state != "queued":
            return _LAST_REASONS.get(self.state, "None")
        reasons = {
            "DependencyNeverSatisfied": job.unmet,
            "JobHeldUser": job.held,
            "Dependency": job.gate,
            "BeginTime": job.begin_at,
            "JobArrayTaskLimit": job.throttled,
        }
        return next((reason for reason, applies in reasons.items() if applies), "Resources")

    @property
    def exit_code(self) -> str:
        if self.attempt and self.attempt.killed_by:
            return f"0:{self.attempt.killed_by}"
        return f"{self.job.exit_code or 0}:0"

    @property
    def hosts(self) -> list[str]:
        return [*dict.fromkeys(member.host for member in self.members)]

    @property
    def nodes(self) -> int:
        return len(self.hosts) or self.request.nodes or 1

    @property
    def tasks(self) -> str:
        return jobs.label(self.job, "tasks") or str(self.nodes)

    @property
    def cpus(self) -> int:
        # A GPU job books no cores unless it asks, and Slurm would count one for each task.
        tasks = int(self.tasks) if self.tasks.isdecimal() else 0
        return self.nodes * math.ceil(self.request.millicores / 1000) or max(tasks, self.nodes)

    @property
    def memory(self) -> str:
        return format_memory(self.request.mem_mb)

    @property
    def gres(self) -> str:
        return f"gres:gpu:{self.request.gpus}" if self.request.gpus else "N/A"

    @property
    def tres(self) -> str:
        gpus = sum(len(each.bookings) for each in self.members) or self.nodes * self.request.gpus
        memory_mb = self.nodes * self.request.mem_mb
        amounts = {
            "billing": self.cpus,
            "cpu": self.cpus,
            "gres/gpu": gpus,
            "mem": memory_mb and format_memory(memory_mb),
        }
        return ",".join(f"{k}={v}" for k, v in (amounts | {"node": self.nodes}).items() if v)

    @property
    def started_at(self) -> int | None:
        return (self.attempt.started_at or self.attempt.placed_at) if self.attempt else None

    @property
    def expected_start(self) -> float | None:
        """Returns when it started, or else when the planner expects it to."""
        if not (self.job.is_ready or self.job.begin_at) or not self._listing.forecasts:
            return self.started_at or self.job.begin_at
        self._listing.forecasts -= 1
        report = self._listing.service.explain(self.job.id)
        if report.estimated_start:
            return 1000 * report.estimated_start
        return None if report.forecast or report.is_too_late else self.job.begin_at

    @property
    def ends_at(self) -> float | None:
        """Returns when it ended, or else when it will reach its time limit."""
        limit_s = self._limit_s
        return self.job.finished_at or (
            self._counted_from and limit_s and self._counted_from + 1000 * limit_s
        )

    @property
    def elapsed_s(self) -> int:
        end = self.job.finished_at or self._listing.now
        return max(0, end - self._counted_from) // 1000 if self._counted_from else 0

    @property
    def _counted_from(self) -> int | None:
        return (self.started_at or 0) + self.attempt.uncounted_ms if self.attempt else None

    @property
    def left_s(self) -> float | None:
        return self._limit_s and self._limit_s - self.elapsed_s

    @property
    def _limit_s(self) -> float | None:
        """Returns its time limit, with what was added for the time that it lost to neighbours."""
        return (self.attempt and self.attempt.members[0].time_s) or self.request.time_s

    @property
    def cpu_s(self) -> float:
        return sum(member.cpu_s or 0 for member in self.members)

    @property
    def waited_s(self) -> int:
        end = self.started_at or self.job.finished_at or self._listing.now
        return max(0, end - self.job.submitted_at) // 1000

    @property
    def may_requeue(self) -> bool:
        return jobs.label(self.job, "requeue") != "no"

    @property
    def restarts(self) -> int:
        return len(self.job.attempts) - bool(self.attempt)

    @functools.cached_property
    def details(self) -> JobDetails:
        """Returns what the record lacks. It takes a request, so few columns use it."""
        return self._listing.service.details(self.job.id)

    @property
    def command(self) -> str:
        if not (spec := self.details.spec):
            return ""
        # Slurm quotes nothing, and scripts take this for their own path.
        is_script = spec.launcher and os.path.isabs(spec.command[0])
        return " ".join(spec.command) if is_script else shlex.join(spec.command)

    @property
    def folder(self) -> str:
        return self.details.spec.cwd if self.details.spec else ""

    @property
    def dependency(self) -> str:
        if not (self.job.gate or self.job.unmet):
            return "(null)"
        needs = self.details.dependencies
        kinds = {"afterok": needs.after, "afterany": needs.after_any}
        kinds |= {"afternotok": needs.after_failure, "after": needs.after_start}
        status = "failed" if self.job.unmet else "unfulfilled"
        return (
            ",".join(f"{kind}:{id}({status})" for kind in kinds for id in kinds[kind]) or "(null)"
        )

    def file(self, name: str) -> str:
        """Returns the path of the script's `input`, `output` or `error`."""
        launcher = self.details.spec and self.details.spec.launcher
        files = launcher.settings if launcher else {}
        pattern = files.get(name) or (name == "error" and files.get("output"))
        if not pattern:
            return os.devnull if name == "input" else (self.members and self.members[0].log) or ""
        variables = {
            "SLURM_JOB_ID": str(self.job.id),
            "SLURM_JOB_NAME": self.name,
            "SLURM_JOB_USER": self.owner,
            "SLURM_ARRAY_JOB_ID": str(self.array_id),
            **({"SLURM_ARRAY_TASK_ID": self.indices} if self.indices else {}),
            **({"SLURMD_NODENAME": self.hosts[0]} if self.hosts else {}),
        }
        return os.path.join(self.folder, allocation.file_name(pattern, variables))


def parse_states(words: Iterable[str]) -> set[str]:
    by_word = {code: state for state, code in CODES.items()} | {state: state for state in CODES}
    states = set()
    for word in map(str.upper, words):
        if word not in (*by_word, "ALL"):
            raise InputError(f"Invalid job state {quoted(word)}. {suggestion(word, CODES)}")
        states |= set(CODES) if word == "ALL" else {by_word[word]}
    return states


def vramq_states(flags: Flags) -> list[State]:
    """Returns the states of vramq in which a job may pass the flags' filter."""
    wanted = parse_states(listed(flags, "state"))
    wanted |= {_SHOWN_FOR[state] for state in wanted & _SHOWN_FOR.keys()}
    return [state for state in STATES if not wanted or _STATES[state] in wanted]


def folded(rows: Iterable[Row], unread: Mapping[int, Mapping[int, int]]) -> Iterator[Row]:
    """Yields one row, like `12_[4-9%2]`, for the tasks of an array that are pending.

    `unread` has the tasks that a row already stands for.
    """
    pending: dict[tuple[int, bool], list[Row]] = {}
    for row in rows:
        if row.indices and row.state == "PENDING" and not row.job.attempts:
            pending.setdefault((row.array_id, row.job.held), []).append(row)
        else:
            yield row
    for tasks in pending.values():
        # The last task's reason tells most, since the first ones may already have a slot.
        row, cap = tasks[-1], tasks[-1].job.max_running
        indices = {task.index or 0 for task in tasks}
        indices.update(*(unread.get(task.job.id, {}).values() for task in tasks))
        is_capped = cap and cap < jobs.MOST_ARRAY_TASKS
        row.indices = id_ranges(sorted(indices), None) + (f"%{cap}" if is_capped else "")
        row.is_folded = True
        yield row


def format_time(ms: float | None, otherwise: str) -> str:
    return f"{local_moment(ms):%Y-%m-%dT%H:%M:%S}" if ms else otherwise


def group_of(name: str) -> tuple[str, str]:
    """Returns the name and the id of a person's primary group, if this machine knows them."""
    with contextlib.suppress(KeyError, ValueError):
        gid = pwd.getpwnam(name).pw_gid
        return grp.getgrgid(gid).gr_name, str(gid)
    return "", ""


def uid_of(name: str) -> str:
    with contextlib.suppress(KeyError, ValueError):
        return str(pwd.getpwnam(name).pw_uid)
    return name
