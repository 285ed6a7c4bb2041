"""One Celery worker: it tends the members of one queue, a thread for each."""

import json
import logging
import os
import threading
import time
import warnings
from collections.abc import Callable

from celery import signals
from celery.exceptions import SecurityWarning
from kombu import serialization
from kombu.utils import json as kombu_json

from vramq.broker.celery_app import create_app
from vramq.broker.errors import Error
from vramq.broker.hosts import Inventory
from vramq.broker.store import Store
from vramq.broker.store.hosts import HostIdentity
from vramq.gpu_worker.worker.logs import LogFiles
from vramq.gpu_worker.worker.monitor import Monitor, WorkerContext
from vramq.gpu_worker.worker.programs import Programs
from vramq.gpu_worker.worker.supervisor_pool import SupervisorPool
from vramq.gpu_worker.worker.threads import Threads
from vramq.gpu_worker.workspace import Workspace, is_token

log = logging.getLogger(__name__)

_RECONCILE_INTERVAL_S = 1
# Shorter costs an idle host CPU; longer needs more patience of the agent.
_PULSE_S = 5
# Shared by all threads. More would soon use up the clients that one Redis allows.
_CONNECTIONS = 3


class _FatalError(logging.Handler):
    """Celery does not raise the error that ends a worker, but only logs it."""

    error: BaseException | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.CRITICAL and record.exc_info:
            self.error = record.exc_info[1]


class Worker:
    def __init__(
        self,
        url: str,
        host_id: HostIdentity,
        inventory: Inventory,
        workspace: Workspace,
        queue: str,
    ) -> None:
        store = Store(url, most_connections=_CONNECTIONS)
        programs = Programs(workspace.path)
        self._context = WorkerContext(
            store,
            host_id,
            inventory,
            workspace,
            programs,
            SupervisorPool(programs),
            threading.Event(),
        )
        self._queue = queue
        self._card = inventory.queues()[queue]
        self._threads = Threads()
        self._lock = threading.Lock()
        self._monitors: dict[str, Monitor] = {}

    def run(self, pulse: Callable[[], None]) -> None:
        """`pulse` is called from the consumer's loop, for as long as that turns."""
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        os.environ["CUDA_VISIBLE_DEVICES"] = str(self._card.index) if self._card else ""
        # Eight lines from every worker. The agent says it once.
        warnings.simplefilter("ignore", SecurityWarning)
        # kombu's own builds a new decoder for each of the two readings of every knock.
        serialization.register("json", kombu_json.dumps, json.loads, "application/json")
        app = create_app(self._context.store.connection.url)

        # Its own events are off: Flower is told of the job, not of the knock.
        @app.task(name="vramq.tend", send_events=False)
        def run_monitor(job_id: int, token: str) -> None:
            self._threads.run(self.run_monitor, token)

        signals.heartbeat_sent.connect(lambda **_: pulse(), weak=False)
        signals.worker_ready.connect(lambda **_: pulse(), weak=False)
        signals.worker_shutting_down.connect(lambda **_: self.close(), weak=False)
        self._repeat(self.reconcile)
        if self._card is None:
            context, logs = self._context, LogFiles(self._context.store, self._context.workspace)
            self._repeat(
                lambda: context.store.logs.serve(context.host_id.name, logs.read, context.closing)
            )
            self._repeat(logs.expire)
        fatal = _FatalError()
        logging.getLogger("celery.worker").addHandler(fatal)
        app.Worker(
            hostname=self._queue,
            queues=[self._queue],
            # The task only hands the member to a thread, so no knock ever waits for a job to end.
            pool_cls="solo",
            heartbeat_interval=_PULSE_S,
            without_gossip=True,
            without_mingle=True,
            quiet=True,
        ).start()
        if fatal.error:
            raise fatal.error

    def run_monitor(self, token: str) -> None:
        """Returns when the member has ended, or at once if another thread has it."""
        if not is_token(token):
            return
        with self._lock:
            if token in self._monitors:
                self._monitors[token].nudge()
                return
            monitor = self._monitors[token] = Monitor(self._context, token)
        try:
            monitor.run()
        finally:
            with self._lock:
                del self._monitors[token]
            monitor.close()

    def reconcile(self) -> None:
        """Makes up for lost knocks, and picks up what an earlier worker left."""
        context = self._context
        context.supervisors.trim()
        # Listed first: a file that the store then does not know is surely not ours to run.
        spooled = context.workspace.spooled_tokens() if self._card is None else set()
        assigned = context.store.members.assigned(context.host_id)
        queues = context.inventory.queues()
        # The worker without a card also takes whatever has no worker of its own.
        mine = spooled.difference(assigned) | {
            token
            for token, assignment in assigned.items()
            if assignment.queue == self._queue
            or (self._card is None and assignment.queue not in queues)
        }
        for token in mine:
            if token not in self._monitors:
                self._threads.run(self.run_monitor, token)

    def close(self) -> None:
        """The jobs go on."""
        self._context.closing.set()
        self._context.supervisors.close()

    def _repeat(self, duty: Callable[[], None]) -> None:
        def loop() -> None:
            while not self._context.closing.is_set():
                try:
                    duty()
                except Error as error:
                    # The agent reports trouble with the store, once for all its workers.
                    log.debug("%s", error)
                except Exception:
                    log.exception("A duty failed, and will be tried again.")
                # In step with the host's other workers, so that Redis wakes once for all.
                self._context.closing.wait(
                    _RECONCILE_INTERVAL_S - time.monotonic() % _RECONCILE_INTERVAL_S
                )

        threading.Thread(target=loop, daemon=True).start()
