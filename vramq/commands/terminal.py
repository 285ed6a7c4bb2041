"""Runs an interactive job's command in this terminal, and lets nothing outlive its booking."""

import contextlib
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait

from vramq.broker.model.specs import Caller
from vramq.commands.output import note
from vramq.gpu_worker.job import placeholder
from vramq.gpu_worker.job.processes import adopt_orphans, exit_code, own_descendants, send_signal
from vramq.gpu_worker.job.termination import Termination
from vramq.service.kinds import SHELLS

_POLL_S = 0.05
# This grace time applies to processes that the command leaves behind, or whose caller is gone.
_SHORT_GRACE_S = 2
_ACCEPTED_VARIABLES = re.compile(r"CUDA_.*|VRAMQ_.*|PET_.*|MASTER_PORT|XLA_.*|TF_FORCE_.*|CUPY_.*")


def run_in_watched_child(work: Callable[[int], int]) -> int:
    """Runs `work` in a child, and passes it a descriptor that becomes readable if the parent dies.

    If either process is killed, the other ends every process that the command started.
    """
    adopt_orphans()
    lifeline, held = os.pipe()
    child = os.fork()
    if child == 0:
        os.close(held)
        # The child keeps running after Ctrl-Z, so that it can enforce the time limit.
        for number in (signal.SIGTSTP, signal.SIGTTIN):
            signal.signal(number, lambda *_: None)
        adopt_orphans()
        return work(lifeline)
    for number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_IGN)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    _end_descendants()
    return exit_code(status)


class Session:
    """The terminal's end of the connection to the placeholder (gpu_worker/job/placeholder.py)."""

    def __init__(self, lifeline: int) -> None:
        self._lifeline = lifeline
        name = f"vramq-run-{secrets.token_hex(8)}"
        self.caller = Caller(pid=os.getppid(), socket=name, secret=secrets.token_hex(16))
        # The socket is abstract, so that a worker under another account can reach it.
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{name}")
        self._listener.listen()
        self._connection = socket.socket(socket.AF_UNIX)
        self.was_stopped = False

    def await_turn(self, seconds: float) -> dict[str, str] | None:
        """Returns the job's variables, or None if the job has not started within `seconds`."""
        readable = wait([self._listener, self._lifeline], seconds)
        if self._lifeline in readable:
            raise KeyboardInterrupt
        if not readable:
            return None
        self._connection = self._listener.accept()[0]
        self._connection.settimeout(5)
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            variables = json.loads(self._connection.makefile("rb", 0).readline(1 << 20))
            if secrets.compare_digest(
                variables.pop(placeholder.SECRET_VARIABLE), self.caller.secret
            ):
                return {
                    name: text
                    for name, text in variables.items()
                    if _ACCEPTED_VARIABLES.fullmatch(name)
                }
        return None

    def run(self, command: Sequence[str], cwd: str, env: dict[str, str]) -> int:
        # These signals reach the command from the terminal. They get empty handlers here, because
        # the command would inherit SIG_IGN.
        for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        try:
            status = self._watch(subprocess.Popen(command, cwd=cwd, env=env), command)
        except OSError as error:
            note(f"Cannot start {command[0]}: {error.strerror}. Check its name, and PATH.")
            status = 127
        _end_descendants()
        with contextlib.suppress(OSError):
            self._connection.sendall(b"%d\n" % status)
        return status

    def _watch(self, child: subprocess.Popen[bytes], command: Sequence[str]) -> int:
        while child.poll() is None:
            readable = wait([self._connection, self._lifeline], _POLL_S)
            if self._lifeline in readable:
                _end_descendants()
            elif readable:
                self.was_stopped = True
                if self._connection.recv(len(placeholder.STOP)):
                    self._stop(child, command)
                send_signal(own_descendants(), signal.SIGKILL)
        return exit_code(child.returncode)

    def _stop(self, child: subprocess.Popen[bytes], command: Sequence[str]) -> None:
        """Returns when all processes have ended, or the grace time is over."""
        termination = Termination(own_descendants, child.pid)
        pause_s = termination.advance()
        if is_bare_shell(command):
            child.send_signal(signal.SIGHUP)
        while child.poll() is None or own_descendants():
            readable = wait([self._connection, self._lifeline], pause_s)
            if self._lifeline in readable:
                return
            # At the end of its grace time the placeholder is killed, which closes the connection.
            if readable and not self._connection.recv(len(placeholder.STOP)):
                return
            pause_s = termination.advance()


def is_bare_shell(command: Sequence[str]) -> bool:
    """Returns whether this is a shell with no script. It ignores SIGTERM, so it needs SIGHUP."""
    is_shell = os.path.basename(command[0]) in (*SHELLS, "fish")
    return is_shell and all(word.startswith("-") for word in command[1:])


def _end_descendants() -> None:
    kill_at = time.monotonic() + _SHORT_GRACE_S
    for number in (signal.SIGTERM, signal.SIGHUP):
        send_signal(own_descendants(), number)
    # The loop has a time limit, because a process of another account (sudo) cannot be killed.
    while left := own_descendants():
        if time.monotonic() >= kill_at + _SHORT_GRACE_S:
            return
        if time.monotonic() >= kill_at:
            send_signal(left, signal.SIGKILL)
        time.sleep(_POLL_S)
