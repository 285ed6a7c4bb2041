"""Parsers for the values that users type. Each returns the value, or raises InputError."""

import ipaddress
import os
import re
import signal
import socket
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from vramq.broker.errors import InputError, suggestion
from vramq.broker.text import quoted
from vramq.broker.units import parse_duration

_LONGEST_LABEL = 200
_YES = ("true", "t", "yes", "y", "on", "1", "1.0")
_NO = ("false", "f", "no", "n", "off", "0", "0.0")
_NAMES = ("USR1", "USR2", "TERM", "INT", "HUP", "QUIT", "ALRM", "URG", "XCPU", "CONT", "WINCH")
_DEFAULT_LEAD_S = 60
# A more urgent job waits for as long as the notice lasts.
_LONGEST_LEAD_S = 86400

Recipient = Literal["script", "tasks", "both"]
"""Who in a job gets a signal. With `both`, or by default, all that handle it get it."""


def whole_number(lowest: int, highest: int, hint: str = "") -> Callable[[object], int]:
    def parse(value: object) -> int:
        # pandas writes 4.0 in a column with gaps.
        text = re.sub(r"\.0+$", "", str(value).strip())
        if not re.fullmatch(r"[0-9]{1,12}", text) or not lowest <= int(text) <= highest:
            raise InputError(
                f"{quoted(value)} is not allowed. "
                f"Give a whole number from {lowest} to {highest}{hint}."
            )
        return int(text)

    return parse


def number(lowest: float, highest: float) -> Callable[[object], float]:
    def parse(value: object) -> float:
        try:
            if lowest <= float(str(value)) <= highest:
                return float(str(value))
        except ValueError:
            pass
        raise InputError(
            f"{quoted(value)} is not allowed. Give a number from {lowest:g} to {highest:g}."
        )

    return parse


def one_of(*choices: str) -> Callable[[object], object]:
    def parse(value: object) -> object:
        if value not in choices:
            raise InputError(f"{quoted(value)} is unknown. {suggestion(str(value), choices)}")
        return value

    return parse


def yes_or_no(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _YES + _NO:
        raise InputError(f"{quoted(value)} is not allowed. Give true or false.")
    return word in _YES


def text(value: object) -> str:
    if not isinstance(value, str | bytes):
        raise InputError(f"{quoted(value)} is not allowed. Give one string.")
    return os.fsdecode(value)


def label(value: object) -> str:
    text = str(value)
    if not text.strip() or not text.isprintable() or len(text) > _LONGEST_LABEL:
        raise InputError(
            f"{quoted(text)} cannot be a label. Use 1 to {_LONGEST_LABEL} printable characters."
        )
    return text


def pairs(value: object) -> dict[str, str]:
    """Accepts a mapping, one `K=V`, or a list of those."""
    if isinstance(value, Mapping):
        return {str(key): _pair_value(item) for key, item in value.items()}
    found = {}
    for item in value if isinstance(value, list | tuple) else [value]:
        key, equals, text = str(item).partition("=")
        if not key or not equals:
            raise InputError(f"{quoted(item)} is not a pair. Write it as KEY=VALUE.")
        found[key] = text
    return found


def printable_pairs(value: object) -> dict[str, str]:
    found = pairs(value)
    for pair in map("=".join, found.items()):
        if not pair.isprintable():
            raise InputError(f"{quoted(pair)} holds unprintable characters. Leave them out.")
    return found


def parse_address(text: str, setting: str = "listen") -> tuple[str, int]:
    """Returns the IP address and port that a setting such as `--listen` names."""
    match = re.fullmatch(r"\[?([^\[\]]+?)\]?:([0-9]{1,5})", text)
    if not match or not 0 < int(match[2]) < 65536:
        raise InputError(
            f"{setting}: {quoted(text)} is not HOST:PORT. Write it like 10.0.0.5:6380."
        )
    try:
        return str(ipaddress.ip_address(match[1])), int(match[2])
    except ValueError:
        pass
    try:
        return socket.gethostbyname(match[1]), int(match[2])
    except (OSError, UnicodeError):
        raise InputError(
            f"{setting}: {quoted(match[1])} is not a known host name. Give an address of this host."
        ) from None


def _pair_value(value: object) -> str:
    if not isinstance(value, str | int | float | os.PathLike):
        raise InputError(f"{quoted(value)} cannot be a value. Give text or a number.")
    # TOML's `true` must equal the `true` typed after --require.
    return str(value).lower() if isinstance(value, bool) else str(value)


class Notice(NamedTuple):
    signal: signal.Signals
    lead_s: float


def parse_signal(name: str) -> signal.Signals:
    allowed = {short: signal.Signals[f"SIG{short}"] for short in _NAMES}
    allowed |= {str(number.value): number for number in allowed.values()}
    if not (number := allowed.get(name.upper().removeprefix("SIG"))):
        raise InputError(
            f"{quoted(name)} is not a signal that vramq sends to jobs. "
            f"Use one of {', '.join(_NAMES)}."
        )
    return number


def parse_notice(value: object) -> Notice:
    name, has_lead, lead = (part.strip() for part in str(value).partition("@"))
    number = parse_signal(name)
    lead_s = parse_duration(lead) if has_lead else _DEFAULT_LEAD_S
    if not 1 <= lead_s <= _LONGEST_LEAD_S:
        raise InputError(f"{quoted(lead)} is not a useful notice. Give between 1s and 1d.")
    return Notice(number, lead_s)


def normalised_notice(value: object) -> str:
    """Returns the form that is stored, such as USR1@120s, from which Lua reads the seconds."""
    number, lead_s = parse_notice(value)
    return f"{number.name.removeprefix('SIG')}@{round(lead_s, 3):.8g}s"
