"""A cluster in simulated time. It replaces the store and workers, and uses the real planner."""

import bisect
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from vramq.broker.model import busy
from vramq.broker.model.attempts import Member
from vramq.broker.model.cluster_state import ClusterState, Head, ReadySet, Reservation, Starts
from vramq.broker.model.constants import DOUBTED_SLOWDOWN, HEADS, RUN_TIME_WEIGHT
from vramq.broker.model.hosts import Host, Inventory
from vramq.broker.model.placements import Placement, Running
from vramq.broker.model.policy import Policy
from vramq.broker.model.specs import Shape
from vramq.scheduler import planner
from vramq.scheduler.queue_pass import Plan
from vramq.scheduler.simulator.cards import Cards
from vramq.scheduler.simulator.workload import Task

DEFAULT_PAIR_SPEED = 0.8
DEFAULT_SAVE_S = 60
DEFAULT_RESTORE_S = 120


@dataclass
class Run:
    """One attempt of a job."""

    members: Sequence[Member]
    start_s: float
    left_s: float
    """The seconds of work at full speed that were left at `counted_at`."""
    works_from: float
    """When it has restored its earlier work."""
    counted_at: float
    speed: float = 0
    due_s: float = math.inf
    """When it completes, or once it is stopped, when it has saved."""
    stopped_s: float | None = None
    end_s: float | None = None
    is_lost: bool = False
    """Whether its work has to be done again."""

    def count(self, now: float) -> None:
        if now > self.counted_at:
            self.left_s -= self.speed * (now - self.counted_at)
            self.counted_at = now

    def left_at(self, now: float) -> float:
        until = now if self.end_s is None else self.end_s
        return self.left_s - self.speed * max(0, until - self.counted_at)

    def useful_s(self, now: float) -> float:
        until = next(at for at in (self.stopped_s, self.end_s, now) if at is not None)
        return 0 if self.is_lost else max(0, until - self.works_from)


@dataclass
class Job:
    id: int
    task: Task
    shape: Shape
    state: Literal["future", "queued", "running", "complete", "timed_out"] = "future"
    runs: list[Run] = field(default_factory=list)
    preemptions: int = 0
    ended_s: float | None = None

    @property
    def ran_s(self) -> float:
        """Returns the length of its ended runs whose work it has kept."""
        kept = (run for run in self.runs if not run.is_lost)
        return sum(run.end_s - run.start_s for run in kept if run.end_s is not None)


class Simulation:
    """A running simulation. `advance` lets time pass, and `schedule` or `start` places jobs."""

    def __init__(
        self,
        tasks: Sequence[Task],
        cluster: Sequence[Inventory],
        policy: Policy | None = None,
        pair_speed: float = DEFAULT_PAIR_SPEED,
        save_s: float = DEFAULT_SAVE_S,
        restore_s: float = DEFAULT_RESTORE_S,
        measured: bool = True,
    ) -> None:
        """Unless `measured`, hosts report no utilisation, so that VRAM alone places the jobs."""
        self.now = 0.0
        self.policy = policy or Policy()
        in_order = enumerate(sorted(tasks, key=lambda task: task.submit_s), 1)
        self.jobs = {id: Job(id, task, _shape(task)) for id, task in in_order}
        self.ended = 0
        self._looks_at = 0.0
        self._cards = Cards({id: job.task for id, job in self.jobs.items()}, pair_speed, measured)
        by_name = sorted(cluster, key=lambda each: each.name)
        self.hosts = {each.name: self._cards.with_reading(Host(each)) for each in by_name}
        self._save_s, self._restore_s = save_s, restore_s
        self._busy: dict[str, int] = {}
        """How busy each kind keeps a card, as far as the hosts have measured."""
        self._hidden: set[int] = set()
        """The running jobs whose figures a saturated card has hidden so far."""
        self._host_speeds: dict[str, float] = {}
        self._events: list[tuple[float, int, Callable[[Job], None], Job, Run | None]] = []
        self._serial = itertools.count()
        self._queues: dict[str, list[Head]] = defaultdict(list)
        self._sets: dict[str, ReadySet] = {}
        self._run_times: dict[str | None, float] = {}
        """The recent mean run time of each kind, and under None that of all kinds."""
        self._starts: dict[str, Starts] = {}
        self._limit_ratios: dict[str, float] = {}
        self._reservations: Sequence[Reservation] = ()
        for job in self.jobs.values():
            self._at(job.task.submit_s, self._enqueue, job)
            if job.task.deadline_s is not None:
                # The timeout comes just after the deadline, so a job that ends on it has met it.
                self._at(math.nextafter(job.task.deadline_s, math.inf), self._time_out, job)

    def run(self, until: float = math.inf) -> None:
        for _ in self.steps(until):
            pass

    def steps(self, until: float) -> Iterator[None]:
        moment = self.next_event()
        while moment <= until and moment < math.inf:
            self.advance(moment)
            self.schedule()
            yield
            moment = self.next_event()
        if moment < math.inf:
            self.advance(until)

    def next_event(self) -> float:
        while self._events and _is_stale(self._events[0][0], *self._events[0][3:]):
            heapq.heappop(self._events)
        return self._events[0][0] if self._events else math.inf

    def advance(self, to: float) -> None:
        while self.next_event() <= to:
            self.now, _, action, job, _ = heapq.heappop(self._events)
            action(job)
        self.now = to

    def cluster(self) -> ClusterState:
        sets, hosts = list(self._sets.values()), list(self.hosts.values())
        return ClusterState(
            hosts,
            sets,
            self.now,
            self.policy,
            self._reservations,
            self._starts,
            self._run_times.get(None),
            limit_ratios=self._limit_ratios,
        )

    def plan(self) -> Plan:
        plan = planner.plan(self.cluster())
        if plan.errors:
            raise next(iter(plan.errors.values()))
        self._reservations = plan.reservations
        return plan

    def schedule(self) -> None:
        """Carries out the planner's plans."""
        again = True
        while again and self._sets:
            plan = self.plan()
            for placement in plan.placements:
                self.start(placement)
            for preemption in plan.preemptions:
                self._preempt(self.jobs[preemption.job])
            again = plan.partial or bool(plan.preemptions)
            self._look_again(plan)

    def _look_again(self, plan: Plan) -> None:
        """Has the planner run again as jobs age, which may make sharing with them pay."""
        refusals = (each for some in plan.unshared.values() for each in some)
        ids = {id for e in refusals if e.objection in ("watched", "slower") for id in e.jobs}
        if youngest := max((self.jobs[id] for id in ids), key=_last_start, default=None):
            at = self.now + max(busy.SETTLED_S, self.now - _last_start(youngest))
            if not self.now < self._looks_at <= at:
                self._looks_at = at
                self._at(at, lambda _: None, youngest)

    def start(self, placement: Placement) -> None:
        """Starts a queued job. The caller must have checked that the placement fits."""
        job = self.jobs[placement.job]
        task, resumable = job.task, bool(job.task.request.resumable)
        self._dequeue(job)
        job.state = "running"
        saved = next((run for run in reversed(job.runs) if not run.is_lost), None)
        left_s = saved.left_s if saved else task.duration_s
        works_from = self.now + (self._restore_s if saved else 0)
        job.runs.append(Run(placement.members, self.now, left_s, works_from, works_from))
        for rank, member in enumerate(placement.members):
            running = Running.starting(placement, rank, task.owner, task.priority, self.now)
            running = running._replace(deadline=task.deadline_s).stoppable(
                task.preemptible, resumable, job.preemptions, placement.turn
            )
            self.hosts[member.host] = self.hosts[member.host].with_running(running)
        lately = self._starts.get(task.owner, Starts()).faded(self.now)
        self._starts[task.owner] = Starts(lately + 1, self.now)
        self._set_speeds(member.host for member in placement.members)
        if not self._cards.is_as_expected(running):
            self._at(self.now + busy.FIRST_FIGURE_S, self._measure, job)
        if running.turn:
            # The daemon plans every second, but the simulation only when something happens.
            self._at(running.yields_from(self.policy.min_turn), lambda _: None, job)

    def set_host(self, name: str, *, online: bool = True, speed: float = 1) -> None:
        """Sets a host's speed and status. If it goes offline, its jobs start over."""
        if not online:
            for running in self.hosts[name].running:
                self._requeue(self.jobs[running.job], is_lost=True)
        self.hosts[name] = replace(self.hosts[name], status="active" if online else "offline")
        self._host_speeds[name] = speed
        self._set_speeds([name])

    def useful_s(self, job: Job) -> float:
        """Returns the part of a job's time that does not count as waiting."""
        if not (self._cards.have_loads and job.runs):
            return sum(run.useful_s(self.now) for run in job.runs)
        kept = next((run for run in reversed(job.runs) if not run.is_lost), None)
        return job.task.duration_s - kept.left_at(self.now) if kept else 0

    def progress(self, job: Job) -> float:
        """Returns the true share of its work that a running job has done."""
        return 1 - job.runs[-1].left_at(self.now) / (job.task.duration_s or 1)

    def _at(
        self, when: float, action: Callable[[Job], None], job: Job, run: Run | None = None
    ) -> None:
        heapq.heappush(self._events, (when, next(self._serial), action, job, run))

    def _preempt(self, job: Job) -> None:
        """A resumable job holds its cards while it saves. Any other leaves at once."""
        job.preemptions += 1
        if not job.task.request.resumable:
            self._requeue(job, is_lost=True)
            return
        run = job.runs[-1]
        run.count(self.now)
        run.speed, run.stopped_s, run.due_s = 0, self.now, self.now + self._save_s
        self._at(run.due_s, self._requeue, job, run)
        for name, running in self._members(job):
            others = self.hosts[name].without(running)
            self.hosts[name] = others.with_running(running._replace(stopping=True))

    def _measure(self, job: Job) -> None:
        """Gives a job the figure that its host would find, and its kind too unless it is hidden."""
        for name, running in self._members(job):
            percent = self._cards.measure(self.hosts[name], running)
            if percent is None:
                percent = running.busy_percent or busy.FULL
                self._hidden.add(job.id)
            else:
                self._hidden.discard(job.id)
                self._busy[job.shape.kind] = percent
                self._learn(job.shape.kind)
            others = self.hosts[name].without(running)
            self.hosts[name] = others.with_running(running._replace(busy_percent=percent))

    def _learn(self, kind: str) -> None:
        run_time_s, percent = self._run_times.get(kind), self._busy.get(kind)
        for set_id, ready in self._sets.items():
            if ready.shape.kind == kind:
                self._sets[set_id] = ready._replace(run_time_s=run_time_s, busy_percent=percent)

    def _requeue(self, job: Job, is_lost: bool = False) -> None:
        job.runs[-1].is_lost = is_lost
        self._stop(job)
        self._enqueue(job)

    def _enqueue(self, job: Job) -> None:
        job.state = "queued"
        bisect.insort(self._queues[_set_id(job)], _head(job))
        self._refresh(job)

    def _dequeue(self, job: Job) -> None:
        self._queues[_set_id(job)].remove(_head(job))
        self._refresh(job)

    def _refresh(self, job: Job) -> None:
        set_id, task = _set_id(job), job.task
        if queue := self._queues[set_id]:
            self._sets[set_id] = ReadySet(
                id=set_id,
                priority=task.priority,
                shape=job.shape,
                heads=queue[:HEADS],
                size=len(queue),
                run_time_s=self._run_times.get(job.shape.kind),
                deadline=task.deadline_s,
                ran_s=job.ran_s,
                busy_percent=self._busy.get(job.shape.kind),
            )
        else:
            del self._queues[set_id], self._sets[set_id]

    def _complete(self, job: Job) -> None:
        kind = job.shape.kind
        if job.id in self._hidden:
            if self.now - job.runs[-1].start_s > DOUBTED_SLOWDOWN * self._run_times.get(kind, 0):
                self._busy.pop(kind, None)
        elif self._cards.are_measured and kind not in self._busy and job.task.request.gpus:
            self._measure(job)
        self._stop(job)
        self._end(job, "complete")
        # A host that measures its cards leaves out the time that a job lost to its neighbours.
        seconds = job.task.duration_s if self._cards.are_measured else job.ran_s
        owner = job.task.owner
        if limit_s := job.task.request.time_s:
            mean = self._limit_ratios.get(owner, 1)
            self._limit_ratios[owner] = mean + RUN_TIME_WEIGHT * (seconds / limit_s - mean)
        for key in (kind, None):
            mean = self._run_times.get(key, seconds)
            self._run_times[key] = mean + RUN_TIME_WEIGHT * (seconds - mean)
        self._learn(kind)

    def _time_out(self, job: Job) -> None:
        if job.state == "running":
            self._stop(job)
        else:
            self._dequeue(job)
        self._end(job, "timed_out")

    def _end(self, job: Job, state: Literal["complete", "timed_out"]) -> None:
        job.state, job.ended_s = state, self.now
        self.ended += 1

    def _members(self, job: Job) -> list[tuple[str, Running]]:
        names = dict.fromkeys(member.host for member in job.runs[-1].members)
        return [(name, r) for name in names for r in self.hosts[name].running if r.job == job.id]

    def _stop(self, job: Job) -> None:
        job.runs[-1].end_s = self.now
        members = self._members(job)
        for name, running in members:
            self.hosts[name] = self.hosts[name].without(running)
        self._set_speeds(name for name, _ in members)
        self._hidden.discard(job.id)
        for id in {each.job for name, _ in members for each in self.hosts[name].running}:
            if id in self._hidden:
                self._measure(self.jobs[id])

    def _set_speeds(self, hosts: Iterable[str]) -> None:
        """Sets the speed of these hosts' jobs. A gang goes at the pace of its slowest member."""
        hosts = [*hosts]
        for name in hosts:
            self.hosts[name] = self._cards.with_reading(self.hosts[name])
        for id in dict.fromkeys(each.job for name in hosts for each in self.hosts[name].running):
            job = self.jobs[id]
            run = job.runs[-1]
            speed = min(map(self._speed, run.members))
            if speed != run.speed and run.stopped_s is None:
                run.count(self.now)
                run.speed = speed
                run.due_s = run.counted_at + max(0, run.left_s) / speed
                self._at(run.due_s, self._complete, job, run)

    def _speed(self, member: Member) -> float:
        sharing = self._cards.speed(self.hosts[member.host], member)
        return self._host_speeds.get(member.host, 1) * sharing


def _last_start(job: Job) -> float:
    return job.runs[-1].start_s


def _is_stale(when: float, job: Job, run: Run | None) -> bool:
    return job.ended_s is not None or (
        run is not None and (run.end_s is not None or run.due_s != when)
    )


def _shape(task: Task) -> Shape:
    return Shape(owner=task.owner, kind=task.kind_or_default, request=task.request)


def _head(job: Job) -> Head:
    """Returns the job's queue entry. As in the store, time spent running is not waiting."""
    ran_s = sum(run.end_s - run.start_s for run in job.runs if run.end_s is not None)
    return Head(job.id, job.task.submit_s + ran_s)


def _set_id(job: Job) -> str:
    task, request = job.task, job.task.request
    sizes = (request.gpus, request.vram_mb, request.millicores, request.mem_mb, request.time_s)
    terms = (request.nodes, request.resumable, request.requeues, task.deadline_s, job.ran_s)
    return repr((task.priority, task.owner, job.shape.kind, sizes, terms))
