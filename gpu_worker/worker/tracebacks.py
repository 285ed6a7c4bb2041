"""Finds the Python exception that ended a job, in the end of its log."""

import re

# If more output than this follows an exception, the job is taken to have recovered from it.
_MOST_BYTES_AFTER = 8 << 10

# This matches colours, PyTorch's rank prefix on each line, and the margin of an exception group.
_DECORATION = re.compile(r"\x1b\[[0-9;]*m|^\[(?:rank|default)[0-9]+\]: ?|^ +\| ")
_FRAME = re.compile(r' +File ".*", line [0-9]+')
_EXCEPTION = re.compile(r"[^\W\d][\w.<>]*(:( .*)?)?")
_NOT_FATAL = ("Exception ignored", "Exception in thread")
# A launcher's error only says that a child failed. The child's own error comes before it.
_FROM_LAUNCHER = re.compile(r"[\w.]*ChildFailedError\b")


def last_exception(log_end: bytes) -> str | None:
    """Returns the exception's type and message, as in `ValueError: no such data set`."""
    found = None
    after_frame = False
    is_fatal = True
    bytes_after = 0
    for raw_line in log_end.decode(errors="replace").splitlines():
        line = _DECORATION.sub("", raw_line).rstrip()
        bytes_after += len(raw_line) + 1
        if line.startswith(_NOT_FATAL):
            is_fatal = False
        elif _FRAME.match(line):
            after_frame = True
        elif after_frame and _EXCEPTION.fullmatch(line):
            if is_fatal:
                bytes_after = 0
                if not (found and _FROM_LAUNCHER.match(line)):
                    found = line.removesuffix(":")
            after_frame = False
            is_fatal = True
    return found if bytes_after <= _MOST_BYTES_AFTER else None
