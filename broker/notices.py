"""Reads --signal, which gives a job notice of a planned stop."""

import signal
from typing import Literal, NamedTuple

from vramq.broker.errors import InputError
from vramq.broker.text import quoted
from vramq.broker.units import parse_duration

_NAMES = ("USR1", "USR2", "TERM", "INT", "HUP", "QUIT", "ALRM", "URG", "XCPU", "CONT", "WINCH")
_DEFAULT_LEAD_S = 60
# A more urgent job waits for as long as the notice lasts.
_LONGEST_LEAD_S = 86400

Recipient = Literal["script", "tasks", "both"]
"""Who in a job gets a signal. With `both`, or by default, all that handle it get it."""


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


def parse(value: object) -> Notice:
    name, has_lead, lead = (part.strip() for part in str(value).partition("@"))
    number = parse_signal(name)
    lead_s = parse_duration(lead) if has_lead else _DEFAULT_LEAD_S
    if not 1 <= lead_s <= _LONGEST_LEAD_S:
        raise InputError(f"{quoted(lead)} is not a useful notice. Give between 1s and 1d.")
    return Notice(number, lead_s)


def normalised(value: object) -> str:
    """Returns the form that is stored, such as USR1@120s, from which Lua reads the seconds."""
    number, lead_s = parse(value)
    return f"{number.name.removeprefix('SIG')}@{round(lead_s, 3):.8g}s"
