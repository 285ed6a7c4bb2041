"""Adapts Flower's own pages: they are behind our login, show jobs, and hide what is private."""

import copy
import re
from collections import Counter, defaultdict
from types import SimpleNamespace
from typing import Any

import flower.urls
from flower.api.tasks import ListTasks, ListTaskTypes, TaskInfo
from flower.utils import search
from flower.views.error import NotFoundErrorHandler
from flower.views.tasks import TasksDataTable, TasksView, TaskView
from flower.views.workers import WorkersView, WorkerView
from tornado import web

from vramq.broker.text import without_password
from vramq.dashboard.handlers import Context, Handler
from vramq.dashboard.rendering import link
from vramq.dashboard.task_events import MOST_JOBS, NEVER_STARTED, NO_WORKER, PROGRESS, Event

_WITHOUT_LOGIN = ("/healthcheck", "/static/(.*)", "/login/?", "/logout")
_SECRET_NAME = re.compile(r"pass|secret|token|credential", re.IGNORECASE)


def guarded(context: Context) -> list[Any]:
    """Returns Flower's routes in their order. Any that is not named here is only for admins."""
    search.MIN_SUBSTRING_LENGTH = 1
    guards: dict[type, type] = {
        TasksView: _OwnTasks,
        ListTasks: _OwnTasks,
        ListTaskTypes: _OwnTasks,
        TaskInfo: _OwnTasks,
        TasksDataTable: _TaskTable,
        TaskView: _TaskPage,
        WorkersView: _WorkerList,
        WorkerView: _WorkerPage,
        NotFoundErrorHandler: Handler,
    }
    found = []
    for entry in flower.urls.handlers:
        route = entry if isinstance(entry, web.url) else web.url(*entry)
        path, theirs = route.regex.pattern.removesuffix("$"), route.handler_class
        if path in _WITHOUT_LOGIN:
            found.append((path, theirs, route.kwargs))
        else:
            guard = _Home if path == "/" else guards.get(theirs, _ForAdmins)
            found.append((path, type(theirs.__name__, (guard, theirs), {}), {"context": context}))
    return found


class _ForAdmins(Handler):
    async def prepare(self) -> None:
        await super().prepare()
        if self.service.principal.is_restricted:
            raise web.HTTPError(403, "Only an admin of this queue may use this part of Flower.")


class _WorkerList(_ForAdmins):
    application: Any

    async def prepare(self) -> None:
        """Counts the tasks that /tasks lists. Flower counts events, which a retry repeats."""
        await super().prepare()
        state = self.application.events.state
        counts = _tasks_by_worker(state)
        state.workers.pop(NEVER_STARTED, None)
        # Flower forgets a worker that has stopped, but not its tasks.
        for name in {*state.workers, *counts}:
            worker, _ = state.get_or_create_worker(name)
            worker.active = counts[name]["STARTED"]
            state.counter[name]["task-received"] = counts[name].total()
            state.counter[name]["task-failed"] = counts[name]["FAILURE"]
            state.counter[name]["task-succeeded"] = counts[name]["SUCCESS"]


def _tasks_by_worker(state: Any) -> defaultdict[str, Counter[str]]:
    """Returns how many of each worker's tasks are in each state."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for task in state.tasks.data.values():
        if task.worker:
            counts[task.worker.hostname][task.state] += 1
    return counts


def _is_plain_visit(handler: Handler) -> bool:
    return "text/html" in handler.request.headers.get("Accept", "") and not handler.request.query


class _Home(_WorkerList):
    async def prepare(self) -> None:
        """Sends a browser to the GPUs page. Other clients get Flower's own answer."""
        if _is_plain_visit(self):
            await Handler.prepare(self)
            self.redirect("/gpus")
        else:
            await super().prepare()


class _WorkerPage(_ForAdmins):
    application: Any

    async def prepare(self) -> None:
        await super().prepare()
        name = self.path_args[0]
        if name == NEVER_STARTED:
            self.redirect(link("/tasks", worker=name))
        elif _is_plain_visit(self):
            # Flower would open the tab about the pool, and list only the first fifty jobs.
            self.redirect(link(self.request.path, limit=MOST_JOBS) + "#tab-tasks")
        elif name in self.application.workers:
            # This may join an earlier question, or meet a connection from before Redis restarted.
            await self.application.update_workers(workername=name)
            # Flower would show those jobs. It waits for its own question only if it has no answer.
            self.application.workers[name].pop("active", None)

    def render(self, template: str, **names: Any) -> Any:
        # The controls of pools, queues and registered tasks do nothing for our workers.
        worker = names.get("worker", {}) | {"registered": []}
        if "stats" in worker:
            # Celery's own totals are those of the wake-up messages.
            counts = _tasks_by_worker(self.application.events.state)[worker["name"]]
            worker["stats"] = worker["stats"] | {"total": dict(sorted(counts.items()))}
        return super().render(template, **names | {"read_only": True, "worker": worker})


class _OwnTasks(Handler):
    application: Any

    async def prepare(self) -> None:
        await super().prepare()
        asked = self.asked_job()
        if asked.isdecimal() and len(asked) < 16:
            # Flower holds only the jobs that changed last.
            await self.ask(lambda: self.context.relay.relay([int(asked)]))
        tasks, may_use = self.application.events.state.tasks.data, self.service.principal.may_use
        if asked in tasks and may_use(tasks[asked].owned_by):
            self.show_only({asked: tasks[asked]})
        elif self.service.principal.is_restricted:
            self.show_only({id: task for id, task in tasks.items() if may_use(task.owned_by)})

    def asked_job(self) -> str:
        """Returns the id of the one job that the request is about, if there is one."""
        return self.path_args[0] if self.path_args else ""

    def show_only(self, tasks: dict[str, Any]) -> None:
        """Gives Flower's handler a copy of the application that has no other tasks."""
        state = SimpleNamespace(
            tasks=tasks,
            search_engine=self.application.events.state.search_engine,
            task_types=lambda: sorted({task.name for task in tasks.values()}),
        )
        self.application = copy.copy(self.application)
        self.application.events = SimpleNamespace(state=state)


class _TaskTable(_OwnTasks):
    def asked_job(self) -> str:
        return self.text("search[value]").strip()


class _TaskPage(_OwnTasks):
    async def prepare(self) -> None:
        await super().prepare()
        asked = self.asked_job()
        if (
            asked.isascii()
            and asked.isdecimal()
            and asked not in self.application.events.state.tasks
        ):
            # That page has the public part of another person's job, or says that there is none.
            self.redirect(f"/job/{asked}")


def hide_passwords(flower: Any) -> None:
    """Makes Flower redact each worker's answer as it arrives, which covers every page and route."""
    store_answer = flower.inspector._on_update
    flower.inspector._on_update = lambda worker, question, answer: store_answer(
        worker, question, redacted(answer)
    )
    flower.broker_uri = without_password(flower.broker_uri)


def redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            name: "***" if item and _SECRET_NAME.search(str(name)) else redacted(item)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redacted(item) for item in value]
    return without_password(value) if isinstance(value, str) else value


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
