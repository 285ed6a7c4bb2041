"""Renders the end of a member's log as a terminal would show it."""

import re

from vramq.broker.jobs import Member
from vramq.service import Service

_SHOWN_BYTES = 64 << 10
_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\)?)?")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")


def end_of_log(service: Service, job_id: int, member: Member) -> str:
    return as_drawn(service.end_of_log(job_id, member, _SHOWN_BYTES))


def as_drawn(data: bytes) -> str:
    """Removes escape codes, and keeps only the last version of a line that was overwritten."""
    lines = _ESCAPES.sub("", data.decode(errors="replace")).split("\n")
    return _CONTROLS.sub("", "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines))
