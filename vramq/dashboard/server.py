"""Runs Flower behind a password, and holds the table of its routes and ours."""

import asyncio
import errno
import json
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import prometheus_client
from flower.app import Flower
from flower.options import options
from flower.urls import settings as web_settings
from tornado import web
from tornado.ioloop import PeriodicCallback

from vramq.broker.config.settings import Settings
from vramq.broker.errors import Error, InputError
from vramq.broker.host.home import Home, write_atomically
from vramq.broker.transport.celery_app import create_app
from vramq.dashboard import buttons, flower_pages, log_routes, manual, metrics, pages
from vramq.dashboard.flower_pages import TaskList
from vramq.dashboard.handlers import USER, Api, Context, Handler
from vramq.dashboard.pages import JobList
from vramq.dashboard.rendering import JointLoader
from vramq.dashboard.task_events import MOST_JOBS, Relay
from vramq.service import Service
from vramq.service.models import Principal
from vramq.views import cluster_views

_WEB_USER = Principal("a Flower user", is_admin=True)
_PORTS_TRIED = 100
_INSPECT_INTERVAL_MS = 3000
_ID = "([0-9]{1,99})"
_LISTINGS: dict[str, Callable[[Service], object]] = {
    "status": lambda service: cluster_views.status(service.status(), service.at_risk()),
    "workers": lambda service: cluster_views.workers(service.hosts(), service.now()),
}


def run(settings: Settings, on_listening: Callable[[str], None]) -> None:
    """Serves Flower until it is stopped. `on_listening` gets the URL, with its credentials."""
    if settings.api_url():
        raise InputError(
            "Flower needs the queue's Redis. `vramq status` shows the queue's own Flower."
        )
    service = Service.connect(settings, _WEB_USER)
    home = Home(settings.home)
    password = settings.flower_password or home.secret("flower")
    options.basic_auth = [f"{USER}:{password}"]
    # By default, Flower would bind all interfaces.
    options.address = settings.flower_address
    options.enable_events = False
    options.max_tasks = MOST_JOBS
    options.tasks_columns = "uuid,name,state,result,args,kwargs,received,runtime,worker"
    asyncio.set_event_loop(asyncio.new_event_loop())
    app = Flower(
        capp=create_app(service.url),
        options=options,
        template_loader=JointLoader(web_settings["template_path"]),
        compress_response=True,
        **web_settings,
    )
    flower_pages.hide_passwords(app)
    tasks = TaskList(app.events.state)
    relay = Relay(service, lambda events: app.io_loop.add_callback(tasks.show, events))
    app.add_handlers(".*", routes(Context(service, password, relay)))
    port = _listen(app, settings.flower_port)

    app.io_loop.add_callback(
        PeriodicCallback(lambda: _inspect_new_workers(app), _INSPECT_INTERVAL_MS).start
    )
    threading.Thread(target=relay.run, daemon=True).start()

    address = settings.flower_address
    host = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(
        address, f"[{address}]" if ":" in address else address
    )
    url = f"http://{USER}:{quote(password, safe='')}@{host}:{port}"
    # A second Flower must not overwrite the URL of the one that the stack runs.
    if home.daemon_pid("flower") in (None, os.getpid()):
        note = json.dumps({"pid": os.getpid(), "url": url})
        write_atomically(home.folder("daemons") / "flower.json", note)
        if home.is_shared:
            write_atomically(home.flower_address, f"http://{host}:{port}")
            home.flower_address.chmod(0o644)
    on_listening(url)
    app.start()


def _inspect_new_workers(app: Flower) -> None:
    """Inspects workers that joined late. Flower inspects only those present when it starts."""
    workers = app.events.state.workers.items()
    if any(worker.alive and "stats" not in app.workers.get(name, {}) for name, worker in workers):
        app.update_workers()


def _listen(app: Flower, first: int) -> int:
    for port in range(first, min(first + _PORTS_TRIED, 65536)):
        options.port = port
        try:
            return int(app.start_http_server())
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise InputError(
                    f"Flower cannot listen on {options.address}:{port}: {error.strerror}. "
                    "Correct flower_address or flower_port."
                ) from None
    raise Error(f"Ports {first} to {options.port} are all taken. Set another flower_port.")


def routes(context: Context) -> list[Any]:
    ours = {
        "/gpus": pages.Gpus,
        "/jobs": JobList,
        "/timeline": pages.TimelinePage,
        "/sweep": pages.SweepPage,
        r"/sweep\.csv": pages.SweepCsv,
        f"/job/{_ID}": pages.JobPage,
        f"/job/{_ID}/log": log_routes.WholeLog,
        f"/job/{_ID}/lines": log_routes.Lines,
        f"/api/task/revoke/{_ID}": buttons.ChangeJob,
        f"/api/vramq/job/{_ID}/(prune|retry)": buttons.ChangeJob,
        "/api/vramq/group/(cancel|retry)": buttons.ChangeGroup,
        "/api/vramq/dependents": buttons.Dependents,
        "/api/vramq/ended/([0-9]{1,15}(?:,[0-9]{1,15})*)": buttons.Ended,
        f"/api/vramq/({'|'.join(_LISTINGS)})": Listing,
        "/metrics": Metrics,
    }
    return [
        *((path, handler, {"context": context}) for path, handler in ours.items()),
        ("/static/vramq/(.*)", StaticFile, {"path": Path(__file__).with_name("static")}),
        (r"/favicon\.ico", web.RedirectHandler, {"url": "/static/favicon.ico"}),
        ("/logout", buttons.LogOut),
        *manual.routes(context),
        *flower_pages.guarded(context),
    ]


class StaticFile(web.StaticFileHandler):
    def set_extra_headers(self, path: str) -> None:
        # A browser must not go on using the scripts of an earlier release.
        self.set_header("Cache-Control", "no-cache")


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
