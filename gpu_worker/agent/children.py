"""Processes forked from the agent. Forking shares the imports, which more than halves memory."""

import ctypes
import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

_PR_SET_PDEATHSIG = 1
_FORK = multiprocessing.get_context("fork")


class Child:
    """Runs `body(pipe)`, and dies with the agent, so that a new agent never finds a rival.

    The agent has no threads and never calls NVML, which is what makes forking it safe.
    """

    def __init__(self, body: Callable[[Connection], None]) -> None:
        self.pipe, theirs = _FORK.Pipe()
        self.process = _FORK.Process(target=_run, args=(body, theirs, os.getpid()), daemon=True)
        self.process.start()
        theirs.close()

    def receive(self, timeout: float) -> Any:
        """Raises TimeoutError, or EOFError if the child died."""
        try:
            if not self.pipe.poll(timeout):
                raise TimeoutError
            return self.pipe.recv()
        except ConnectionError:
            raise EOFError from None

    def kill(self) -> None:
        self.process.kill()
        # One that is stuck in the driver cannot be waited for.
        self.process.join(0.2)
        self.pipe.close()


def _run(body: Callable[[Connection], None], pipe: Connection, parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        return
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # Ctrl-C is for the agent, which then ends its children in order.
    os.setpgid(0, 0)
    body(pipe)
