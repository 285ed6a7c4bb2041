"""Durations, times, sizes and lists of hosts, as Slurm writes and reads them."""

import contextlib
import itertools
import math
import re
from collections.abc import Mapping
from datetime import datetime, timedelta

from vramq.broker.errors import InputError
from vramq.broker.text import quoted
from vramq.slurm.flags import invalid

_DURATION = re.compile(r"(?:([0-9]{1,5})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})")
_SIZE = re.compile(r"([0-9]{1,12})(?:([KMGT])(?:I?B)?)?")
_MIB_PER = {"K": 1 / 1024, "M": 1, "G": 1 << 10, "T": 1 << 20}
_SECONDS_PER = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}
_FROM_NOW = re.compile(rf"now(?:([+-][0-9]{{1,8}})\s*(?:({'|'.join(_SECONDS_PER)})s?)?)?")
_CLOCK = re.compile(r"([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}))?\s*(am|pm)?")
_NAMED_CLOCKS = {"midnight": "00:00", "noon": "12:00", "fika": "15:00", "teatime": "16:00"}
_DATES = ("%Y-%m-%d", "%m/%d", "%m.%d", "%m%d", "%m/%d/%y", "%m.%d.%y", "%m%d%y")
_MOST_HOSTS = 65536
# A login would give a job the first of these. The rest let it find its queue, cards and peers.
_ALWAYS = re.compile(
    r"HOME|USER|LOGNAME|SHELL|PATH|LANG|VRAMQ_.*|XDG_(CONFIG|STATE|DATA)_HOME|CUDA_DEVICE_ORDER"
    r"|MASTER_(ADDR|PORT)"
)


def parse_limit(text: str) -> int | None:
    """Returns the seconds of a --time, rounded up to minutes, or None if it is unlimited."""
    if text.lower() in ("infinite", "unlimited", "-1"):
        return None
    match = _DURATION.fullmatch(f"{text}0" if text.endswith("-") else text)
    if not match:
        raise invalid("time", text, "Write minutes, H:M:S or D-H:M:S.")
    parts = [*map(int, match[2].split(":"))]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = 86400 * int(match[1] or 0) + sum(n * s for n, s in zip(parts, units, strict=False))
    return 60 * math.ceil(seconds / 60) or None


def parse_memory(name: str, text: str) -> int:
    match = _SIZE.fullmatch(text.upper())
    if not match:
        raise invalid(name, text, "Write a whole number with a unit, like 1500M or 2G.")
    return math.ceil(int(match[1]) * _MIB_PER[match[2] or "M"])


def parse_time(name: str, given: str, now: datetime, *, is_ahead: bool) -> datetime:
    """Returns a local time. If `is_ahead`, a time of day that has passed means tomorrow's."""
    text = _NAMED_CLOCKS.get(given.lower(), given.lower())
    midnight = now.replace(hour=0, minute=0, second=0, microsecond=0)
    if text in ("today", "tomorrow"):
        return midnight + timedelta(days=text == "tomorrow")
    if (offset := _FROM_NOW.fullmatch(text)) and abs(
        seconds := int(offset[1] or 0) * _SECONDS_PER[offset[2] or "second"]
    ) < 1e9:
        return now + timedelta(seconds=seconds)
    if (clock := _CLOCK.fullmatch(text)) and int(clock[1]) < 24 and int(clock[2]) < 60:
        hour = int(clock[1]) % 12 + 12 * (clock[4] == "pm") if clock[4] else int(clock[1])
        when = midnight + timedelta(hours=hour, minutes=int(clock[2]), seconds=int(clock[3] or 0))
        return when + timedelta(days=is_ahead and when < now)
    for form in _DATES:
        for clock_form in ("", "t%H:%M", "t%H:%M:%S", "-%H:%M", "-%H:%M:%S"):
            with contextlib.suppress(ValueError):
                if "%y" in form.lower():
                    return datetime.strptime(text, form + clock_form)
                return datetime.strptime(f"{now.year} {text}", f"%Y {form}{clock_form}")
    raise invalid(name, given, "Write it like 16:00, now+2hours or 2030-01-31T18:00.")


def parse_hosts(text: str) -> list[str]:
    """Expands a list like `gpu[08-10],login`."""
    names: list[str] = []
    for entry in re.findall(r"(?:[^\s,\[]|\[[^\]]*\]?)+", text):
        # The parts at odd positions were in brackets.
        parts = re.split(r"\[([^\]]*)\]", entry)
        choices = [_numbers(p) if at % 2 else [p] for at, p in enumerate(parts)]
        if not all(choices) or re.search(r"[\[\]]", "".join(parts)):
            raise InputError(f"{quoted(text)} is not a list of hosts. Write it like gpu[01-04].")
        if len(names) + math.prod(map(len, choices)) > _MOST_HOSTS:
            raise InputError(f"{quoted(text)} has over {_MOST_HOSTS:,} hosts. Name fewer.")
        names += map("".join, itertools.product(*choices))
    return names


def _numbers(ranges: str) -> list[str]:
    """Returns the numbers of `08-10,12` with their zeros, or none if the text is wrong."""
    found: list[str] = []
    for span in ranges.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", span)
        numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else ()
        if not (match and numbers):
            return []
        found += (f"{n:0{len(match[1])}}" for n in numbers[: _MOST_HOSTS + 1 - len(found)])
    return found


def format_duration(seconds: float | None, *, is_short: bool = False) -> str:
    """Writes `00:45:00`, or as squeue does `45:00`. None is unlimited."""
    if seconds is None:
        return "UNLIMITED"
    minutes, second = divmod(max(0, int(seconds)), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}-{hour:02}:{minute:02}:{second:02}"
    if not is_short:
        return f"{hour:02}:{minute:02}:{second:02}"
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"


def format_memory(mib: int) -> str:
    unit = next(unit for unit in "TGM" if mib % _MIB_PER[unit] == 0)
    return f"{mib // _MIB_PER[unit]}{unit}" if mib else "0"


def split_exports(text: str, env: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the variables that are passed on, and those that the flag sets itself."""
    names, added = set(), {}
    for item in re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", text):
        name, has_value, value = item.partition("=")
        if not name:
            raise invalid("export", text, "Write it like ALL,NAME=VALUE.")
        if has_value:
            added[name] = re.sub(r"""^(["'])(.*)\1$""", r"\2", value, flags=re.DOTALL)
        else:
            names.add(name)
    is_all = "ALL" in map(str.upper, names)
    return {n: v for n, v in env.items() if is_all or n in names or _ALWAYS.fullmatch(n)}, added
