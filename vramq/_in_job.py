"""What a job may call. It uses only the standard library."""

import contextlib
import math
import os


def progress(fraction: float, message: str = "") -> None:
    """Reports how far the job is, from 0 to 1. Does nothing outside a job."""
    path = os.environ.get("VRAMQ_PROGRESS")
    if not path or math.isnan(fraction):
        return
    line = f"{min(max(float(fraction), 0), 1):.6f} {' '.join(str(message).split())[:1000]}\n"
    # A week of training must not end over a progress report.
    with contextlib.suppress(OSError), open(path, "ab", buffering=0) as file:
        file.write(line.encode(errors="replace"))
