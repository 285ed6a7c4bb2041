"""Runs Flower behind a password, with vramq's pages beside its own."""

import asyncio
import errno
import json
import os
import threading
from collections.abc import Callable
from urllib.parse import quote

from flower.app import Flower
from flower.options import options
from flower.urls import settings as web_settings
from tornado.ioloop import PeriodicCallback

from vramq.broker.celery_app import create_app
from vramq.broker.errors import Error, InputError
from vramq.broker.home import Home, write_atomically
from vramq.broker.settings import Settings
from vramq.dashboard import redaction
from vramq.dashboard.handlers import USER, Context
from vramq.dashboard.relay import MOST_JOBS, Relay
from vramq.dashboard.routes import routes
from vramq.dashboard.task_list import TaskList
from vramq.dashboard.template_loader import JointLoader
from vramq.service import Service
from vramq.service.models import Principal

_WEB_USER = Principal("a Flower user", is_admin=True)
_PORTS_TRIED = 100
_INSPECT_INTERVAL_MS = 3000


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
    redaction.install(app)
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
