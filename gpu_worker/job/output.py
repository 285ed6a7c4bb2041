"""Copies a job's output to its log. It runs in the supervisor, on the standard library alone.

Were the log itself the job's stdout, `> /dev/stderr` would empty it, and a full disk would end
the job.
"""

import contextlib
import os

from vramq.broker import log_files

_PIPE_BYTES = 1 << 20
_UNCHECKED_BYTES = 32 << 10
_RESERVED_BYTES = 32 << 20


class Output:
    def __init__(self, path: str, limit: int | None) -> None:
        """`limit` is the most bytes that the log keeps."""
        self._path, self._limit = path, limit
        self._log = self._open_log()
        self.source, sink = os.pipe()
        os.set_blocking(self.source, False)
        # Open for reading too, so that our death sends the job no SIGPIPE in mid-checkpoint.
        self.sink = os.open(f"/proc/self/fd/{sink}", os.O_RDWR)
        os.close(sink)
        self.dropped = 0
        """The bytes that a full disk had no room for."""
        self._unannounced = self._unchecked = 0

    def copy(self) -> None:
        """Takes all that the pipe holds now."""
        try:
            data = os.read(self.source, _PIPE_BYTES)
        except BlockingIOError:
            return
        written = 0
        with contextlib.suppress(OSError):
            # A cut that failed is tried again first, so that the log cannot go on growing.
            self._keep_to_limit()
            if self._has_room(len(data)):
                if self._unannounced:
                    notice = b"\n[vramq dropped %d bytes: disk full]\n" % self._unannounced
                    os.write(self._log, notice)
                    self._unannounced = 0
                written = os.write(self._log, data)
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
        disk = os.fstatvfs(self._log)
        # The cut works on a copy, which must fit beside the log.
        room = disk.f_bavail * disk.f_frsize if disk.f_blocks else self._limit
        with contextlib.suppress(FileNotFoundError):
            log_files.cut_middle(self._path, min(self._limit, room))
        old, self._log = self._log, self._open_log()
        os.close(old)

    def _has_room(self, size: int) -> bool:
        """Leaves the last of the disk to the spool and to Redis."""
        self._unchecked += size
        if self._unchecked < _UNCHECKED_BYTES and not self._unannounced:
            return True
        self._unchecked = 0
        disk = os.fstatvfs(self._log)
        reserve = min(_RESERVED_BYTES, disk.f_blocks * disk.f_frsize // 100)
        return disk.f_bavail * disk.f_frsize >= reserve or not disk.f_blocks
