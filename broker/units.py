"""Sizes, durations and moments, as people write and read them."""

import math
import re
from datetime import datetime, timedelta, timezone

from vramq.broker.errors import InputError
from vramq.broker.text import quoted

GIB = 1024
"""Sizes are kept in MiB."""
Timeout = float | str | timedelta | None
"""A number of seconds, or a duration."""

_NUMBER = r"[0-9]{1,12}(?:\.[0-9]+)?|\.[0-9]+"
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgt])(?:i?b|i)?)?", re.IGNORECASE)
_MIB_PER = {"k": 1 / 1024, "m": 1, "g": GIB, "t": GIB * GIB}
_SMALLEST_BARE_SIZE = 256
_LARGEST_SIZE = 1024 * GIB * GIB

_SECONDS_PER = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}
_UNIT = r"w(?:eeks?)?|d(?:ays?)?|h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?"
_TERM = re.compile(rf"({_NUMBER})\s*({_UNIT})\s*")
_CLOCK = re.compile(r"(?:([0-9]{1,5})-)?([0-9]{1,6}):([0-5][0-9]):([0-5][0-9])")
_LONGEST_DURATION = 3650 * 86400


def parse_size(value: object) -> int:
    """Returns MiB, rounded up, from `8G`, `7.5 GiB`, `512M` or a bare number of MiB."""
    return math.ceil(_mebibytes(value))


def parse_bytes(value: object) -> int:
    """Parses a size as `parse_size` does, but returns bytes, for sizes under 1 MiB."""
    return math.ceil(_mebibytes(value) * 2**20)


def _mebibytes(value: object) -> float:
    match = _SIZE.fullmatch(str(value).strip())
    if not match:
        raise InputError(f"{quoted(value)} is not a size. Write it like 8G, 7.5G or 512M.")
    number, unit = float(match[1]), match[2]
    if number == 0:
        raise InputError(f"{quoted(value)} is zero. Give a size above zero, like 8G.")
    if unit is None and number < _SMALLEST_BARE_SIZE:
        raise InputError(f"{quoted(value)} is ambiguous. Add a unit: {match[1]}G or {match[1]}M.")
    size = number * _MIB_PER[(unit or "m").lower()]
    if size > _LARGEST_SIZE:
        raise InputError(f"{quoted(value)} is over 1024T. A bare number is MiB; write it like 8G.")
    return size


def parse_duration(value: object) -> float:
    """Returns seconds from `90s`, `1h30m`, `01:30:00`, `2-00:00:00` or a timedelta."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else _parse_seconds(str(value))
    if not 0 <= seconds <= _LONGEST_DURATION:
        raise InputError(f"{quoted(value)} is out of range. Give a duration from 0s to 3650d.")
    return seconds


def timeout_seconds(timeout: Timeout) -> float | None:
    if timeout is None or isinstance(timeout, int | float):
        return timeout
    return parse_duration(timeout)


def _parse_seconds(written: str) -> float:
    text = written.strip().lower()
    if re.fullmatch(_NUMBER, text):
        raise InputError(f"{quoted(text)} is ambiguous. Add a unit: {text}s, {text}m or {text}h.")
    if clock := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    if not text or _TERM.sub("", text):
        raise InputError(
            f"{quoted(written)} is not a duration. Write it like 90s, 1h30m, 2d or 01:30:00."
        )
    return sum(float(number) * _SECONDS_PER[unit[0]] for number, unit in _TERM.findall(text))


def parse_moment(value: object) -> datetime | timedelta:
    """Returns a time (local unless it names a zone), or a delay to add to the broker's clock."""
    if isinstance(value, datetime):
        return _local(value)
    text = str(value).strip()
    if text.lower() == "now":
        return timedelta()
    if isinstance(value, timedelta):
        return timedelta(seconds=parse_duration(value))
    if re.fullmatch(r"[0-9]{1,2}(:[0-9]{2}){1,2}", text):
        raise InputError(f"{quoted(text)} is ambiguous. Add the date, or give a delay like 2h.")
    # This is imported late, since the programs beside a job load this module without any library.
    from dateutil.parser import isoparse

    try:
        if not re.match(r"[0-9]{4}-[0-9]{2}-", text):
            return timedelta(seconds=parse_duration(text.removeprefix("now").removeprefix("+")))
        if re.search(r"(?<![0-9.,])[0-9](?![0-9])", text):
            raise ValueError("A part with one digit may have been cut short.")
        # `date` and `git log` put a space before the offset.
        when = isoparse(re.sub(" (?=[-+Z])", "", text))
    except (ValueError, OverflowError):
        raise InputError(
            f"{quoted(text)} is not a time. Give a delay like 2h, or a date like 2030-01-31T18:00."
        ) from None
    return _local(when)


def _local(when: datetime) -> datetime:
    try:
        if when.tzinfo is None and when.year == datetime.max.year:
            # From Python 3.12 on, astimezone() looks a day ahead, which on 9999-12-31 fails.
            when = when.replace(tzinfo=when.replace(year=9995, day=1).astimezone().tzinfo)
        # The store returns times in UTC, so the time must be in range there too.
        return when.astimezone(timezone.utc).astimezone()
    except (ValueError, OverflowError):
        raise InputError(f"{quoted(when)} is out of range. Give a date nearer to today.") from None


def format_size(mib: int) -> str:
    return f"{mib} MiB" if 0 < mib < GIB else f"{mib / GIB:.1f} GiB"


def format_bytes(size: int) -> str:
    return f"{math.ceil(size / 1024)} KiB" if size < 2**20 else format_size(round(size / 2**20))


def format_duration(seconds: float) -> str:
    """Formats a duration in its two largest units, like `45s`, `3m05s` or `2d04h`."""
    if seconds < 60:
        return f"{round(seconds, 1):g}s"
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s"


def format_percent(fraction: float) -> str:
    """Formats a fraction, rounded down so that 100% means done."""
    return f"{int(round(fraction * 100, 6))}%"
