"""Brings this host's stack up and down."""

import contextlib
import fcntl
import json
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence

from broker.errors import Error, InputError, OutageError
from broker.home import Home
from broker.hosts import Host
from broker.settings import Settings
from broker.store import Store
from broker.store.connection import without_password
from broker.store.hosts import Seat
from broker.store.leader import leader_version
from vramq.client.drafting import login
from vramq.client.waiting import until_ended
from vramq.stack import daemons
from vramq.stack.layout import Layout, parse_address

_READY_TIMEOUT_S = 120
_POLL_S = 0.03


class Stack:
    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        self.home = Home(settings.home)
        self._settings = settings
        self._say = say

    def pids(self) -> dict[str, int]:
        """The live daemons."""
        return {role: pid for role in daemons.ROLES if (pid := self.home.daemon_pid(role))}

    def flower_url(self) -> str | None:
        """With its credentials, once Flower is listening."""
        try:
            address = json.loads(self.home.daemon_file("flower", "json").read_text())
        except OSError:
            return None
        return str(address["url"]) if address["pid"] == self.home.daemon_pid("flower") else None

    def store(self, layout: Layout) -> Store:
        return Store(layout.url or self.home.redis_url)

    def host(self, store: Store, layout: Layout) -> Host | None:
        """This host, once the live agent has sent a heartbeat."""
        host = store.hosts.find(layout.name)
        agent = self.home.daemon_pid("agent")
        return host if host and agent and host.processes.get("agent") == agent else None

    def up(self, given: Layout, *, reset: bool = False) -> Layout:
        """Starts what is missing, and restarts the daemons if their options have changed."""
        with self._in_control() as saved:
            running = self._running(saved)
            earlier = saved if saved and not reset else Layout()
            layout = given.after(earlier, self._settings, running=bool(running))
            if saved and saved.name != layout.name and self._has_jobs(saved):
                raise InputError(
                    f"Jobs still run here under the host name {saved.name}. "
                    f"Give --name {saved.name} until they have ended."
                )
            if layout.listen and layout.listen != (running and running.listen):
                _check_can_listen(layout)
            if running and layout != running:
                self._change(running, layout)
            else:
                self._run(layout)
            return layout

    def revive(self) -> Layout:
        """Starts the private stack as it last was, whatever the caller's surroundings."""
        with self._in_control() as saved:
            layout = self._running(saved) or saved
            if layout is None or layout.url:
                layout = Layout().after(Layout(), self._settings, running=False)
            self._run(layout)
            return layout

    def down(self, *, kill: bool) -> int | None:
        """Returns the number of jobs that go on, or None if nothing ran."""
        with self._in_control() as layout:
            # With a worker in the foreground, the jobs are that worker's.
            untended = layout and self._has_jobs(layout) and not self.home.has_agent(layout.name)
            if layout is None or not (self.pids() or (kill and untended)):
                daemons.stop(self.home, *daemons.ROLES)
                return None
            daemons.stop(self.home, "up", "scheduler")
            if kill and (layout.worker or untended):
                layout = layout.model_copy(update={"worker": True})
                self._start(layout, [role for role in layout.roles() if role in ("redis", "agent")])
                self._cancel_jobs(layout)
            return self._stop(layout, keep_redis=False)

    def _running(self, saved: Layout | None) -> Layout | None:
        running = saved if self.pids() else None
        if running and running.url != self._settings.url:
            where = without_password(running.url or "a private Redis")
            raise Error(f"vramq runs here on {where}. Use that, or run `vramq down` first.")
        return running

    def _has_jobs(self, layout: Layout) -> bool:
        return any((self.home.path / "hosts" / layout.name).glob("*/spool/*"))

    def _run(self, layout: Layout) -> None:
        self._start(layout, layout.roles())
        layout.save(self.home)
        while not self.home.daemon_pid("up"):
            daemons.start(self.home, layout, "up", self._say)

    def _change(self, old: Layout, new: Layout) -> None:
        self._say("Restarting the daemons with the new options. Running jobs go on.")
        self._stop(old, keep_redis=new.listen == old.listen)
        try:
            self._run(new)
        except Error as error:
            self._run(old)
            raise type(error)(f"{error} The earlier options are back in force.") from None

    def _cancel_jobs(self, layout: Layout) -> None:
        with contextlib.closing(self.store(layout)) as store:
            if ids := self._leave(store, layout):
                self._say("Cancelling the running jobs. Each gets its grace time.")
                store.steering.cancel(store.jobs.get_all(ids), by=login())
                list(until_ended(store, ids))

    def _stop(self, layout: Layout, *, keep_redis: bool) -> int:
        daemons.stop(self.home, "up")
        going_on: list[int] = []
        with contextlib.suppress(Error), contextlib.closing(self.store(layout)) as store:
            going_on = self._leave(store, layout)
        daemons.stop(self.home, "agent", "scheduler", "flower")
        if not keep_redis:
            daemons.stop(self.home, "redis")
        return len(going_on)

    def _leave(self, store: Store, layout: Layout) -> list[int]:
        """Marks the host as away, and returns the jobs that run on it."""
        if not layout.worker:
            return []
        seat = self._seat(layout)
        store.hosts.leave(seat, away=True)
        return sorted({assignment.job for assignment in store.members.assigned(seat).values()})

    def _start(self, layout: Layout, roles: Sequence[str]) -> None:
        """Returns when all are ready. If one fails, those that were started here are stopped."""
        started: dict[str, subprocess.Popen[bytes]] = {}
        try:
            if "redis" in roles:
                self._start_together(layout, ["redis"], started)
            with contextlib.closing(self.store(layout)) as store:
                store.connection.open()
            self._start_together(layout, [role for role in roles if role != "redis"], started)
        except BaseException:
            daemons.stop(self.home, *started.keys() - {"redis"})
            daemons.stop(self.home, *started)
            raise

    def _start_together(
        self, layout: Layout, roles: list[str], started: dict[str, subprocess.Popen[bytes]]
    ) -> None:
        give_up = time.monotonic() + _READY_TIMEOUT_S
        while roles:
            for role in roles:
                log = self.home.daemon_file(role, "log")
                if role in started and started[role].poll() is not None:
                    words = daemons.last_words(self.home, role)
                    kind = InputError if started[role].returncode == 2 else Error
                    raise kind(f"The {role} did not start: {words} (Its log is {log}.)")
                if time.monotonic() > give_up:
                    raise Error(f"The {role} is not ready after {_READY_TIMEOUT_S} s. See {log}.")
                missing = role not in started and not self.home.daemon_pid(role)
                if missing and (child := daemons.start(self.home, layout, role, self._say)):
                    started[role] = child
            with contextlib.closing(self.store(layout)) as store:
                roles = [role for role in roles if not self._is_ready(role, store, layout)]
            time.sleep(_POLL_S if roles else 0)

    def _is_ready(self, role: str, store: Store, layout: Layout) -> bool:
        try:
            match role:
                case "redis":
                    return bool(store.connection.open())
                case "scheduler":
                    return bool(self.home.daemon_pid(role) and leader_version(store.connection))
                case "agent":
                    return self.host(store, layout) is not None
                case _:
                    return self.flower_url() is not None
        except OutageError:
            return False

    def _seat(self, layout: Layout) -> Seat:
        return Seat(layout.name, self.home.secret("identity"))

    @contextlib.contextmanager
    def _in_control(self) -> Iterator[Layout | None]:
        """One `up` or `down` at a time. Yields the saved layout."""
        with (self.home.folder("daemons") / "control.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.home.make_ours()
            yield Layout.saved(self.home)


def _check_can_listen(layout: Layout) -> None:
    if layout.url:
        raise InputError("--listen opens the private Redis, but a URL is set. Drop one of the two.")
    address, port = parse_address(layout.listen or "")
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        socket.create_server((address, port), family=family).close()
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise InputError(
            f"Cannot listen on {layout.listen}: {cause}. "
            "Give a free port and an address of this host."
        ) from None
