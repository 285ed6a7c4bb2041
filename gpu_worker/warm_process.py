"""A warm process, which runs as a job. It takes its pool's calls, and passes them to a runner.

The warm process runs under the worker's interpreter, and the runner under the caller's. Like any
job it outlives the daemons. While Redis is down, it waits.
"""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from vramq.broker.errors import BrokerError, OutageError
from vramq.broker.host import disk
from vramq.broker.model.specs import Model, Warm
from vramq.broker.store import Store
from vramq.broker.store.calls import Step
from vramq.broker.store.hosts import HostIdentity
from vramq.broker.store.members import Report
from vramq.broker.transport.api_connection import ApiConnection, is_api_url
from vramq.broker.units import format_duration
from vramq.gpu_worker.job import runner
from vramq.gpu_worker.job.processes import adopt_orphans, own_descendants, send_signal
from vramq.gpu_worker.workspace import job_id_of

_TICK_S = 0.25
# Native code does not see an interrupt, so the runner is killed if it has not reacted by then.
_INTERRUPT_S = 5
_RESTARTS = 3
# The store gives this answer when the warm process's own job has ended.
_JOB_ENDED = -1
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from vramq.gpu_worker import warm_process; warm_process.main()"
)


class Pool(Protocol):
    def take(self, step: Step, call: str, outcome: str) -> list[str] | int: ...
    def await_call(self, seconds: float) -> None: ...
    def is_live(self, call: str) -> bool: ...
    def is_preempted(self) -> bool: ...


def connect_pool(url: str, host_id: HostIdentity, token: str, pool: str) -> Pool:
    return RelayedPool(url, token) if is_api_url(url) else StoredPool(url, host_id, token, pool)


class StoredPool:
    def __init__(self, url: str, host_id: HostIdentity, token: str, pool: str) -> None:
        self._store = Store(url)
        self._host_id, self._token, self._pool = host_id, token, pool

    def take(self, step: Step, call: str, outcome: str) -> list[str] | int:
        return self._store.calls.take(self._pool, job_id_of(self._token), step, call, outcome)

    def await_call(self, seconds: float) -> None:
        self._store.calls.await_one(self._pool, seconds)

    def is_live(self, call: str) -> bool:
        return self._store.calls.are_live([call])[0]

    def is_preempted(self) -> bool:
        member = self._store.members.report(self._host_id, self._token, Report())
        return bool(member and member.stop == "preempted")


class RelayedPool:
    """The process runs as its owner, who must not get the address of Redis."""

    def __init__(self, url: str, token: str) -> None:
        self._api = ApiConnection(url, member_token=token)

    def take(self, step: Step, call: str, outcome: str) -> list[str] | int:
        arguments = {"step": step, "call": call, "outcome": outcome}
        taken: list[str] | int = self._api.call("take_call", arguments)
        return taken

    def await_call(self, seconds: float) -> None:
        self._api.call("await_call", {"seconds": seconds})

    def is_live(self, call: str) -> bool:
        return not self._api.call("ended_calls", {"calls": [call]})

    def is_preempted(self) -> bool:
        return bool(self._api.call("is_preempted", {}))


class WarmProcessConfig(Model):
    url: str
    host_id: HostIdentity
    token: str
    command: list[str]
    warm: Warm

    def command_for(self, path: str) -> list[str]:
        """Writes the config to `path`, and returns the command that starts the warm process.

        The config is passed in a file, since the URL must stay out of the job's environment.
        """
        disk.write_scratch(path, self.dumps().encode())
        vramq_parent = str(Path(__file__).parents[2])
        return [sys.executable, "-I", "-c", _START, path, vramq_parent, *filter(None, sys.path)]


class LoadError(Exception):
    """The function could not be loaded. The text is the outcome for the calls that are waiting."""


class Runner:
    def __init__(self, command: list[str]) -> None:
        self._connection, theirs = socket.socketpair()
        # SIGTERM must not end the runner before it has set its handler. It inherits this mask.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            self.process = subprocess.Popen(
                [*command, str(theirs.fileno())], pass_fds=[theirs.fileno()]
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        self._answers = self._connection.makefile("rb")

    def ask(self, arguments: str) -> None:
        # If the runner has died, `answer` finds that out.
        with contextlib.suppress(OSError):
            self._connection.sendall(arguments.encode() + b"\n")

    def answer(self, *meanwhile: Callable[[], None]) -> str | None:
        """Returns the runner's answer, or None if it died. Calls `meanwhile` while it waits."""
        while not select.select([self._connection], [], [], _TICK_S)[0]:
            # The runner's forked children may keep the connection open after it has died.
            if self.process.poll() is not None:
                return None
            for check in meanwhile:
                check()
        with contextlib.suppress(OSError):
            text = self._answers.readline()
            if text.endswith(b"\n"):
                return text[:-1].decode()
        return None

    def close(self) -> str:
        """Ends the runner and its descendants, and returns a description of how it ended."""
        self._answers.close()
        self._connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_INTERRUPT_S)
        self.process.kill()
        status = self.process.wait()
        # The runner's descendants may hold VRAM, which the next runner will need.
        with contextlib.suppress(ChildProcessError):
            while True:
                send_signal(own_descendants(), signal.SIGKILL)
                os.wait()
        return f"killed by signal {-status}" if status < 0 else f"exited with code {status}"


class WarmProcess:
    def __init__(self, config: WarmProcessConfig) -> None:
        self._config = config
        self._pool = connect_pool(config.url, config.host_id, config.token, config.warm.pool)
        self._runner: Runner | None = None
        self._told_to_leave = False
        self._stay_until = 0.0

    def run(self) -> int:
        adopt_orphans()
        signal.signal(signal.SIGTERM, self._on_terminate)
        try:
            if self._step("join") not in (0, _JOB_ENDED):
                self._load()
                self._serve()
        except LoadError as error:
            self._step("leave", outcome=str(error))
            return 1
        finally:
            self._unload()
        return 0

    def _serve(self) -> None:
        warm = self._config.warm
        taken = self._step("take")
        idle_at = time.monotonic() + warm.idle_s
        while taken != _JOB_ENDED:
            if isinstance(taken, list):
                outcome = self._call(*taken)
                # The process serves calls for at least as long as it took to load. Otherwise two
                # functions that need the same card would do nothing but load in turn.
                if self._told_to_leave and time.monotonic() >= self._stay_until:
                    self._step("leave", taken[0], outcome)
                    return
                taken = self._step("take", taken[0], outcome)
                idle_at = time.monotonic() + warm.idle_s
            elif self._told_to_leave or time.monotonic() >= idle_at:
                return
            else:
                with contextlib.suppress(BrokerError):
                    self._pool.await_call(min(_TICK_S, idle_at - time.monotonic()))
                taken = self._step("take")

    def _call(self, call: str, arguments: str) -> str:
        for _ in range(_RESTARTS):
            running = self._runner
            if running is None or running.process.poll() is not None:
                try:
                    running = self._load()
                except LoadError as error:
                    self._step("leave", call, str(error))
                    raise
            running.ask(arguments)
            guard = _Guard(self._pool, running, call, self._config.warm.call_time_s)
            answer = running.answer(self._exit_if_stopped, guard.check)
            if answer is None or answer == runner.STALE:
                ending = self._unload()
            if answer != runner.STALE:
                return guard.verdict or answer or json.dumps({"error": f"its process {ending}"})
        return json.dumps({"error": "its code changes each time that it is loaded"})

    def _load(self) -> Runner:
        self._unload()
        started = time.monotonic()
        self._runner = Runner(self._config.command)
        answer = self._runner.answer(self._exit_if_stopped)
        if answer != runner.LOADED:
            raise LoadError(answer or json.dumps({"error": f"its set-up {self._unload()}"}))
        load_s = time.monotonic() - started
        self._stay_until = time.monotonic() + load_s
        return self._runner

    def _unload(self) -> str:
        running, self._runner = self._runner, None
        return running.close() if running else ""

    def _exit_if_stopped(self) -> None:
        """Exits at once if the job was stopped. Only a preemption lets the current work finish."""
        if self._told_to_leave and self._runner:
            with contextlib.suppress(BrokerError):
                if not self._pool.is_preempted():
                    self._runner.process.kill()
                    sys.exit(128 + signal.SIGTERM)

    def _step(self, step: Step, call: str = "", outcome: str = "") -> list[str] | int:
        """Returns a call's id and arguments, the number of waiting calls, or _JOB_ENDED."""
        while True:
            try:
                return self._pool.take(step, call, outcome)
            except OutageError:
                time.sleep(_TICK_S)

    def _on_terminate(self, *_: object) -> None:
        self._told_to_leave = True


class _Guard:
    """Interrupts a call that was cancelled, or has passed its time limit."""

    def __init__(self, pool: Pool, running: Runner, call: str, limit_s: float | None) -> None:
        self._pool = pool
        self._runner = running
        self._call = call
        self._limit_s = limit_s
        self._since = time.monotonic()
        self.verdict: str | None = None

    def check(self) -> None:
        elapsed = time.monotonic() - self._since
        if self.verdict:
            if elapsed > _INTERRUPT_S:
                self._runner.process.kill()
        elif self._limit_s and elapsed > self._limit_s:
            self._interrupt(f"passed its time limit of {format_duration(self._limit_s)}")
        else:
            with contextlib.suppress(BrokerError):
                if not self._pool.is_live(self._call):
                    self._interrupt("cancelled")

    def _interrupt(self, why: str) -> None:
        self.verdict = json.dumps({"error": why})
        self._since = time.monotonic()
        self._runner.process.send_signal(runner.INTERRUPT)


def main() -> None:
    sys.exit(WarmProcess(WarmProcessConfig.loads(Path(sys.argv[1]).read_text())).run())
