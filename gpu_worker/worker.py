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

from broker.celery_app import create_app
from broker.errors import Error
from broker.hosts import Inventory
from broker.store import Store
from broker.store.hosts import Seat
from gpu_worker.logs import LogKeeper
from gpu_worker.supervisor_pool import SupervisorPool
from gpu_worker.tender import Site, Tender
from gpu_worker.threads import Threads
from gpu_worker.workspace import Workspace, is_token

log = logging.getLogger(__name__)

_SWEEP_INTERVAL_S = 1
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
        self, url: str, seat: Seat, inventory: Inventory, workspace: Workspace, queue: str
    ) -> None:
        store = Store(url, most_connections=_CONNECTIONS)
        self._site = Site(store, seat, inventory, workspace, SupervisorPool(), threading.Event())
        self._queue = queue
        self._card = inventory.queues()[queue]
        self._threads = Threads()
        self._lock = threading.Lock()
        self._tenders: dict[str, Tender] = {}

    def run(self, pulse: Callable[[], None]) -> None:
        """`pulse` is called from the consumer's loop, for as long as that turns."""
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        os.environ["CUDA_VISIBLE_DEVICES"] = str(self._card.index) if self._card else ""
        # Eight lines from every worker. The agent says it once.
        warnings.simplefilter("ignore", SecurityWarning)
        # kombu's own builds a new decoder for each of the two readings of every knock.
        serialization.register("json", kombu_json.dumps, json.loads, "application/json")
        app = create_app(self._site.store.connection.url)

        # Its own events are off: Flower is told of the job, not of the knock.
        @app.task(name="vramq.tend", send_events=False)
        def tend(job_id: int, token: str) -> None:
            self._threads.run(self.tend, token)

        signals.heartbeat_sent.connect(lambda **_: pulse(), weak=False)
        signals.worker_ready.connect(lambda **_: pulse(), weak=False)
        signals.worker_shutting_down.connect(lambda **_: self.close(), weak=False)
        self._repeat(self.sweep)
        if self._card is None:
            site, logs = self._site, LogKeeper(self._site.store, self._site.workspace)
            self._repeat(lambda: site.store.logs.serve(site.seat.name, logs.read, site.closing))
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

    def tend(self, token: str) -> None:
        """Returns when the member has ended, or at once if another thread has it."""
        if not is_token(token):
            return
        with self._lock:
            if token in self._tenders:
                self._tenders[token].nudge()
                return
            tender = self._tenders[token] = Tender(self._site, token)
        try:
            tender.run()
        finally:
            with self._lock:
                del self._tenders[token]
            tender.close()

    def sweep(self) -> None:
        """Makes up for lost knocks, and picks up what an earlier worker left."""
        site = self._site
        site.supervisors.trim()
        # Listed first: a file that the store then does not know is surely not ours to run.
        spooled = site.workspace.spooled_tokens() if self._card is None else set()
        assigned = site.store.members.assigned(site.seat)
        queues = site.inventory.queues()
        # The worker without a card also takes whatever has no worker of its own.
        mine = spooled.difference(assigned) | {
            token
            for token, assignment in assigned.items()
            if assignment.queue == self._queue
            or (self._card is None and assignment.queue not in queues)
        }
        for token in mine:
            if token not in self._tenders:
                self._threads.run(self.tend, token)

    def close(self) -> None:
        """The jobs go on."""
        self._site.closing.set()
        self._site.supervisors.close()

    def _repeat(self, duty: Callable[[], None]) -> None:
        def loop() -> None:
            while not self._site.closing.is_set():
                try:
                    duty()
                except Error as error:
                    # The agent reports trouble with the store, once for all its workers.
                    log.debug("%s", error)
                except Exception:
                    log.exception("A duty failed, and will be tried again.")
                # In step with the host's other workers, so that Redis wakes once for all.
                self._site.closing.wait(_SWEEP_INTERVAL_S - time.monotonic() % _SWEEP_INTERVAL_S)

        threading.Thread(target=loop, daemon=True).start()
