"""The routes that vramq adds to Flower, or takes over from it."""

import asyncio
import base64
import contextlib
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

import prometheus_client
from flower.api import BaseApiHandler
from flower.views import BaseHandler
from flower.views.workers import WorkersView
from tornado import web
from tornado.iostream import StreamClosedError

from vramq.broker.errors import AccessError, BrokerError, InputError
from vramq.broker.jobs import Member
from vramq.broker.text import count, printable
from vramq.broker.units import format_duration, format_percent
from vramq.dashboard import chart, log_view, metrics
from vramq.dashboard.cache import Cache
from vramq.service import Service
from vramq.service.models import Selection
from vramq.views import cluster_views, details, job_views, overview
from vramq.views.why import describe_wait

T = TypeVar("T")

_ID = "([0-9]{1,99})"
_LISTINGS: dict[str, Callable[[Service], object]] = {
    "status": lambda service: cluster_views.status(service.status(), service.at_risk()),
    "workers": lambda service: cluster_views.workers(service.hosts(), service.now()),
}
_TEMPLATE_NAMES = {
    "cluster_views": cluster_views,
    "count": count,
    # Flower has a format_duration of its own.
    "duration": format_duration,
    "format_percent": format_percent,
    "in_gib": overview.in_gib,
    "job_views": job_views,
    "most_rows": 100,
    "printable": printable,
    "slices": overview.slices,
}


def routes(service: Service) -> list[Any]:
    shared = {"service": service, "cache": Cache()}
    return [
        ("/", Home),
        ("/gpus", Gpus, shared),
        (f"/job/{_ID}", JobPage, shared),
        (f"/job/{_ID}/log", WholeLog, shared),
        (f"/api/task/revoke/{_ID}", Cancel, shared),
        (f"/api/vramq/({'|'.join(_LISTINGS)})", Listing, shared),
        ("/metrics", Metrics, shared),
        ("/static/vramq/(.*)", web.StaticFileHandler, {"path": Path(__file__).with_name("static")}),
    ]


class _UsesService:
    def initialize(self, service: Service, cache: Cache) -> None:
        self.service, self._cache = service, cache

    def cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        principal = self.service.principal
        return self._cache.get((principal.name if principal.is_restricted else None, key), compute)

    async def log_in(self, handler: BaseHandler) -> None:
        """Lets in the holder of an API token. Without one, Flower checks its own password."""
        with contextlib.suppress(ValueError, BrokerError):
            login = base64.b64decode(handler.request.headers.get("Authorization", "")[6:]).decode()
            if token := login.partition(":")[2]:
                self.service = await asyncio.to_thread(self.service.logged_in, token)
                handler.current_user = self.service.principal.name

    async def ask(self, question: Callable[[], T]) -> T:
        """Runs `question` in a thread, so that a slow Redis holds up no other request."""
        try:
            return await asyncio.to_thread(question)
        except (InputError, BrokerError) as error:
            status = 403 if isinstance(error, AccessError) else 404
            if isinstance(error, BrokerError):
                status = 503
            raise web.HTTPError(status, "%s", str(error)) from None


class _Page(_UsesService, BaseHandler):  # type: ignore[misc]
    async def prepare(self) -> None:
        await self.log_in(self)

    def get_template_namespace(self) -> dict[str, Any]:
        return dict(super().get_template_namespace()) | _TEMPLATE_NAMES


class _Api(_UsesService, BaseApiHandler):  # type: ignore[misc]
    async def prepare(self) -> None:
        await self.log_in(self)

    def write_error(self, status_code: int, **details: Any) -> None:
        # Without this challenge, a browser that came in by a job's page would not send its login.
        if status_code == 401:
            self.set_header("WWW-Authenticate", 'Basic realm="flower"')
        super().write_error(status_code, **details)


class Home(WorkersView):  # type: ignore[misc]
    """Redirects a browser to the GPUs page. Other clients get Flower's own answer."""

    async def get(self) -> None:
        if "text/html" in self.request.headers.get("Accept", "") and not self.request.query:
            self.redirect("/gpus")
        elif answer := super().get():
            await answer


class Gpus(_Page):
    @web.authenticated
    async def get(self) -> None:
        view = await self.ask(
            lambda: self.cached("gpus", lambda: overview.describe(self.service.overview()))
        )
        self.render("vramq/gpus.html", view=view)


class JobPage(_Page):
    @web.authenticated
    async def get(self, job_id: str) -> None:
        wanted = self.get_argument("log", "")
        self.render("vramq/job.html", **await self.ask(lambda: self._read(int(job_id), wanted)))

    def _read(self, job_id: int, wanted: str) -> dict[str, Any]:
        found = self.service.details(job_id)
        job = found.job
        why = []
        if job.state == "queued":
            report = self.cached((job_id, job.is_ready), lambda: self.service.explain(job_id))
            why = describe_wait(report)["reasons"]
        logs = {f"{a.number}-{m.rank}": m for a in job.attempts for m in a.members if m.log}
        latest = next((name for name in reversed(logs) if name.endswith("-0")), None)
        shown = wanted if wanted in logs else latest
        return {
            "job": job,
            "now": found.now,
            "why": why,
            "fields": details.describe(found).fields,
            "chart": chart.draw(job, found.vram_history, found.now),
            "logs": logs,
            "shown": shown,
            "log": self._end_of_log(job_id, logs[shown]) if shown else "",
        }

    def _end_of_log(self, job_id: int, member: Member) -> str:
        return self.cached(member.token, lambda: log_view.end_of_log(self.service, job_id, member))


class WholeLog(_Page):
    @web.authenticated
    async def get(self, job_id: str) -> None:
        chunks = self.service.logs(int(job_id), note=lambda _: None)
        self.set_header("Content-Type", "text/plain; charset=UTF-8")
        while (chunk := await self.ask(lambda: next(chunks, None))) is not None:
            self.write(chunk)
            try:
                await self.flush()
            except StreamClosedError:
                return


class Cancel(_Api):
    """Takes the place of Flower's revoke, which is a broadcast that a worker may miss."""

    @web.authenticated
    async def post(self, job_id: str) -> None:
        refusal = await self.ask(lambda: self._cancel(int(job_id)))
        message = f"Job {job_id} is {refusal}" if refusal else f"Cancelled job {job_id}"
        self.write({"message": message})

    def _cancel(self, job_id: int) -> str | None:
        job = self.service.get(job_id)
        return self.service.cancel(Selection([str(job.id)])).refused.get(job_id)


class Listing(_Api):
    @web.authenticated
    async def get(self, name: str) -> None:
        self.write(await self.ask(lambda: self.cached(name, lambda: _LISTINGS[name](self.service))))


class Metrics(_UsesService, BaseHandler):  # type: ignore[misc]
    """Serves the metrics. Like Flower's own they need no login, so they name no job or owner."""

    async def get(self) -> None:
        ours = await self.ask(
            lambda: self.cached("metrics", lambda: metrics.exposition(self.service))
        )
        self.set_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.write(ours + prometheus_client.generate_latest())
