"""The host agent: it registers the host, keeps its Celery workers alive, and heartbeats."""

import contextlib
import fcntl
import logging
import os
import signal
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait

from broker import fit
from broker.errors import BrokerError, Error, OutageError
from broker.home import Home
from broker.hosts import Reading
from broker.settings import Settings
from broker.store import Store
from broker.store.hosts import Seat, UnseatedError
from gpu_worker import spool
from gpu_worker.crew import Crew
from gpu_worker.inventory import take_inventory
from gpu_worker.meter import Meter
from gpu_worker.worker import Worker
from gpu_worker.workspace import Workspace

log = logging.getLogger(__name__)

_RETRY_S = 0.5
_LOCK_TIMEOUT_S = 2


class Agent:
    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._home = Home(settings.home)
        self._seat = Seat(settings.name, self._home.secret("identity"))
        self._inventory = take_inventory(settings)
        self._planned_on: object = None
        self._peaks: dict[str, int] = {}
        self._stopping = False
        self._condition = ""
        self._signals, self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def run(self) -> None:
        """Until SIGTERM or Ctrl-C. Running jobs go on, and the next agent picks them up."""
        signal.set_wakeup_fd(self._wakeup)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_stop)
        with self._only_agent():
            log.info("%s.", self._inventory.describe())
            if os.geteuid() == 0:
                log.warning("Jobs will run as root, since this worker does.")
            while workspace := self._register():
                try:
                    self._serve(workspace)
                except UnseatedError as error:
                    log.warning("%s Registering again.", error)
            with contextlib.suppress(BrokerError):
                self._store.hosts.leave(self._seat, away=False)

    def _register(self) -> Workspace | None:
        while not self._stopping:
            try:
                workspace = Workspace(self._home, self._seat.name, self._store.connection.open())
                for path in map(workspace.spool, workspace.spooled_tokens()):
                    spool.check_format(path, spool.peek(path))
                self._store.hosts.register(self._seat, self._inventory)
            except OutageError as error:
                self._say(f"{error} Waiting for it.")
                self._sleep(_RETRY_S)
            else:
                return workspace
        return None

    def _serve(self, workspace: Workspace) -> None:
        def work(queue: str, pulse: Callable[[], None]) -> None:
            url = self._store.connection.url
            Worker(url, self._seat, self._inventory, workspace, queue).run(pulse)

        # The workers have no use for our connection.
        self._store.close()
        with (
            contextlib.closing(Crew(self._inventory.queues(), work)) as crew,
            contextlib.closing(Meter(self._inventory, workspace)) as meter,
        ):
            patience_s = 5.0
            while not self._stopping:
                started = time.monotonic()
                try:
                    interval = self._heartbeat(meter, crew, patience_s)
                    crew.replace_failed(broker_is_up=True)
                    self._say("Ready for jobs.")
                except BrokerError as error:
                    crew.replace_failed(broker_is_up=False)
                    self._say(f"{error} Running jobs go on.")
                    interval = _RETRY_S
                # The first reading waits for NVML to start. Later ones must not hold us up.
                patience_s = min(0.5, interval / 2)
                self._sleep(started + interval - time.monotonic())

    def _heartbeat(self, meter: Meter, crew: Crew, patience_s: float) -> float:
        """Returns the seconds to the next."""
        reading, held = meter.read(self._store.members.assigned(self._seat), patience_s)
        peaks = {token: size for token, size in held.items() if size > self._peaks.get(token, 0)}
        interval = self._store.hosts.heartbeat(
            self._seat,
            reading,
            replan=_planning_facts(reading) != self._planned_on,
            peaks=peaks,
            processes={"agent": os.getpid()} | crew.pids(),
        )
        self._planned_on = _planning_facts(reading)
        self._peaks = {token: self._peaks.get(token, 0) for token in held} | peaks
        return interval or min(_RETRY_S, self._settings.heartbeat_s)

    def _sleep(self, seconds: float) -> None:
        if not self._stopping and wait([self._signals], max(0, seconds)):
            os.read(self._signals, 4096)

    def _on_stop(self, *_: object) -> None:
        self._stopping = True

    def _say(self, condition: str) -> None:
        if condition != self._condition:
            self._condition = condition
            log.info("%s", condition)

    @contextlib.contextmanager
    def _only_agent(self) -> Iterator[None]:
        self._home.folder("hosts", self._seat.name)
        with self._home.agent_lock(self._seat.name).open("w") as lock:
            # The children of an agent that was just killed hold the lock a moment longer.
            give_up = time.monotonic() + _LOCK_TIMEOUT_S
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > give_up:
                        raise Error(
                            f"A worker named {self._seat.name} already runs here. "
                            "Stop it, or give this one another --name."
                        ) from None
                    time.sleep(0.05)
            yield


def _planning_facts(reading: Reading) -> object:
    """What the planner uses of a reading. While it stays the same, the scheduler sleeps on."""
    cards = {u: (c.outside_mb, c.excess_mb, c.problem) for u, c in reading.cards.items()}
    return cards, fit.ram_is_full(reading)
