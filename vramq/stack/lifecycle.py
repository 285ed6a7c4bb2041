"""Brings this host's stack up and down."""

import contextlib
import fcntl
import functools
import json
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from pathlib import Path

from vramq.broker.config.settings import Settings
from vramq.broker.config.validation import parse_address
from vramq.broker.errors import Error, InputError, OutageError
from vramq.broker.host.home import Home, write_atomically
from vramq.broker.host.state_files import AgentRecord
from vramq.broker.model.hosts import Host
from vramq.broker.store import Store, backups, migration
from vramq.broker.store.leader import leader_version
from vramq.broker.store.server_checks import check_rights
from vramq.broker.text import id_ranges, without_password
from vramq.gpu_worker.agent import shutdown
from vramq.service import Service
from vramq.service.models import Principal
from vramq.stack import daemons, redis_server, rollback, rotation
from vramq.stack.daemons import StartTimeout
from vramq.stack.leaving import cancel_jobs, mark_away
from vramq.stack.saved_options import StackOptions

_POLL_S = 0.03


class Stack:
    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        self.home = Home(settings.home)
        self.settings = settings
        self._say = say

    def pids(self) -> dict[str, int]:
        """Returns the pid of each running daemon, by role."""
        pids = {role: self.home.daemon_pid(role) for role in daemons.ROLES}
        return {role: pid for role, pid in pids.items() if pid}

    def flower_url(self) -> str | None:
        """Returns Flower's URL with its credentials, or None until Flower is listening."""
        try:
            address = json.loads(self.home.daemon_file("flower", "json").read_text())
        except (OSError, ValueError):
            return None
        return str(address["url"]) if address["pid"] == self.home.daemon_pid("flower") else None

    def service(self, options: StackOptions) -> Service:
        return Service(self._store(options), Principal.current())

    def host(self, options: StackOptions) -> Host | None:
        """Returns this host, once its agent has sent a heartbeat and its workers have started."""
        with contextlib.closing(self._store(options)) as store:
            host = store.hosts.find(options.name)
        agent = self.home.daemon_pid("agent")
        if not (host and agent and host.processes.get("agent") == agent):
            return None
        return host if host.processes.keys() >= host.inventory.queues().keys() else None

    def up(self, given: StackOptions, *, reset: bool = False) -> StackOptions:
        """Starts what is missing, and restarts the daemons if their options have changed."""
        with self.in_control() as saved:
            if self.settings.url and self.settings.api_url():
                raise InputError(
                    "`up` needs the URL of a Redis, and not of an API. Unset VRAMQ_URL."
                )
            running = self._running(saved)
            earlier = saved if saved and not reset else StackOptions()
            options = given.after(earlier, self.settings, running=bool(running))
            self._check_strands_nothing(saved, options)
            if saved and saved.url and not options.url:
                self._say(
                    f"This host served the queue at {without_password(saved.url)}, and now gets "
                    "one of its own. To go back, run `vramq down`, and `up` with that URL."
                )
            if options.listen and options.listen != (running and running.listen):
                _check_can_listen(options)
            if running and options != running:
                self._change(running, options)
            else:
                self._run(options)
            return options

    def revive(self) -> StackOptions:
        """Starts the private stack with its last options, whatever the caller's environment."""
        with self.in_control() as saved:
            options = self._running(saved) or saved
            if options is None or options.url:
                options = StackOptions().after(StackOptions(), self.settings, running=False)
            self._check_strands_nothing(saved, options)
            self._run(options)
            return options

    def restart(self) -> None:
        """Restarts the daemons with the options that they have, if they run."""
        with self.in_control() as saved:
            if saved and self.pids():
                self._stop(saved, keep_redis=False)
                self._run(saved)

    @contextlib.contextmanager
    def redis_alone(self, database: int = 0) -> Iterator[Store]:
        """Runs only the private Redis, out of other hosts' reach, and yields its migrated store.

        The store is first moved from that database, which may be its place in a backup.
        """
        try:
            self._start_together(StackOptions(), ["redis"], {})
            with contextlib.closing(Store(self.home.redis_url)) as store:
                if database:
                    store.connection.command("SWAPDB", 0, database)
                migration.migrate(self.home.redis_url, self.home, self._say)
                yield store
        finally:
            daemons.stop(self.home, "redis")

    def down(self, *, kill: bool) -> int | None:
        """Stops the stack. Returns the number of jobs that go on, or None if nothing ran."""
        with self.in_control() as options:
            if kill and options:
                self._recover_from_rollback(options)
            records = list(self.home.agent_records().values())
            was_running = bool(self.pids())
            own = self._own_agent(options)
            if own and own.jobs() and shutdown.is_under_way():
                self._say("The machine is shutting down. Each running job gets its grace time.")
                mark_away(own)
                shutdown.stop_jobs(Path(own.spool))
            # If a stack runs too, a worker in the foreground is left for its user to stop.
            foreground = [] if was_running else [each for each in records if self._live_pid(each)]
            for record in foreground:
                self._leave(record, kill=kill)
                daemons.end(functools.partial(self._live_pid, record))
            had_jobs = bool(own and own.jobs())
            if kill and had_jobs:
                # An agent of an earlier release may be shut out of the store.
                self._stop_other_release()
            if kill and had_jobs and options and not self.home.has_agent(options.name):
                daemons.stop(self.home, "up", "scheduler")
                self._start(options, ["agent"] if options.url else ["redis", "agent"])
            self._stop(options, keep_redis=False, kill=kill)
            going_on = sum(record.jobs() for record in records if not self._live_pid(record))
            return going_on if was_running or foreground or going_on or had_jobs else None

    def _store(self, options: StackOptions) -> Store:
        return Store(options.url or self.home.redis_url)

    def _running(self, saved: StackOptions | None) -> StackOptions | None:
        running = saved if self.pids() else None
        if not running or running.url == self.settings.url:
            return running
        if running.url and self._is_same_queue(running):
            return running
        where = without_password(running.url or "a private Redis")
        raise Error(f"vramq runs here on {where}. Use that, or run `vramq down` first.")

    def _is_same_queue(self, saved: StackOptions | None) -> bool:
        """Tells whether the URL leads to the queue that this host has served, as after a move."""
        if not (self.settings.url and (own := self._own_agent(saved))):
            return False
        with contextlib.closing(Store(self.settings.url)) as store:
            return own.serves(store.connection.open(to_migrate=True))

    def _live_pid(self, agent: AgentRecord) -> int | None:
        return agent.pid if self.home.has_agent(agent.name) else None

    def _own_agent(self, options: StackOptions | None) -> AgentRecord | None:
        """Returns the record of the stack's agent, unless a foreground worker has its name."""
        record = self.home.agent_records().get(options.name) if options else None
        if record and self._live_pid(record) in (None, self.pids().get("agent")):
            return record
        return None

    def _check_strands_nothing(self, saved: StackOptions | None, options: StackOptions) -> None:
        own = self._own_agent(saved)
        if not own or not own.jobs():
            return
        if own.name != options.name:
            how = f"under the host name {own.name}. Give --name {own.name}"
        elif own.url == options.url or self._is_same_queue(saved):
            return
        elif without_password(own.url) != without_password(options.url or self.home.redis_url):
            how = f"for the broker at {without_password(own.url)}. Keep to that URL"
        elif options.url:
            how = "for another queue that was at this address. Restore that, or wait"
        else:
            return
        raise InputError(
            f"Jobs still run here {how} until they have ended, or run `vramq down --kill`."
        )

    def _run(self, options: StackOptions) -> None:
        daemons.stop_unreachable_redis(self.home, self._say)
        self._recover_from_rollback(options)
        self._start(options, options.roles())
        options.save(self.home)
        while not self.home.daemon_pid("up"):
            daemons.start(self.home, options, "up", self._say)

    def _recover_from_rollback(self, options: StackOptions) -> None:
        if self.home.daemon_pid("up"):
            return
        if problem := rollback.why_blind(self.home):
            self._say(f"Warning: vramq cannot tell if its state folder is an old copy. {problem}")
        if copied_at := rollback.copied_at(self.home):
            self._say(f"An older copy of {self.home.path} has been put back.")
            daemons.stop(self.home, *daemons.ROLES)
            rollback.bring_back_spool(self.home)
            if not options.url:
                with self.redis_alone() as store:
                    last_id = rollback.skip_ids(self.home, store.jobs.last_id(), copied_at)
                    backups.catch_up(store, last_id, copied_at)
                self._say(rollback.WHAT_FOLLOWS)
            if rotation.ask_again_if_undone(self.home, copied_at):
                self._say("Its secrets were replaced since, so they are replaced once more.")
        rollback.start_counting(self.home)

    def _change(self, old: StackOptions, new: StackOptions) -> None:
        self._say("Restarting the daemons with the new options. Running jobs go on.")
        same_redis = (new.listen, new.appendfsync, new.url) == (
            old.listen,
            old.appendfsync,
            old.url,
        )
        self._stop(old, keep_redis=same_redis, is_quiet=new.url != old.url)
        try:
            self._run(new)
        except Error as error:
            self._run(old)
            raise type(error)(f"{error} The earlier options are back in force.") from None

    def _stop(
        self,
        options: StackOptions | None,
        *,
        keep_redis: bool,
        kill: bool = False,
        is_quiet: bool = False,
    ) -> None:
        """With `is_quiet`, the broker is not told, since it is no longer where it was."""
        was_running = bool(self.pids())
        daemons.stop(self.home, "up", "scheduler")
        if (own := self._own_agent(options)) and not is_quiet:
            self._leave(own, kill=kill and bool(self._live_pid(own)))
        daemons.stop(self.home, "agent", "api", "flower")
        self.home.flower_address.unlink(missing_ok=True)
        if not keep_redis:
            daemons.stop(self.home, "redis")
        if was_running:
            rollback.count_a_stop(self.home)

    def _leave(self, agent: AgentRecord, *, kill: bool) -> None:
        if kill and agent.jobs():
            self._say("Cancelling the running jobs. Each gets its grace time.")
            cancel_jobs(agent)
        elif not mark_away(agent) and agent.jobs() and agent.url != self.home.redis_url:
            self._say(
                "Warning: the broker cannot be told that this host is away. Unless vramq is back "
                "here within its offline_after_s, each job's --on-lost says what becomes of it."
            )

    def _start(self, options: StackOptions, roles: Sequence[str]) -> None:
        """Starts the daemons and waits for them. If one fails, it stops those that it started."""
        started: dict[str, subprocess.Popen[bytes]] = {}
        is_rotating = not self.pids() and rotation.drop_secrets_if_asked(self.home)
        try:
            if "redis" in roles:
                self._start_together(options, ["redis"], started)
            url = options.url or self.home.redis_url
            migration.migrate(url, self.home, self._say, before=self._stop_other_release)
            self._stop_other_release()
            if "redis" in roles and redis_server.is_outdated(self.home, options):
                daemons.stop(self.home, "redis")
                started.pop("redis", None)
                self._start_together(options, ["redis"], started)
            with contextlib.closing(self._store(options)) as store:
                check_rights(store.connection)
                if is_rotating:
                    rotation.finish(self.home, None if options.url else store)
                if held := store.mode.join(self.home):
                    self._say(
                        f"Held job {id_ranges(held)}, since personal mode does not verify "
                        "owners. Each starts under its owner's account after `vramq release`."
                    )
            self._start_together(options, [role for role in roles if role != "redis"], started)
        except BaseException:
            daemons.stop(self.home, *started.keys() - {"redis"})
            daemons.stop(self.home, *started)
            raise

    def _stop_other_release(self) -> None:
        """Stops the daemons that were left running through an upgrade. Their jobs go on."""
        path, release = self.home.path / "daemons" / "release", metadata.version("vramq")
        if not (path.exists() and path.read_text() == release):
            daemons.stop(self.home, "up", "scheduler")
            daemons.stop(self.home, "agent", "api", "flower")
            write_atomically(path, release)

    def _start_together(
        self, options: StackOptions, roles: list[str], started: dict[str, subprocess.Popen[bytes]]
    ) -> None:
        timeouts = {role: StartTimeout(self.home, role) for role in roles}
        while roles:
            for role in roles:
                log = self.home.daemon_file(role, "log")
                if role in started and started[role].poll() is not None:
                    words = daemons.last_error(self.home, role)
                    kind = InputError if started[role].returncode == 2 else Error
                    raise kind(f"The {role} did not start: {words} (Its log is {log}.)")
                if news := timeouts[role].check():
                    self._say(news)
                missing = role not in started and not self.home.daemon_pid(role)
                child = daemons.start(self.home, options, role, self._say) if missing else None
                if child:
                    started[role] = child
            with contextlib.closing(self._store(options)) as store:
                roles = [role for role in roles if not self._is_ready(role, store, options)]
            time.sleep(_POLL_S if roles else 0)

    def _is_ready(self, role: str, store: Store, options: StackOptions) -> bool:
        try:
            match role:
                case "redis":
                    return bool(store.connection.open(to_migrate=True))
                case "scheduler":
                    return bool(self.home.daemon_pid(role) and leader_version(store.connection))
                case "agent":
                    return self.host(options) is not None
                case "api":
                    return bool(self.home.daemon_pid(role)) and _is_listening(self.home.api_socket)
                case _:
                    return self.flower_url() is not None
        except OutageError:
            return False

    @contextlib.contextmanager
    def in_control(self) -> Iterator[StackOptions | None]:
        """Takes the lock that allows one `up` or `down` at a time. Yields the saved options."""
        self.home.check_is_ours()
        if earlier_queue := self.home.earlier_queue():
            self._say(f"Warning: {earlier_queue}")
        with (self.home.folder("daemons") / "control.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.home.make_ours()
            StackOptions.repair(self.home, self._say)
            yield StackOptions.saved(self.home)


def _is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


def _check_can_listen(options: StackOptions) -> None:
    if options.url:
        raise InputError(
            "--listen opens the private Redis, but a URL is set. Drop one of the two. "
            "In shared mode, --reset drops the URL of a queue that this host has joined."
        )
    address, port = parse_address(options.listen or "")
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        socket.create_server((address, port), family=family).close()
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise InputError(
            f"Cannot listen on {options.listen}: {cause}. "
            "Give a free port and an address of this host."
        ) from None
