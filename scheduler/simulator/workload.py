"""Reads, writes and generates workloads and clusters. docs/simulator.md has the formats."""

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from vramq.broker import tables
from vramq.broker.errors import InputError
from vramq.broker.model import busy
from vramq.broker.model.attempts import Member
from vramq.broker.model.hosts import Card, Inventory
from vramq.broker.model.jobs import JobRecord
from vramq.broker.model.specs import Request
from vramq.broker.text import quoted
from vramq.broker.units import GIB

_JOB_COLUMNS = ["job_id", "submit_s", "duration_s", "gpus", "vram_mb", "cpus", "ram_mb"]
_JOB_COLUMNS += ["priority", "owner", "time_limit_s", "deadline_s", "preemptible", "kind"]
_JOB_COLUMNS += ["resumable", "nodes", "gpu_busy"]
_HOST_COLUMNS = ("host", "gpus", "vram_mb", "cpus", "ram_mb", "gpu_name")
_UNLIMITED = 1 << 40
_YES_NO = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


@dataclass(frozen=True)
class Task:
    """One job of a workload. Times are in seconds from the workload's start."""

    name: str
    submit_s: float
    duration_s: float
    """The run time when the job has its cards to itself. The planner never sees it."""
    request: Request
    priority: int = 3
    owner: str = "someone"
    deadline_s: float | None = None
    preemptible: bool = False
    kind: str | None = None
    gpu_busy: float | None = None
    """The share of the time that it keeps its cards busy when alone. The planner never sees it."""

    @property
    def kind_or_default(self) -> str:
        request = self.request
        return self.kind or f"{self.owner} {request.gpus} {request.vram_mb} {request.millicores}"


def read_jobs(path: Path) -> list[Task]:
    tasks: dict[str, Task] = {}
    for row in tables.read(path, _JOB_COLUMNS[:3], _JOB_COLUMNS[3:]):
        name, submit_s = row.cells["job_id"], row.number("submit_s") or 0
        gpus, deadline_s = row.whole("gpus", 0, 64), row.number("deadline_s")
        nodes = row.whole("nodes", 1, 512)
        if name in tasks:
            raise row.error(f"job_id {quoted(name)} is used twice. Give each job its own.")
        if deadline_s is not None and deadline_s < submit_s:
            raise row.error("deadline_s is before submit_s. Count both from the workload's start.")
        request = Request(
            gpus=1 if gpus is None else gpus,
            vram_mb=None if gpus == 0 else math.ceil(row.number("vram_mb", 1) or 0) or None,
            millicores=round(1000 * (row.number("cpus", 0, 2048) or (1 if gpus == 0 else 0))),
            mem_mb=math.ceil(row.number("ram_mb") or 0),
            time_s=row.number("time_limit_s") or None,
            resumable=_is_set(row, "resumable") or None,
            nodes=None if nodes == 1 else nodes,
        )
        tasks[name] = Task(
            name=name,
            submit_s=submit_s,
            duration_s=row.number("duration_s") or 0,
            request=request,
            priority=row.whole("priority", 1, 5) or 3,
            owner=row.text("owner") or Task.owner,
            deadline_s=deadline_s,
            preemptible=_is_set(row, "preemptible"),
            kind=row.text("kind"),
            gpu_busy=row.number("gpu_busy", 0, 1),
        )
    if not tasks:
        raise InputError(f"{path} has no jobs. Add a row for each.")
    return list(tasks.values())


def _is_set(row: tables.Row, column: str) -> bool:
    # pandas writes 1.0 for 1 if the column has gaps.
    text = (row.text(column) or "no").lower().removesuffix(".0")
    if text not in _YES_NO:
        raise row.error(f"{column} is {quoted(text)}. Give yes or no.")
    return _YES_NO[text]


def read_cluster(path: Path) -> list[Inventory]:
    hosts: dict[str, Inventory] = {}
    for row in tables.read(path, _HOST_COLUMNS[:2], _HOST_COLUMNS[2:]):
        name, gpus = row.cells["host"], row.whole("gpus", 0, 1024) or 0
        vram_mb = row.whole("vram_mb") or 0
        if name in hosts:
            raise row.error(f"host {quoted(name)} is there twice. Give each its own name.")
        if name.lower().rstrip(":") in ("total", "totals", "sum", "grand total"):
            raise row.error(f"{quoted(name)} looks like a row of totals. Remove it, or rename it.")
        if gpus and not vram_mb:
            raise row.error("vram_mb is missing. Give the MiB of one card.")
        cpus, ram_mb = row.number("cpus", 0, 2048), row.whole("ram_mb")
        hosts[name] = host(name, [vram_mb] * gpus, cpus, ram_mb, row.text("gpu_name"))
    if not hosts:
        raise InputError(f"{path} has no hosts. Add a row for each.")
    return list(hosts.values())


def host(
    name: str,
    cards_mb: Sequence[int],
    cpus: float | None = None,
    ram_mb: int | None = None,
    model: str | None = None,
) -> Inventory:
    """Returns a host's inventory. Cores and RAM are unlimited unless they are given."""
    return Inventory(
        name=name,
        hostname=name,
        boot_id="",
        cards=[
            Card(uuid=f"{name}:{n}", index=n, model=model or f"{size} MiB", capacity_mb=size)
            for n, size in enumerate(cards_mb)
        ],
        millicores=_UNLIMITED if cpus is None else round(cpus * 1000),
        mem_mb=_UNLIMITED if ram_mb is None else ram_mb,
        max_jobs=_UNLIMITED,
    )


def write_jobs(tasks: Iterable[Task], path: Path) -> None:
    def row(task: Task) -> list[object]:
        request = task.request
        sizes = (request.gpus, request.vram_mb, request.millicores / 1000, request.mem_mb)
        terms = (task.priority, task.owner, request.time_s, task.deadline_s, int(task.preemptible))
        more = (task.kind, int(bool(request.resumable)), request.nodes or 1, task.gpu_busy)
        return [task.name, task.submit_s, task.duration_s, *sizes, *terms, *more]

    tables.write(path, _JOB_COLUMNS, map(row, tasks))


def write_cluster(inventories: Iterable[Inventory], path: Path) -> None:
    """Writes a cluster file. A row has one kind of card, so a mixed host takes several rows."""
    rows = []
    for each in inventories:
        cards = [(card.capacity_mb, card.model) for card in each.cards]
        cpus = None if each.millicores == _UNLIMITED else each.millicores / 1000
        ram_mb = None if each.mem_mb == _UNLIMITED else each.mem_mb
        for position, (size, model) in enumerate([*dict.fromkeys(cards)] or [(0, "")]):
            name = f"{each.name}+{position}" if position else each.name
            rows.append([name, cards.count((size, model)), size, cpus, ram_mb, model])
    tables.write(path, _HOST_COLUMNS, rows)


def generate(number: int, seed: int, cluster: Sequence[Inventory]) -> list[Task]:
    """Generates jobs that about fill the cluster. Most are short, and a few are very long."""
    rng = random.Random(seed)
    cards = [card.capacity_mb for each in cluster for card in each.cards]
    if not cards:
        raise InputError("The cluster has no GPUs to make a workload for. Give it some.")
    widest, card_mb = max(len(each.cards) for each in cluster), min(cards)
    drafts = []
    for _ in range(number):
        share = rng.choices([1 / 8, 1 / 4, 1 / 2, 3 / 4, 1], [2, 3, 2, 1, 3])[0]
        gpus = min(widest, rng.choices([1, 2, 4], [6, 3, 1])[0]) if share == 1 else 1
        drafts.append((gpus, share, round(min(2 * 86400, 10 + rng.lognormvariate(7, 1.3)))))
    work = sum(gpus * share * duration for gpus, share, duration in drafts)
    gap_s = work * card_mb / sum(cards) / number
    now = 0.0
    tasks = []
    for position, (gpus, share, duration) in enumerate(drafts, 1):
        limit = round(duration * rng.uniform(1.5, 5))
        request = Request(
            gpus=gpus,
            vram_mb=None if share == 1 else int(card_mb * share) // GIB * GIB or card_mb,
            time_s=limit if rng.random() < 0.7 else None,
        )
        deadline_s = round(now + limit + rng.uniform(600, 14400)) if rng.random() < 0.2 else None
        priority = rng.choices([1, 2, 3, 4, 5], [1, 2, 10, 2, 1])[0]
        owner = f"owner-{rng.choices([1, 2, 3, 4], [8, 4, 2, 1])[0]}"
        tasks.append(
            Task(str(position), round(now), duration, request, priority, owner, deadline_s)
        )
        now += rng.expovariate(1 / gap_s)
    return tasks


def from_history(jobs: Iterable[JobRecord]) -> list[Task]:
    """Returns tasks for the ended jobs that ran and were not cancelled, free to use any host."""
    ran = [
        job
        for job in jobs
        if job.state != "cancelled" and job.attempts and job.attempts[-1].started_at
    ]
    if not ran:
        raise InputError("No job has run to its end yet, so there is no history. Try --generate.")
    origin = min(job.submitted_at for job in ran)
    members = ((job, job.attempts[-1].members) for job in ran)
    return [
        _task(job, each, origin)
        for job, some in members
        for each in some
        if each.layers or not each.rank
    ]


def _task(job: JobRecord, member: Member, origin: int) -> Task:
    """Returns a job as a task. A shard becomes a task of its own, since shards differ in size."""
    asked, attempt = job.shape.request, job.attempts[-1]
    booked_mb = member.bookings[0].vram_mb if asked.auto or asked.vram_mb or member.layers else None
    request = Request(
        gpus=asked.gpus,
        vram_mb=booked_mb,
        millicores=asked.millicores,
        mem_mb=asked.mem_mb,
        time_s=None if asked.requeues else asked.time_s,
        resumable=asked.resumable,
        nodes=asked.nodes,
    )
    turns = job.attempts if asked.keeps_work else [attempt]
    measured = (each for each in turns if each.members[0].busy_basis != "assumed")
    slowed_s = sum(min(each.run_time_s, each.members[0].slowed_s) for each in measured)
    percent = member.known_busy_percent
    return Task(
        name=f"{job.id}.{member.rank}" if member.layers else str(job.id),
        submit_s=(job.submitted_at - origin) / 1000,
        duration_s=sum(each.run_time_s for each in turns) - slowed_s,
        request=request,
        priority=job.priority,
        owner=job.owner,
        deadline_s=(job.deadline - origin) / 1000 if job.deadline else None,
        preemptible=job.preemptible,
        kind=job.shape.kind,
        gpu_busy=None if percent is None else percent / busy.FULL,
    )
