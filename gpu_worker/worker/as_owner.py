"""Runs one of the programs of `job/` under an owner's account, and reads what it writes."""

import contextlib
import os
import secrets
import tempfile
from multiprocessing.connection import wait

from vramq.broker.errors import OutageError
from vramq.broker.model.jobs import Owner
from vramq.gpu_worker.job.launch import Launch
from vramq.gpu_worker.worker.context import WorkerContext
from vramq.gpu_worker.workspace import remove

_POLL_S = 0.2
_CHUNK_BYTES = 1 << 16


class OwnersProgram:
    def __init__(
        self, context: WorkerContext, owner: Owner, module: str, action: str, *words: str
    ) -> None:
        """The program gets the path of a FIFO after `action`, to which it writes."""
        self._context = context
        self._fifo = context.workspace.scratch(secrets.token_hex(16), "fifo")
        os.mkfifo(self._fifo, 0o600)
        # It is open for writing too, or it would seem to end before the program has opened it.
        self._fd = os.open(self._fifo, os.O_RDWR | os.O_NONBLOCK)
        launch = Launch(
            command=context.programs.command(module, action, self._fifo, *words),
            env={},
            log=os.devnull,
            owner=owner.name,
            uid=owner.uid,
            allows_expired=True,
            files=[self._fifo],
        )
        try:
            with tempfile.TemporaryFile("a+b", dir=context.workspace.path) as marks:
                self._supervisor = context.supervisors.hand_over(launch, marks.fileno())
        except BaseException:
            self._close_fifo()
            raise

    def read(self, timeout_s: float) -> bytes | None:
        """Returns the next bytes, nothing once the program has ended, or None after the timeout."""
        if not wait([self._fd, self._supervisor.socket], timeout_s):
            return None
        with contextlib.suppress(BlockingIOError):
            return os.read(self._fd, _CHUNK_BYTES)
        return b""

    def read_all(self) -> bytes:
        data = b""
        while (more := self.read(_POLL_S)) != b"":
            if self._context.closing.is_set():
                raise OutageError("The worker is stopping.")
            data += more or b""
        return data

    def close(self) -> None:
        """A program that still writes then ends, for want of a reader."""
        self._close_fifo()
        self._context.supervisors.dismiss(self._supervisor)

    def _close_fifo(self) -> None:
        remove(self._fifo)
        os.close(self._fd)
