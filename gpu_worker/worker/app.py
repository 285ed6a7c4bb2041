"""The Celery app of a host's workers.

The agent makes it before it forks them. All that is loaded here is then in memory only once.
"""

import importlib
import json
import warnings
from collections.abc import Callable

from celery.exceptions import SecurityWarning
from kombu import serialization
from kombu.utils import json as kombu_json

from vramq.broker.celery_app import create_app
from vramq.broker.hosts import Reading
from vramq.broker.jobs import Member, Outcome
from vramq.broker.placements import Assignment
from vramq.broker.specs import Spec
from vramq.broker.store import scripts
from vramq.broker.store.members import Report
from vramq.gpu_worker.worker import transport

_MODULES = """
celery.apps.worker celery.backends.base celery.concurrency.solo celery.events.dispatcher
celery.worker.autoscale celery.worker.components celery.worker.consumer celery.worker.state
celery.worker.strategy kombu.asynchronous.timer
"""
_LAZY_PARTS = ("Worker", "amqp", "backend", "control", "events", "loader", "log", "timezone")


class WorkerApp:
    on_token: Callable[[str], None]
    """The worker sets this to what it does with a wake-up message."""

    def __init__(self, url: str) -> None:
        # Celery's warning about root takes eight lines from every worker. The agent warns once.
        warnings.simplefilter("ignore", SecurityWarning)
        # kombu's JSON reader builds a new decoder for every call, and each message is read twice.
        serialization.register("json", kombu_json.dumps, json.loads, "application/json")
        self.celery = create_app(url, transport.NAME)

        # The task sends no events, so that Flower shows the job and not its wake-up message.
        @self.celery.task(name="vramq.tend", send_events=False, shared=False)
        def run_monitor(job_id: int, token: str) -> None:
            self.on_token(token)

        self.celery.finalize()
        for name in _MODULES.split():
            importlib.import_module(name)
        for name in _LAZY_PARTS:
            getattr(self.celery, name)
        for model in (Assignment, Member, Outcome, Reading, Report, Spec):
            model.model_rebuild()
        for name in ("assigned", "claim", "finish", "report"):
            scripts.load(name)
