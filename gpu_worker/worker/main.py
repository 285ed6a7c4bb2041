"""One Celery worker. It monitors the members of one queue, each in a thread of its own."""

import gc
import json
import logging
import os
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# The agent imports these before it forks its workers, which then share them in memory.
import celery.apps.worker
import celery.worker.consumer  # noqa: F401
import kombu.transport.redis
import kombu.utils.json
from celery import signals
from celery.exceptions import SecurityWarning
from celery.worker.control import inspect_command
from kombu import serialization

from vramq.broker.errors import Error
from vramq.broker.model.hosts import Inventory
from vramq.broker.store import Store
from vramq.broker.store.hosts import HostIdentity
from vramq.broker.transport.celery_app import create_app
from vramq.gpu_worker.worker import variables
from vramq.gpu_worker.worker.context import WorkerContext
from vramq.gpu_worker.worker.host_files import HostFiles
from vramq.gpu_worker.worker.monitor import Monitor
from vramq.gpu_worker.worker.programs import Programs
from vramq.gpu_worker.worker.supervisor_pool import SupervisorPool
from vramq.gpu_worker.workspace import Workspace, is_token

log = logging.getLogger(__name__)

_MOST_MONITORS = 100_000
_TASK = "vramq.monitor"
_RECONCILE_INTERVAL_S = 1
_GROUPS_INTERVAL_S = 30
# A shorter interval costs an idle host CPU time. With a longer one, the agent finds a hang later.
_HEARTBEAT_S = 5
# All monitors share so many. One for each would soon use up the clients that Redis allows.
_MOST_CONNECTIONS = 1


class _FatalError(logging.Handler):
    """Catches the error that ends a worker, which Celery logs but does not raise."""

    error: BaseException | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.CRITICAL and record.exc_info:
            self.error = record.exc_info[1]


def _forget_connections(hub: Any) -> None:
    """Frees what Celery's lost connections leave behind. Its event loop calls this at each loss."""
    # kombu adds a callback for each connection, and would keep and call it for ever.
    hub.on_tick.clear()
    # A connection is full of cycles, and so old that the collector would seldom look at it.
    gc.collect()


class Worker:
    def __init__(
        self,
        url: str,
        host_id: HostIdentity,
        inventory: Inventory,
        workspace: Workspace,
        queue: str,
        device_filter: bool = False,
    ) -> None:
        self._card = inventory.queues()[queue]
        store = Store(url, most_connections=_MOST_CONNECTIONS)
        programs = Programs(workspace.path, public=workspace.is_shared)
        root_socket = workspace.home.supervisor_socket if workspace.is_shared else None
        self._context = WorkerContext(
            store,
            host_id,
            inventory,
            workspace,
            programs,
            SupervisorPool(programs, root_socket),
            threading.Event(),
            device_filter,
        )
        self._queue = queue
        # Threads are reused, since starting one is a noticeable part of what a tiny job costs.
        self._threads = ThreadPoolExecutor(_MOST_MONITORS)
        self._lock = threading.Lock()
        self._monitors: dict[str, Monitor] = {}

    def run(self, on_heartbeat: Callable[[], None]) -> None:
        """Runs the worker, whose consumer loop calls `on_heartbeat` for as long as it works."""
        os.environ.update(variables.pinning([self._card] if self._card else [], by_uuid=False))
        # Celery's warning about root takes eight lines from every worker. The agent warns once.
        warnings.simplefilter("ignore", SecurityWarning)
        # kombu's JSON reader builds a new decoder for every call, for types that we never send.
        serialization.register("json", kombu.utils.json.dumps, json.loads, "application/json")
        context = self._context
        app = create_app(context.store.connection.url)

        # The task sends no events, so that Flower shows the job and not its wake-up message.
        @app.task(name=_TASK, send_events=False)
        def monitor(job_id: int, token: str) -> None:
            self._start_monitor(token)

        # A task ends as soon as its monitor starts, so Celery's own answer would always be empty.
        inspect_command(name="active")(lambda *_, **__: self.active_jobs())

        # Celery sends its first heartbeat before it consumes, which would not show that it can.
        is_consuming = threading.Event()

        @signals.worker_ready.connect(weak=False)
        def on_ready(sender: Any, **_: object) -> None:
            sender.hub.on_close.add(_forget_connections)
            is_consuming.set()
            on_heartbeat()

        @signals.heartbeat_sent.connect(weak=False)
        def on_celerys_heartbeat(**_: object) -> None:
            if is_consuming.is_set():
                on_heartbeat()

        signals.worker_shutting_down.connect(lambda **_: self.close(), weak=False)
        self._repeat(self.reconcile)
        if self._card is None:
            files = HostFiles(context)
            relay, host = context.store.relay, context.host_id.name
            self._repeat(lambda: relay.serve(host, files.answer, context.closing))
            self._repeat(files.tidy)
            owners = context.store.jobs.owner_names
            self._repeat(
                lambda: context.store.hosts.refresh_groups(host, owners), _GROUPS_INTERVAL_S
            )
        fatal = _FatalError()
        logging.getLogger("celery.worker").addHandler(fatal)
        app.Worker(
            hostname=self._queue,
            queues=[self._queue],
            # The task only hands the member to a thread, so no message waits for a job to end.
            pool_cls="solo",
            heartbeat_interval=_HEARTBEAT_S,
            without_gossip=True,
            without_mingle=True,
            quiet=True,
        ).start()
        # The process cannot exit until its monitors have let go.
        self.close()
        if fatal.error:
            raise fatal.error

    def active_jobs(self) -> list[dict[str, object]]:
        """Describes the jobs on this worker's card, in the form of Celery's `inspect active`."""
        store, card = self._context.store, self._card.uuid if self._card else ""
        ids = {
            assignment.job
            for assignment in store.members.assigned(self._context.host_id).values()
            if assignment.queue == self._queue or card in (b.uuid for b in assignment.bookings)
        }
        return [
            {
                "id": str(job.id),
                "name": job.name,
                "args": [job.shape.request.describe()],
                "kwargs": {"owner": job.owner, "priority": job.priority},
                "type": _TASK,
                "hostname": self._queue,
                "time_start": attempt.started_at and attempt.started_at / 1000,
                "acknowledged": True,
                "delivery_info": {"routing_key": self._queue},
                "worker_pid": os.getpid(),
            }
            for job in store.jobs.find(sorted(ids))
            if (attempt := job.current_attempt)
        ]

    def run_monitor(self, token: str) -> None:
        """Monitors a member until it ends. If another thread already does, only wakes that one."""
        if not is_token(token):
            return
        with self._lock:
            if token in self._monitors:
                self._monitors[token].wake()
                return
            monitor = self._monitors[token] = Monitor(self._context, token)
        try:
            monitor.run()
        finally:
            with self._lock:
                del self._monitors[token]
            monitor.close()

    def reconcile(self) -> None:
        """Makes up for lost wake-up messages, and picks up the members of an earlier worker."""
        context = self._context
        context.supervisors.trim()
        # The files are listed first, so that one which the store does not name is surely stale.
        spooled = context.workspace.spooled_tokens() if self._card is None else set()
        assigned = context.store.members.assigned(context.host_id)
        queues = context.inventory.queues()
        # The worker without a card also takes the members whose queue has no worker.
        mine = spooled.difference(assigned) | {
            token
            for token, assignment in assigned.items()
            if assignment.queue == self._queue
            or (self._card is None and assignment.queue not in queues)
        }
        for token in mine:
            if token not in self._monitors:
                self._start_monitor(token)

    def close(self) -> None:
        """Stops monitoring. The jobs go on."""
        self._context.closing.set()
        self._context.supervisors.close()

    def _start_monitor(self, token: str) -> None:
        def run() -> None:
            try:
                self.run_monitor(token)
            except Exception:
                log.exception("Monitoring member %s failed, and will be tried again.", token)

        if not self._context.closing.is_set():
            self._threads.submit(run)

    def _repeat(self, task: Callable[[], None], interval_s: int = _RECONCILE_INTERVAL_S) -> None:
        def loop() -> None:
            while not self._context.closing.is_set():
                try:
                    task()
                except Error as error:
                    # The agent reports trouble with the store, once for all its workers.
                    log.debug("%s", error)
                except Exception:
                    log.exception("A periodic task failed, and will be tried again.")
                # The host's workers all wake at the same moment, so that Redis wakes only once.
                self._context.closing.wait(interval_s - time.monotonic() % interval_s)

        threading.Thread(target=loop, daemon=True).start()
