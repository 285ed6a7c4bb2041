"""The command of a warm process's job. It takes its pool's calls, and passes them to a runner.

It runs under the worker's interpreter and the runner under the caller's. Like any job it outlives
the daemons, and it waits out Redis.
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
from typing import Literal

from vramq.broker.errors import BrokerError
from vramq.broker.specs import Model, Warm
from vramq.broker.store import Store
from vramq.broker.store.hosts import HostIdentity
from vramq.broker.store.members import Report
from vramq.broker.units import format_duration
from vramq.gpu_worker.job import runner
from vramq.gpu_worker.job.processes import adopt_orphans, own_descendants, send_signal
from vramq.gpu_worker.workspace import job_id_of

_TICK_S = 0.25
# Code that runs outside Python sees no interrupt. After this long, its process is killed.
_INTERRUPT_S = 5
_RESTARTS = 3
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from vramq.gpu_worker.job import warm_process; warm_process.main()"
)


class WarmProcessConfig(Model):
    url: str
    host_id: HostIdentity
    token: str
    command: list[str]
    warm: Warm

    def command_for(self, path: str) -> list[str]:
        """It goes by a file, since the URL must stay out of the job's environment."""
        Path(path).write_text(self.dumps())
        ours = str(Path(__file__).parents[3])
        return [sys.executable, "-I", "-c", _START, path, ours, *filter(None, sys.path)]


class LoadError(Exception):
    """Its text is the outcome for the calls that waited."""


class Runner:
    def __init__(self, command: list[str]) -> None:
        self._line, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [*command, str(theirs.fileno())], pass_fds=[theirs.fileno()]
            )
        self._answers = self._line.makefile("rb")

    def ask(self, arguments: str) -> None:
        # If it has died, `answer` finds out.
        with contextlib.suppress(OSError):
            self._line.sendall(arguments.encode() + b"\n")

    def answer(self, *meanwhile: Callable[[], None]) -> str | None:
        """None if it died."""
        while not select.select([self._line], [], [], _TICK_S)[0]:
            # Children that it forked may hold the line open.
            if self.process.poll() is not None:
                return None
            for duty in meanwhile:
                duty()
        with contextlib.suppress(OSError):
            if (text := self._answers.readline()).endswith(b"\n"):
                return text[:-1].decode()
        return None

    def close(self) -> str:
        """Returns how it ended."""
        self._answers.close()
        self._line.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_INTERRUPT_S)
        self.process.kill()
        status = self.process.wait()
        # What it started may hold VRAM, which its successor will need.
        with contextlib.suppress(ChildProcessError):
            while True:
                send_signal(own_descendants(), signal.SIGKILL)
                os.wait()
        return f"killed by signal {-status}" if status < 0 else f"exited with code {status}"


class WarmProcess:
    def __init__(self, config: WarmProcessConfig) -> None:
        self._config = config
        self._store = Store(config.url)
        self._runner: Runner | None = None
        self._told_to_leave = False
        self._stay_until = 0.0

    def run(self) -> int:
        adopt_orphans()
        signal.signal(signal.SIGTERM, self._on_terminate)
        try:
            if self._step("join") not in (0, -1):
                self._load()
                self._serve()
        except LoadError as error:
            self._step("leave", outcome=str(error))
            return 1
        finally:
            self._unload()
        return 0

    def _serve(self) -> None:
        pool, idle_s = self._config.warm.pool, self._config.warm.idle_s
        taken, idle_at = self._step("take"), time.monotonic() + idle_s
        while taken != -1:
            if isinstance(taken, list):
                outcome = self._call(*taken)
                # Having loaded, it first earns that back. Else two functions that need the same
                # card would do nothing but load in turn.
                if self._told_to_leave and time.monotonic() >= self._stay_until:
                    self._step("leave", taken[0], outcome)
                    return
                taken, idle_at = self._step("take", taken[0], outcome), time.monotonic() + idle_s
            elif self._told_to_leave or time.monotonic() >= idle_at:
                return
            else:
                with contextlib.suppress(BrokerError):
                    self._store.calls.await_one(pool, min(_TICK_S, idle_at - time.monotonic()))
                taken = self._step("take")

    def _call(self, call: str, arguments: str) -> str:
        for _ in range(_RESTARTS):
            try:
                running = (
                    self._runner
                    if self._runner and self._runner.process.poll() is None
                    else self._load()
                )
            except LoadError as error:
                self._step("leave", call, str(error))
                raise
            running.ask(arguments)
            guard = _Guard(self._store, running, call, self._config.warm.call_time_s)
            answer = running.answer(self._heed_stop, guard.look)
            if answer is None or answer == runner.STALE:
                ending = self._unload()
            if answer != runner.STALE:
                return guard.verdict or answer or json.dumps({"error": f"its process {ending}"})
        return json.dumps({"error": "its code changes each time that it is loaded"})

    def _load(self) -> Runner:
        self._unload()
        started = time.monotonic()
        self._runner = Runner(self._config.command)
        if (answer := self._runner.answer(self._heed_stop)) != runner.LOADED:
            raise LoadError(answer or json.dumps({"error": f"its set-up {self._unload()}"}))
        self._stay_until = 2 * time.monotonic() - started
        return self._runner

    def _unload(self) -> str:
        running, self._runner = self._runner, None
        return running.close() if running else ""

    def _heed_stop(self) -> None:
        """Only a preemption lets the work in hand finish."""
        if self._told_to_leave and self._runner:
            with contextlib.suppress(BrokerError):
                member = self._store.members.report(
                    self._config.host_id, self._config.token, Report()
                )
                if not member or member.stop != "preempted":
                    self._runner.process.kill()
                    sys.exit(128 + signal.SIGTERM)

    def _step(
        self, step: Literal["join", "take", "leave"], call: str = "", outcome: str = ""
    ) -> list[str] | int:
        pool, job = self._config.warm.pool, job_id_of(self._config.token)
        while True:
            try:
                return self._store.calls.take(pool, job, step, call, outcome)
            except BrokerError:
                time.sleep(_TICK_S)

    def _on_terminate(self, *_: object) -> None:
        self._told_to_leave = True


class _Guard:
    """Interrupts a call that was cancelled, or has passed its time limit."""

    def __init__(self, store: Store, running: Runner, call: str, limit_s: float | None) -> None:
        self._store, self._runner, self._call, self._limit_s = store, running, call, limit_s
        self._since = time.monotonic()
        self.verdict: str | None = None

    def look(self) -> None:
        elapsed = time.monotonic() - self._since
        if self.verdict:
            if elapsed > _INTERRUPT_S:
                self._runner.process.kill()
        elif self._limit_s and elapsed > self._limit_s:
            self._interrupt(f"passed its time limit of {format_duration(self._limit_s)}")
        else:
            with contextlib.suppress(BrokerError):
                if not self._store.calls.are_live([self._call])[0]:
                    self._interrupt("cancelled")

    def _interrupt(self, why: str) -> None:
        self.verdict, self._since = json.dumps({"error": why}), time.monotonic()
        self._runner.process.send_signal(runner.INTERRUPT)


def main() -> None:
    sys.exit(WarmProcess(WarmProcessConfig.loads(Path(sys.argv[1]).read_text())).run())
