"""Builds tables for a terminal, with rich. That is slow to import, so a pipe does without it."""

import itertools
import math
import os
import sys
from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vramq.broker.text import printable
from vramq.broker.units import format_percent
from vramq.views.overview import Slice

_COLOURS = {
    "running": "cyan",
    "complete": "green",
    "active": "green",
    "failed": "red",
    "timed_out": "red",
    "offline": "red",
    "stopping": "yellow",
    "degraded": "yellow",
    "cancelled": "dim",
}
_NAME_COLUMNS = ("NAME", "OWNER", "WHERE", "GPU", "HOST", "MODEL")
_NARROWEST_NAME = 6
_LAST_COLUMN = 14
_LOOKS = {"excess": ("!", "red"), "outside": ("▒", "yellow"), "free": ("·", "dim")}
_JOB_LOOKS = (("█", "cyan"), ("▓", "blue"))
_LEVELS = "·▁▂▃▄▅▆▇█"
_IN_ASCII = str.maketrans("█▓▒·▁▂▃▄▅▆▇", "#=o.1234567")


def console(*, stderr: bool = False) -> Console:
    """Returns a console. Under NO_COLOR it has no styles, as rich would still use bold and dim."""
    plain = bool(os.environ.get("NO_COLOR"))
    return Console(stderr=stderr, highlight=False, color_system=None if plain else "auto")


def table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], caption: str, width: int
) -> Table:
    """Builds a table for a terminal. Names are cut to fit, and the last column takes the rest."""
    lines = [[v if isinstance(v, Text) else _cell(v) for v in row] for row in rows]
    columns = zip(headers, *lines, strict=True)
    widths = [max(cell_len(str(cell)) for cell in column) for column in columns]
    last = min(widths.pop(), _LAST_COLUMN)
    names = [position for position, header in enumerate(headers) if header in _NAME_COLUMNS]
    while names and sum(widths) + len(widths) + last > width:
        widest = max(names, key=widths.__getitem__)
        if widths[widest] <= _NARROWEST_NAME:
            break
        widths[widest] -= 1
    widths.append(max(1, width - sum(widths) - len(widths)))

    result = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), caption_justify="left")
    for header, size in zip(headers, widths, strict=True):
        result.add_column(header, no_wrap=True, width=size)
    for line in lines:
        result.add_row(*map(_text, headers, line, widths))
    result.caption = Text(caption, "dim") if caption else None
    return result


def _text(header: str, cell: str | Text, width: int) -> Text:
    if isinstance(cell, Text):
        return cell
    # A location is cut at the front, because its end tells it apart from the others.
    if header in ("WHERE", "GPU", "HOST") and len(cell) > width:
        cell = "…" + cell[1 - width :]
    return Text(cell, _COLOURS.get(cell, "") if header in ("STATE", "STATUS") else "")


def _cell(value: object) -> str:
    return "-" if value is None else printable(str(value))


def vram_legend() -> str:
    return _drawable("█▓ jobs  ▒ outside use  ! over bookings  · free")


def progress_bar(fraction: float, width: int) -> str:
    done = int(fraction * width)
    return _drawable(f"{'█' * done}{'·' * (width - done)} {format_percent(fraction):>4}")


def vram_bar(parts: Sequence[Slice], width: int) -> Text:
    total = sum(part.vram_mb for part in parts)
    job_looks = itertools.cycle(_JOB_LOOKS)
    bar = Text()
    for part, end_mb in zip(parts, itertools.accumulate(p.vram_mb for p in parts), strict=True):
        mark, style = _LOOKS.get(part.kind) or next(job_looks)
        bar.append(_drawable(mark) * (round(width * end_mb / total) - len(bar)), style)
    return bar


def level_bar(parts: Sequence[Slice]) -> str:
    """Returns one character whose height shows how full a card is."""
    taken = sum(part.vram_mb for part in parts if part.kind != "free")
    steps = math.ceil(taken * (len(_LEVELS) - 1) / sum(part.vram_mb for part in parts))
    return _drawable(_LEVELS[steps])


def _drawable(text: str) -> str:
    # Rich replaces sys.stdout while it draws, so the original stream is checked.
    encoding = sys.__stdout__.encoding if sys.__stdout__ else ""
    return text if "utf" in encoding.lower() else text.translate(_IN_ASCII)
