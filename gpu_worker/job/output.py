"""Copies a job's output to its log. It runs in the supervisor, and uses only the standard library.

The job writes to a pipe. If it wrote to the log directly, `> /dev/stderr` would empty the log, and
a full disk would end the job.
"""

import contextlib
import os

from vramq.broker.host import disk, log_files

_PIPE_BYTES = 1 << 20


class Output:
    def __init__(self, path: str, limit: int | None) -> None:
        """Opens the log, which keeps at most `limit` bytes, and the pipe that feeds it."""
        self._path = path
        self._limit = limit
        self._log = self._open_log()
        self.source, sink = os.pipe()
        os.set_blocking(self.source, False)
        # The job's end is open for reading too, so the job gets no SIGPIPE if the supervisor dies.
        self.sink = os.open(f"/proc/self/fd/{sink}", os.O_RDWR)
        os.close(sink)
        self.dropped = 0
        """The number of bytes that were lost because the disk was full."""
        self._unannounced = 0

    def copy(self) -> None:
        """Moves everything that is in the pipe now to the log."""
        try:
            data = os.read(self.source, _PIPE_BYTES)
        except BlockingIOError:
            return
        written = 0
        with contextlib.suppress(OSError):
            # A cut that failed is tried again first, so that the log cannot go on growing.
            self._keep_to_limit()
            if self._unannounced:
                notice = b"\n[vramq dropped %d bytes: disk full]\n" % self._unannounced
                disk.require_room(self._log, len(notice) + len(data))
                disk.write(self._log, notice)
                self._unannounced = 0
            written = disk.write_what_fits(self._log, data)
            self._keep_to_limit()
        self.dropped += len(data) - written
        self._unannounced += len(data) - written

    def size(self) -> int:
        return os.fstat(self._log).st_size

    def close(self) -> None:
        self.copy()
        for fd in (self.source, self.sink, self._log):
            os.close(fd)

    def _open_log(self) -> int:
        return os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o600)

    def _keep_to_limit(self) -> None:
        if not self._limit or self.size() <= self._limit:
            return
        # The cut works on a copy, which must fit beside the log.
        with contextlib.suppress(FileNotFoundError):
            log_files.cut_middle(self._path, min(self._limit, disk.room(self._log)))
        old, self._log = self._log, self._open_log()
        os.close(old)
