"""A time of day that a test can step, for the processes that it starts with `variables`."""

import struct

from tests.support.libraries import compiled

DAY = 86400


class Clock:
    def __init__(self, folder):
        folder.mkdir()
        self._file, library = folder / "shift", compiled(clock="clock_shift.c") / "clock"
        self._file.write_bytes(bytes(8))
        self.variables = {"LD_PRELOAD": str(library), "CLOCK_SHIFT_FILE": str(self._file)}

    def set_off_by(self, seconds):
        with self._file.open("r+b") as file:
            file.write(struct.pack("q", seconds))
        return self
