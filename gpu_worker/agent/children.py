"""The agent's child processes. They are forked, since shared imports save over half the memory."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from vramq.gpu_worker.job.processes import end_with_parent

_FORK = multiprocessing.get_context("fork")


class Child:
    """Runs `body(pipe)`, and dies with the agent, so that no child is left for a new agent.

    The agent has no threads and never calls NVML, which is what makes forking it safe.
    """

    def __init__(self, body: Callable[[Connection], None]) -> None:
        self.pipe, theirs = _FORK.Pipe()
        self.process = _FORK.Process(target=_run, args=(body, theirs, os.getpid()), daemon=True)
        self.process.start()
        theirs.close()

    def receive(self, timeout: float) -> Any:
        """Returns the child's next message. Raises TimeoutError, or EOFError if the child died."""
        try:
            if not self.pipe.poll(timeout):
                raise TimeoutError
            return self.pipe.recv()
        except ConnectionError:
            raise EOFError from None

    def kill(self) -> None:
        self.process.kill()
        # The wait is short, since a child that is stuck in the driver may never exit.
        self.process.join(0.2)
        self.pipe.close()


def _run(body: Callable[[Connection], None], pipe: Connection, parent: int) -> None:
    end_with_parent(parent, signal.SIGKILL)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # The child leaves the process group, so that Ctrl-C reaches only the agent, which ends it.
    os.setpgid(0, 0)
    body(pipe)
