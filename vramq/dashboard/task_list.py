"""Makes Flower's tasks and counts describe jobs, and not Celery's wake-up messages."""

from collections import Counter
from typing import Any

from vramq.dashboard.relay import NO_WORKER, PROGRESS, Event


class TaskList:
    def __init__(self, state: Any) -> None:
        self._state = state
        self._workers: dict[str, str] = {}
        """The worker of each running job, by job id."""
        self._active: Counter[str] = Counter()
        self._take = state.event
        self._observe = state.metrics.observe_task
        state.event = self._on_worker_event
        state.metrics.observe_task = self._observe_nameless

    def show(self, events: list[Event]) -> None:
        state = self._state
        for event in events:
            if event["type"] != f"task-{PROGRESS}":
                self._take(event)
                self._workers.pop(event["uuid"], None)
            if event["type"] == "task-started":
                self._workers[event["uuid"]] = event["hostname"]
            if task := state.tasks.get(event["uuid"]):
                task.result, task.owner = event.get("result"), event.get("owner")
                if event["hostname"] == NO_WORKER:
                    task.worker = None
        state.workers.pop(NO_WORKER, None)
        self._active = Counter(self._workers.values())

    def _on_worker_event(self, event: Event) -> None:
        self._take(event | {"active": self._active[event["hostname"]]})

    def _observe_nameless(self, worker: str, event: Event, task: object) -> None:
        """Keeps job names out of Flower's metrics, which need no login and grow with each name."""
        self._observe(worker, event | {"name": "job"}, task)
