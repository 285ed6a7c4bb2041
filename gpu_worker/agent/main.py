"""The host agent: it registers the host, keeps its Celery workers alive, and sends heartbeats."""

import contextlib
import fcntl
import logging
import os
import signal
import time
from collections.abc import Callable, Collection, Iterator
from multiprocessing.connection import wait

from vramq.broker.config.settings import Settings
from vramq.broker.errors import BrokerError, Error, InputError, OutageError
from vramq.broker.host.home import Home
from vramq.broker.host.state_files import AgentRecord
from vramq.broker.model import fit
from vramq.broker.model.attempts import Findings
from vramq.broker.model.hosts import Inventory, Reading
from vramq.broker.store import open_store
from vramq.broker.store.hosts import HostIdentity, UnregisteredError
from vramq.gpu_worker.agent import model_cache, neighbours, shutdown
from vramq.gpu_worker.agent.cards import Cards
from vramq.gpu_worker.agent.celery_workers import CeleryWorkers
from vramq.gpu_worker.agent.inventory import take_inventory
from vramq.gpu_worker.agent.meter import Meter
from vramq.gpu_worker.agent.registration import register
from vramq.gpu_worker.worker.main import Worker
from vramq.gpu_worker.workspace import Workspace

log = logging.getLogger(__name__)

_RETRY_S = 0.5
# Running jobs are measured this often. A longer interval misses more peaks, and finds overruns
# later.
_MEASURE_INTERVAL_S = 0.5
_FIRST_PATIENCE_S = 5.0
_MODELS_INTERVAL_S = 5
_LOCK_TIMEOUT_S = 2


class Agent:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._store = open_store(settings)
        self._home = Home(settings.home)
        self._host_id = HostIdentity(settings.name, self._home.secret("identity"))
        self._hardware = take_inventory(settings)
        self._cards: Cards | None = None
        self._drained: Collection[str] = ()
        self._planned_on: object = None
        self._findings: dict[str, Findings] = {}
        self._models: list[str] | None = None
        self._beat_at = self._models_due = 0.0
        self._stopping = False
        self._condition = ""
        self._signals, self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    @property
    def _inventory(self) -> Inventory:
        return self._hardware.inventory

    def run(self) -> None:
        """Runs until SIGTERM or Ctrl-C. Running jobs go on, and the next agent picks them up."""
        signal.set_wakeup_fd(self._wakeup)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_stop)
        with self._only_agent():
            log.info("%s.", self._inventory.describe())
            if os.geteuid() == 0:
                log.warning("Jobs will run as root, since this worker does.")
            while workspace := self._register():
                try:
                    with neighbours.announce(self._store.connection.uuid):
                        self._serve(workspace)
                except UnregisteredError as error:
                    log.warning("%s Registering again.", error)
            with contextlib.suppress(BrokerError):
                self._store.hosts.leave(self._host_id, away=False)

    def _register(self) -> Workspace | None:
        while not self._stopping:
            try:
                workspace = register(self._store, self._settings, self._host_id, self._inventory)
            except OutageError as error:
                self._log_if_changed(f"{error} Waiting for it.")
                self._sleep(_RETRY_S)
            else:
                record = AgentRecord(
                    pid=os.getpid(),
                    hostname=self._inventory.hostname,
                    url=self._store.connection.url,
                    spool=str(workspace.path / "spool"),
                    **self._host_id._asdict(),
                )
                self._home.save_agent_record(record)
                if warning := neighbours.warning(self._store.connection.uuid):
                    log.warning("Warning: %s", warning)
                return workspace
        return None

    def _serve(self, workspace: Workspace) -> None:
        """Serves until the agent is stopped, or the host has other cards to register."""

        def work(queue: str, on_heartbeat: Callable[[], None]) -> None:
            url, device_filter = self._store.connection.url, self._settings.device_filter
            worker = Worker(url, self._host_id, self._inventory, workspace, queue, device_filter)
            worker.run(on_heartbeat)

        # The connection is closed first, so that the forked workers do not inherit it.
        self._store.close()
        self._cards = Cards(self._hardware, self._cards)
        with (
            contextlib.closing(CeleryWorkers(self._inventory.queues(), work)) as workers,
            contextlib.closing(Meter(self._cards, workspace, self._settings.stall_after)) as meter,
        ):
            # The first measurement waits for NVML to start. Later ones must not delay the agent.
            patience_s = _FIRST_PATIENCE_S
            self._beat_at = 0.0
            self._models = None
            layouts = dict(meter.cards.layouts)
            while not self._stopping:
                if not self._home.has_agent(self._host_id.name):
                    raise Error(f"The state folder {self._home.path} was removed.")
                # A card that cannot be read now would be missing from a new inventory.
                if layouts != meter.cards.layouts and meter.cards.can_all_be_read:
                    layouts = dict(meter.cards.layouts)
                    if self._retake_inventory():
                        return
                started = time.monotonic()
                try:
                    if started >= self._beat_at or workspace.spooled_tokens():
                        self._measure(meter, workers, patience_s)
                    workers.replace_failed(broker_is_up=True)
                    self._log_if_changed("Ready for jobs.")
                except BrokerError as error:
                    workers.replace_failed(broker_is_up=False)
                    self._log_if_changed(f"{error} Running jobs go on.")
                    self._beat_at = started + _RETRY_S
                patience_s = _MEASURE_INTERVAL_S / 2
                self._sleep(min(self._beat_at, started + _MEASURE_INTERVAL_S) - time.monotonic())
            # Jobs are stopped while the workers still run, so that their ends are recorded.
            if workspace.spooled_tokens() and shutdown.is_under_way():
                log.info("This host is shutting down. Each running job gets its grace time.")
                with contextlib.suppress(BrokerError):
                    self._store.hosts.leave(self._host_id, away=True)
                shutdown.stop_jobs(workspace.path / "spool")

    def _retake_inventory(self) -> bool:
        try:
            self._hardware = take_inventory(self._settings)
        except InputError as error:
            log.warning("The MIG partitioning has changed, and a setting no longer fits. %s", error)
            return False
        log.info("The MIG partitioning has changed. %s.", self._inventory.describe())
        return True

    def _measure(self, meter: Meter, workers: CeleryWorkers, patience_s: float) -> None:
        """Sends a heartbeat when one is due, and at once when there is a new finding."""
        started = time.monotonic()
        assigned = self._store.members.assigned(self._host_id)
        if started >= self._beat_at and self._hardware.devices:
            self._drained = self._store.hosts.drained(self._host_id.name)
        if started >= self._beat_at and assigned:
            meter.idle_limit_s = self._store.cluster_state.policy().idle_limit
        seen = meter.measure(assigned, self._drained, patience_s)
        # What an earlier agent found idle must be cleared if it no longer is.
        sent = {t: Findings(idle="overdue") for t in seen.findings if assigned[t].is_idle}
        sent |= self._findings
        news = {t: f for t, f in seen.findings.items() if f != sent.get(t, Findings())}
        has_new_fault = any(card.fault for card in seen.reading.cards.values())
        if not (news or has_new_fault) and started < self._beat_at:
            return
        held = self._models
        if held is None or started >= self._models_due:
            held = model_cache.held(self._settings.models)
            self._models_due = started + _MODELS_INTERVAL_S
        interval = self._store.hosts.heartbeat(
            self._host_id,
            seen.reading,
            replan=_planning_facts(seen.reading) != self._planned_on,
            findings=news,
            observations=seen.observations,
            processes={"agent": os.getpid()} | workers.pids(),
            models=None if held == self._models else held,
        )
        meter.cards.note_reported()
        self._models = held
        self._planned_on = _planning_facts(seen.reading)
        self._findings = seen.findings
        self._beat_at = started + (interval or min(_RETRY_S, self._settings.heartbeat_s))

    def _sleep(self, seconds: float) -> None:
        if not self._stopping and wait([self._signals], max(0, seconds)):
            os.read(self._signals, 4096)

    def _on_stop(self, *_: object) -> None:
        self._stopping = True

    def _log_if_changed(self, condition: str) -> None:
        if condition != self._condition:
            self._condition = condition
            log.info("%s", condition)

    @contextlib.contextmanager
    def _only_agent(self) -> Iterator[None]:
        self._home.folder("hosts", self._host_id.name)
        with self._home.agent_lock(self._host_id.name).open("w") as lock:
            # The children of an agent that was just killed hold the lock a moment longer.
            give_up = time.monotonic() + _LOCK_TIMEOUT_S
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > give_up:
                        raise Error(
                            f"A worker named {self._host_id.name} already runs here. "
                            "Stop it, or give this one another --name."
                        ) from None
                    time.sleep(0.05)
            yield


def _planning_facts(reading: Reading) -> object:
    """Returns the part of a reading that the planner uses. Only a change wakes the scheduler."""
    cards = {
        u: (c.outside_mb, c.excess_mb, c.problem, c.fault, c.is_released, fit.is_saturated(c))
        for u, c in reading.cards.items()
    }
    return cards, fit.ram_is_full(reading)
