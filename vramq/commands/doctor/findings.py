"""What one of the doctor's checks has found."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    check: str
    verdict: Literal["ok", "warning", "problem"]
    detail: str
    """What was found. For a warning or a problem, it ends with the fix."""
