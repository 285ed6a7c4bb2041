"""The table of all routes, and those of them that serve JSON or metrics."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import prometheus_client
from tornado import web

from vramq.broker.text import count
from vramq.dashboard import flower_routes, log_routes, metrics, pages, sweep_page
from vramq.dashboard.handlers import Api, Context, Handler
from vramq.dashboard.job_list import JobList
from vramq.service import Service
from vramq.service.models import Selection
from vramq.views import cluster_views

_ID = "([0-9]{1,99})"
_LISTINGS: dict[str, Callable[[Service], object]] = {
    "status": lambda service: cluster_views.status(service.status(), service.at_risk()),
    "workers": lambda service: cluster_views.workers(service.hosts(), service.now()),
}


def routes(context: Context) -> list[Any]:
    ours = {
        "/gpus": pages.Gpus,
        "/jobs": JobList,
        "/timeline": pages.TimelinePage,
        "/sweep": sweep_page.SweepPage,
        r"/sweep\.csv": sweep_page.SweepCsv,
        f"/job/{_ID}": pages.JobPage,
        f"/job/{_ID}/log": log_routes.WholeLog,
        f"/job/{_ID}/lines": log_routes.Lines,
        f"/api/task/revoke/{_ID}": Cancel,
        "/api/vramq/group/(cancel|retry)": ChangeGroup,
        f"/api/vramq/({'|'.join(_LISTINGS)})": Listing,
        "/metrics": Metrics,
    }
    return [
        *((path, handler, {"context": context}) for path, handler in ours.items()),
        ("/static/vramq/(.*)", StaticFile, {"path": Path(__file__).with_name("static")}),
        (r"/favicon\.ico", web.RedirectHandler, {"url": "/static/favicon.ico"}),
        *flower_routes.guarded(context),
    ]


class StaticFile(web.StaticFileHandler):
    def set_extra_headers(self, path: str) -> None:
        # A browser must not go on using the scripts of an earlier release.
        self.set_header("Cache-Control", "no-cache")


class Cancel(Api):
    """Takes the place of Flower's revoke, which is a broadcast that a worker may miss."""

    async def post(self, job_id: str) -> None:
        refusal = await self.ask(lambda: self._cancel(int(job_id)))
        message = f"Job {job_id} is {refusal}" if refusal else f"Cancelled job {job_id}"
        self.write({"message": message})

    def _cancel(self, job_id: int) -> str | None:
        job = self.service.get(job_id)
        return self.service.cancel(Selection([str(job.id)], owner=job.owner)).refused.get(job_id)


class ChangeGroup(Api):
    async def post(self, verb: str) -> None:
        group = Selection(group=self.required("group"), owner=self.required("owner"))
        change = self.service.cancel if verb == "cancel" else self.service.retry
        changes = await self.ask(lambda: change(group))
        done = "Cancelled" if verb == "cancel" else "Queued again:"
        message = f"{done} {count(len(changes.changed), 'job')}"
        if changes.refused:
            message += f", but {count(len(changes.refused), 'other')} could not be changed"
        self.write({"message": message})


class Listing(Api):
    async def get(self, name: str) -> None:
        self.write(await self.ask(lambda: self.cached(name, lambda: _LISTINGS[name](self.service))))


class Metrics(Handler):
    async def prepare(self) -> None:
        """Asks for no login, like Flower's own metrics. So they name no job and no owner."""

    async def get(self) -> None:
        ours = await self.ask(
            lambda: self.cached("metrics", lambda: metrics.exposition(self.service))
        )
        self.set_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.write(ours + prometheus_client.generate_latest())
