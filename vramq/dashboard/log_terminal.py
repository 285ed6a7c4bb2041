"""Turns a log's bytes into the rows that a terminal would show, in colours that can be read."""

import codecs
import functools
import itertools
import re
from collections.abc import Mapping
from typing import NamedTuple

import pyte
from pyte.screens import Char

# A program can redraw the last rows. The page wraps long lines itself, so the screen is wide.
_ROWS, _COLUMNS = 40, 1000
# pyte raises errors on some escape codes, and hides all text after others. It gets only these:
# colours, moves of the cursor, and erasing.
_KEPT = r"\x1b\[(?:[0-9;]{0,60}m|[0-9]{0,4}[A-G]|[0-2]?[JK]|[0-9]{0,4}(?:;[0-9]{0,4})?H)"
_DROPPED = re.compile(
    rf"(?!{_KEPT})\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[ -/]*[0-~])?"
    r"|[\x00-\x07\x0e-\x1a\x1c-\x1f\x7f-\x9f]"
)
_UNFINISHED = re.compile(r"\x1b(?:\[[0-?]{0,60}|\][^\x07\x1b\n]{0,500})?\Z")
_COLOURS = {
    "black": "6e7681",
    "red": "ff7b72",
    "green": "3fb950",
    "brown": "e3b341",
    "blue": "58a6ff",
    "magenta": "d2a8ff",
    "cyan": "56d4dd",
    "white": "e6edf3",
}
# The style sheet gives the log this ground, and white text.
_BACKGROUND = "0d1117"
# WCAG asks this of small text.
_LEAST_CONTRAST = 4.5
_BLEND_STEPS = 20
_TAB = 8
# This cell ends a row whose line goes on in the next. So it scrolls and is erased with the row.
_WRAP = Char("")


class Line(NamedTuple):
    pieces: list[tuple[str, str]]
    """Pieces of text, each with its CSS."""
    wraps: bool = False
    """Whether the next row goes on with the same line of the log."""


class _Screen(pyte.Screen):
    def __init__(self) -> None:
        super().__init__(_COLUMNS, _ROWS)
        self.set_mode(pyte.modes.LNM)
        self.scrolled_off: list[Line] = []
        self._is_drawing = False

    def linefeed(self) -> None:
        if self._is_drawing:
            self.buffer[self.cursor.y][_COLUMNS] = _WRAP
        super().linefeed()

    def tab(self) -> None:
        # At the end of a row, pyte would step back, and the next character would replace the last.
        if self.cursor.x == _COLUMNS:
            self.draw(" ")
        self.cursor.x += _TAB - self.cursor.x % _TAB

    def index(self) -> None:
        if self.cursor.y == self.lines - 1:
            self.scrolled_off.append(_line(self.buffer[0]))
        super().index()

    def draw(self, data: str) -> None:
        self._is_drawing = True
        # pyte drops the rest of its text at a character that has no width, as many emoji have.
        for piece in [data] if data.isascii() else data:
            super().draw(piece)
        self._is_drawing = False

    def erase_in_display(self, how: int = 0, *_: object, **__: object) -> None:
        # What a program clears off the screen stays in the log, as in a terminal's scrollback.
        if how == 2:
            last = max((y for y in range(_ROWS) if _line(self.buffer[y]).pieces), default=-1)
            self.scrolled_off += [_line(self.buffer[y]) for y in range(last + 1)]
        for y in range(_ROWS):
            if how == 2 or (y > self.cursor.y if how == 0 else y < self.cursor.y):
                self.buffer[y].clear()
        self.erase_in_line(how)

    def erase_in_line(self, how: int = 0, private: bool = False) -> None:
        # pyte would write a space into each of the many columns.
        row, x = self.buffer[self.cursor.y], self.cursor.x
        for column in [*row]:
            if how == 2 or (column >= x if how == 0 else column <= x):
                del row[column]


class Terminal:
    def __init__(self) -> None:
        self._screen = _Screen()
        self._stream = pyte.Stream(self._screen)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unfinished = ""

    def feed(self, data: bytes) -> list[Line]:
        """Returns the lines that scroll off the screen, which nothing can change any more."""
        text = self._unfinished + self._decoder.decode(data)
        match = _UNFINISHED.search(text)
        end = match.start() if match else len(text)
        self._unfinished = text[end:]
        self._stream.feed(_DROPPED.sub("", text[:end]))
        lines, self._screen.scrolled_off = self._screen.scrolled_off, []
        return lines

    def break_off(self) -> None:
        """Notes that the cursor's line goes on in bytes that another terminal has drawn."""
        cursor = self._screen.cursor
        if row := self._screen.buffer[cursor.y]:
            row[max(cursor.x, max(row) + 1)] = _WRAP

    def screen(self) -> list[Line]:
        """Returns the rows of the screen, down to the cursor or the last that has text."""
        rows = [_line(self._screen.buffer[y]) for y in range(_ROWS)]
        while len(rows) > self._screen.cursor.y and not rows[-1].pieces:
            rows.pop()
        return rows

    def above_cursor(self) -> list[Line]:
        return [_line(self._screen.buffer[y]) for y in range(self._screen.cursor.y)]


def _line(row: Mapping[int, Char]) -> Line:
    cells = [row[x] for x in range(max(row, default=-1) + 1)]
    wraps = bool(cells) and cells[-1] is _WRAP
    while cells and (cells[-1] is _WRAP or (not wraps and _is_blank(cells[-1]))):
        cells.pop()
    runs = ([*run] for _, run in itertools.groupby(cells, key=lambda cell: cell[1:]))
    return Line([("".join(cell.data for cell in run), _css(run[0])) for run in runs], wraps)


def _is_blank(cell: Char) -> bool:
    return cell.data == " " and not _css(cell)


def _css(cell: Char) -> str:
    text, behind = _colour(cell.fg), _colour(cell.bg)
    if cell.reverse:
        text, behind = behind or _BACKGROUND, text or _COLOURS["white"]
    elif behind and cell.fg in ("default", "black"):
        text = max(_BACKGROUND, _COLOURS["white"], key=functools.partial(_contrast, behind))
    text = text and _readable(text, behind or _BACKGROUND)
    parts = [
        text and f"color:#{text}",
        behind and f"background:#{behind}",
        cell.bold and "font-weight:700",
        cell.italics and "font-style:italic",
        cell.underscore and "text-decoration:underline",
    ]
    return ";".join(part for part in parts if part)


def _colour(name: str) -> str | None:
    return name if re.fullmatch("[0-9a-f]{6}", name) else _COLOURS.get(name.removeprefix("bright"))


@functools.lru_cache(maxsize=4096)
def _readable(text: str, ground: str) -> str:
    """Blends a colour with as little white or black as makes it stand out from its ground."""
    # One of the two has enough contrast with any ground.
    far = max("000000", "ffffff", key=functools.partial(_contrast, ground))
    channels = [*zip(bytes.fromhex(text), bytes.fromhex(far), strict=True)]
    blends = (
        bytes(own + (goal - own) * step // _BLEND_STEPS for own, goal in channels).hex()
        for step in range(_BLEND_STEPS)
    )
    return next((each for each in blends if _contrast(each, ground) >= _LEAST_CONTRAST), far)


def _contrast(one: str, other: str) -> float:
    darker, lighter = sorted(map(_luminance, (one, other)))
    return (lighter + 0.05) / (darker + 0.05)


def _luminance(colour: str) -> float:
    """Returns the relative luminance, as WCAG defines it."""
    levels = (level / 255 for level in bytes.fromhex(colour))
    red, green, blue = (v / 12.92 if v <= 0.04045 else ((v + 0.055) / 1.055) ** 2.4 for v in levels)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue
