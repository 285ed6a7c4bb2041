"""Puts Flower's own routes behind our login, and shows each person only their own tasks there."""

import copy
from types import SimpleNamespace
from typing import Any

import flower.urls
from flower.api.tasks import ListTasks, ListTaskTypes, TaskInfo
from flower.utils import search
from flower.views.error import NotFoundErrorHandler
from flower.views.tasks import TasksDataTable, TasksView, TaskView
from flower.views.workers import WorkerView
from tornado import web

from vramq.dashboard.handlers import Context, Handler

_WITHOUT_LOGIN = ("/healthcheck", "/static/(.*)", "/login/?", "/logout")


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


class _Home(_ForAdmins):
    async def prepare(self) -> None:
        """Sends a browser to the GPUs page. Other clients get Flower's own answer."""
        if "text/html" in self.request.headers.get("Accept", "") and not self.request.query:
            await Handler.prepare(self)
            self.redirect("/gpus")
        else:
            await super().prepare()


class _WorkerPage(_ForAdmins):
    def render(self, template: str, **names: Any) -> Any:
        # The controls of pools, queues and registered tasks do nothing for our workers.
        worker = names.get("worker", {}) | {"registered": []}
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
        if asked in tasks and may_use(tasks[asked].owner):
            self.show_only({asked: tasks[asked]})
        elif self.service.principal.is_restricted:
            self.show_only({id: task for id, task in tasks.items() if may_use(task.owner)})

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
