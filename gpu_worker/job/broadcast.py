"""Gives each of several tasks its own copy of one input."""

import contextlib
import functools
import os
import tempfile
import threading
from typing import IO

from vramq.gpu_worker.job import tasks

_READ_BYTES = 64 << 10


class Broadcast:
    """It reads no further than the quickest task asks. A file keeps that for the slower ones."""

    def __init__(self, source: int) -> None:
        self.source = source
        self._reading = threading.Lock()
        self._size, self._has_ended = 0, False

    def copy(self) -> int:
        """Returns a descriptor from which to read all of the input. The caller closes it."""
        reader, writer = os.pipe()
        tasks.in_background(self._feed, writer, self._kept.fileno())
        return reader

    @functools.cached_property
    def _kept(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    def _feed(self, pipe: int, kept: int) -> None:
        offset = 0
        while (data := self._read(kept, offset)) and tasks.write(pipe, data):
            offset += len(data)
        os.close(pipe)

    def _read(self, kept: int, offset: int) -> bytes:
        if offset == self._size:
            with self._reading:
                if offset == self._size and not self._has_ended:
                    self._keep_more(kept)
        return os.pread(kept, min(_READ_BYTES, self._size - offset), offset)

    def _keep_more(self, kept: int) -> None:
        data = b""
        with contextlib.suppress(OSError):
            data = os.read(self.source, _READ_BYTES)
        if not tasks.write(kept, data):
            # An early end of the input would look like all of it. The tasks end with this process.
            tasks.write(2, b"vramq cannot keep the tasks' input, since the disk is full.\n")
            os._exit(1)
        self._size, self._has_ended = self._size + len(data), not data
