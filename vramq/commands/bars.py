"""Bars drawn with characters, so that they need no colour."""

import itertools
import math
import sys
from collections.abc import Sequence

from rich.text import Text

from vramq.broker.units import format_percent
from vramq.views.overview import Slice

_LOOKS = {"excess": ("!", "red"), "outside": ("▒", "yellow"), "free": ("·", "dim")}
_JOB_LOOKS = (("█", "cyan"), ("▓", "blue"))
_LEVELS = "·▁▂▃▄▅▆▇█"
_IN_ASCII = str.maketrans("█▓▒·▁▂▃▄▅▆▇", "#=o.1234567")


def legend() -> str:
    return _drawable("█▓ jobs  ▒ outside use  ! over bookings  · free")


def progress(fraction: float, width: int) -> str:
    done = int(fraction * width)
    return _drawable(f"{'█' * done}{'·' * (width - done)} {format_percent(fraction):>4}")


def vram(parts: Sequence[Slice], width: int) -> Text:
    total = sum(part.vram_mb for part in parts)
    job_looks = itertools.cycle(_JOB_LOOKS)
    bar = Text()
    for part, end_mb in zip(parts, itertools.accumulate(p.vram_mb for p in parts), strict=True):
        mark, style = _LOOKS.get(part.kind) or next(job_looks)
        bar.append(_drawable(mark) * (round(width * end_mb / total) - len(bar)), style)
    return bar


def level(parts: Sequence[Slice]) -> str:
    """Returns one character whose height shows how full a card is."""
    taken = sum(part.vram_mb for part in parts if part.kind != "free")
    steps = math.ceil(taken * (len(_LEVELS) - 1) / sum(part.vram_mb for part in parts))
    return _drawable(_LEVELS[steps])


def _drawable(text: str) -> str:
    # Rich replaces sys.stdout while it draws, so the original stream is checked.
    encoding = sys.__stdout__.encoding if sys.__stdout__ else ""
    return text if "utf" in encoding.lower() else text.translate(_IN_ASCII)
