"""A cluster in simulated time. It replaces the store and workers, and uses the real planner."""

import bisect
import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from vramq.broker.cluster_state import HEADS, ClusterState, Head, ReadySet, Reservation, Starts
from vramq.broker.constants import RUN_TIME_WEIGHT
from vramq.broker.hosts import Host, Inventory, Running
from vramq.broker.jobs import Member, Placement
from vramq.broker.policy import Policy
from vramq.broker.specs import Shape
from vramq.scheduler import planner
from vramq.scheduler.simulator.workload import Task

DEFAULT_PAIR_SPEED = 0.8


@dataclass
class Run:
    """One attempt of a job."""

    member: Member
    start_s: float
    left_s: float
    """The seconds of work at full speed that were left at `counted_at`."""
    counted_at: float
    speed: float = 0
    due_s: float = math.inf
    end_s: float | None = None


@dataclass
class Job:
    id: int
    task: Task
    shape: Shape
    state: Literal["future", "queued", "running", "complete", "timed_out"] = "future"
    runs: list[Run] = field(default_factory=list)
    ended_s: float | None = None


class Simulation:
    """A running simulation. `advance` lets time pass, and `schedule` or `start` places jobs."""

    def __init__(
        self,
        tasks: Sequence[Task],
        cluster: Sequence[Inventory],
        policy: Policy | None = None,
        pair_speed: float = DEFAULT_PAIR_SPEED,
    ) -> None:
        self.now = 0.0
        self.policy = policy or Policy()
        self.hosts = {each.name: Host(each) for each in sorted(cluster, key=lambda h: h.name)}
        in_order = enumerate(sorted(tasks, key=lambda task: task.submit_s), 1)
        self.jobs = {id: Job(id, task, _shape(task)) for id, task in in_order}
        self.ended = 0
        self._pair_speed = pair_speed
        self._host_speeds: dict[str, float] = {}
        self._events: list[tuple[float, int, Callable[[Job], None], Job, Run | None]] = []
        self._serial = itertools.count()
        self._queues: dict[str, list[Head]] = defaultdict(list)
        self._sets: dict[str, ReadySet] = {}
        self._run_times: dict[str | None, float] = {}
        """The recent mean run time of each kind, and under None that of all kinds."""
        self._starts: dict[str, Starts] = {}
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
        )

    def plan(self) -> planner.Plan:
        plan = planner.plan(self.cluster())
        if plan.faults:
            raise next(iter(plan.faults.values()))
        self._reservations = plan.reservations
        return plan

    def schedule(self) -> None:
        """Carries out the planner's plans. A preempted job stops at once, and starts over."""
        again = True
        while again and self._sets:
            plan = self.plan()
            for placement in plan.placements:
                self.start(placement)
            for preemption in plan.preemptions:
                self._stop(self.jobs[preemption.job])
                self._enqueue(self.jobs[preemption.job])
            again = plan.partial or bool(plan.preemptions)

    def start(self, placement: Placement) -> None:
        """Starts a queued job. The caller must have checked that the placement fits."""
        job, member = self.jobs[placement.job], placement.members[0]
        task = job.task
        self._dequeue(job)
        job.state = "running"
        job.runs.append(Run(member, self.now, task.duration_s, self.now))
        running = Running.starting(placement, 0, task.owner, task.priority, self.now)
        running = running._replace(preemptible=task.preemptible)
        self.hosts[member.host] = self.hosts[member.host].with_running(running)
        lately = self._starts.get(task.owner, Starts()).faded(self.now)
        self._starts[task.owner] = Starts(lately + 1, self.now)
        self._set_speeds(member.host)

    def set_host(self, name: str, *, online: bool = True, speed: float = 1) -> None:
        """Sets a host's speed and status. If it goes offline, its jobs start over."""
        if not online:
            for running in self.hosts[name].running:
                self._stop(self.jobs[running.job])
                self._enqueue(self.jobs[running.job])
        self.hosts[name] = replace(self.hosts[name], status="active" if online else "offline")
        self._host_speeds[name] = speed
        self._set_speeds(name)

    def progress(self, job: Job) -> float:
        """Returns the true share of its work that a running job has done."""
        run = job.runs[-1]
        left_s = run.left_s - run.speed * (self.now - run.counted_at)
        return 1 - left_s / (job.task.duration_s or 1)

    def _at(
        self, when: float, action: Callable[[Job], None], job: Job, run: Run | None = None
    ) -> None:
        heapq.heappush(self._events, (when, next(self._serial), action, job, run))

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
            )
        else:
            del self._queues[set_id], self._sets[set_id]

    def _complete(self, job: Job) -> None:
        self._stop(job)
        self._end(job, "complete")
        seconds = self.now - job.runs[-1].start_s
        for kind in (job.shape.kind, None):
            mean = self._run_times.get(kind, seconds)
            self._run_times[kind] = mean + RUN_TIME_WEIGHT * (seconds - mean)
        for set_id, ready in self._sets.items():
            if ready.shape.kind == job.shape.kind:
                self._sets[set_id] = ready._replace(run_time_s=self._run_times[job.shape.kind])

    def _time_out(self, job: Job) -> None:
        if job.state == "running":
            self._stop(job)
        else:
            self._dequeue(job)
        self._end(job, "timed_out")

    def _end(self, job: Job, state: Literal["complete", "timed_out"]) -> None:
        job.state, job.ended_s = state, self.now
        self.ended += 1

    def _stop(self, job: Job) -> None:
        run = job.runs[-1]
        run.end_s = self.now
        host = self.hosts[run.member.host]
        self.hosts[host.name] = host.without(next(r for r in host.running if r.job == job.id))
        self._set_speeds(host.name)

    def _set_speeds(self, name: str) -> None:
        """Slows each job to pair_speed ** log2(k), where k jobs share its busiest card."""
        jobs = [self.jobs[running.job] for running in self.hosts[name].running]
        crowd = Counter(b.uuid for job in jobs for b in job.runs[-1].member.bookings)
        for job in jobs:
            run = job.runs[-1]
            most = max((crowd[booking.uuid] for booking in run.member.bookings), default=1)
            speed = self._host_speeds.get(name, 1) * self._pair_speed ** math.log2(most)
            if speed != run.speed:
                run.left_s -= run.speed * (self.now - run.counted_at)
                run.speed, run.counted_at = speed, self.now
                run.due_s = self.now + max(0, run.left_s) / speed
                self._at(run.due_s, self._complete, job, run)


def _is_stale(when: float, job: Job, run: Run | None) -> bool:
    return job.ended_s is not None or (
        run is not None and (run.end_s is not None or run.due_s != when)
    )


def _shape(task: Task) -> Shape:
    request = task.request
    kind = task.kind or f"{task.owner} {request.gpus} {request.vram_mb} {request.millicores}"
    return Shape(owner=task.owner, kind=kind, request=request)


def _head(job: Job) -> Head:
    """Returns the job's queue entry. As in the store, time spent running is not waiting."""
    ran_s = sum(run.end_s - run.start_s for run in job.runs if run.end_s is not None)
    return Head(job.id, job.task.submit_s + ran_s)


def _set_id(job: Job) -> str:
    task, request = job.task, job.task.request
    sizes = (request.gpus, request.vram_mb, request.millicores, request.mem_mb, request.time_s)
    return repr((task.priority, task.owner, job.shape.kind, sizes, task.deadline_s))
