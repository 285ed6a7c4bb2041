"""What one of the doctor's checks has found."""

from typing import Literal, NamedTuple

Verdict = Literal["ok", "warning", "problem"]


class Finding(NamedTuple):
    check: str
    verdict: Verdict
    detail: str
    """What was found. For a warning or a problem, it ends with the fix."""
