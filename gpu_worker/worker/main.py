"""One Celery worker. It monitors the members of one queue, each in a thread of its own."""

import functools
import logging
import os
import threading
import time
from collections.abc import Callable

from celery import signals

from vramq.broker.errors import Error
from vramq.broker.hosts import Inventory
from vramq.broker.store import Store
from vramq.broker.store.hosts import HostIdentity
from vramq.gpu_worker.worker import payloads, transport, variables
from vramq.gpu_worker.worker.app import WorkerApp
from vramq.gpu_worker.worker.context import WorkerContext
from vramq.gpu_worker.worker.logs import LogFiles
from vramq.gpu_worker.worker.monitor import Monitor
from vramq.gpu_worker.worker.programs import Programs
from vramq.gpu_worker.worker.supervisor_pool import SupervisorPool
from vramq.gpu_worker.worker.threads import Threads
from vramq.gpu_worker.workspace import Workspace, is_token

log = logging.getLogger(__name__)

_RECONCILE_INTERVAL_S = 1
# A shorter interval costs an idle host CPU time. With a longer one, the agent finds a hang later.
_HEARTBEAT_S = 5


class _FatalError(logging.Handler):
    """Catches the error that ends a worker, which Celery logs but does not raise."""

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
        device_filter: bool = False,
    ) -> None:
        self._card = inventory.queues()[queue]
        # All threads share one connection. More would soon use up the clients that Redis allows.
        store = Store(url, most_connections=1)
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
        self._threads = Threads()
        self._lock = threading.Lock()
        self._monitors: dict[str, Monitor] = {}

    def run(self, app: WorkerApp, on_heartbeat: Callable[[], None]) -> None:
        """Runs the worker, whose consumer loop calls `on_heartbeat` for as long as it works."""
        os.environ.update(variables.pinning([self._card] if self._card else [], by_uuid=False))
        app.on_token = lambda token: self._threads.run(self.run_monitor, token)
        heartbeat_due = 0.0

        def on_poll() -> None:
            nonlocal heartbeat_due
            if time.monotonic() >= heartbeat_due:
                heartbeat_due = time.monotonic() + _HEARTBEAT_S
                on_heartbeat()

        transport.set_up(self._context.store.connection, on_poll)
        signals.worker_shutting_down.connect(lambda **_: self.close(), weak=False)
        self._repeat(self.reconcile)
        if self._card is None:
            context = self._context
            logs = LogFiles(context.store, context.workspace)
            self._repeat(
                lambda: context.store.logs.serve(context.host_id.name, logs.read, context.closing)
            )
            answer = functools.partial(payloads.answer, context.workspace)
            self._repeat(
                lambda: context.store.payloads.serve(context.host_id.name, answer, context.closing)
            )
            self._repeat(logs.expire)
        fatal = _FatalError()
        logging.getLogger("celery.worker").addHandler(fatal)
        app.celery.Worker(
            hostname=self._queue,
            queues=[self._queue],
            # The task only hands the member to a thread, so no message waits for a job to end.
            pool_cls="solo",
            heartbeat_interval=_HEARTBEAT_S,
            without_gossip=True,
            without_mingle=True,
            quiet=True,
        ).start()
        if fatal.error:
            raise fatal.error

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
                self._threads.run(self.run_monitor, token)

    def close(self) -> None:
        """Stops monitoring. The jobs go on."""
        self._context.closing.set()
        self._context.supervisors.close()

    def _repeat(self, task: Callable[[], None]) -> None:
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
                self._context.closing.wait(
                    _RECONCILE_INTERVAL_S - time.monotonic() % _RECONCILE_INTERVAL_S
                )

        threading.Thread(target=loop, daemon=True).start()
