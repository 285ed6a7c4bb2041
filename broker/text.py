"""Formats text for messages, and escapes users' text so that it is safe to show."""

import itertools
import re
from collections.abc import Iterable


def printable(text: str, limit: int | None = None) -> str:
    """Returns one line of at most `limit` characters, with unprintable characters escaped."""
    if limit is not None:
        text = text[: limit + 1]
    if not text.isprintable():
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    if limit is not None and len(text) > limit:
        return text[: limit - 1] + "…"
    return text


def quoted(value: object) -> str:
    """Returns the value in quotes, shortened and escaped for an error message."""
    return f"'{printable(str(value), 80)}'"


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def summary(error: BaseException) -> str:
    """Describes an unexpected exception in one line, for a job's reason."""
    return printable(" ".join(f"{type(error).__name__}: {error}".split()), 300)


def id_ranges(ids: Iterable[int], limit: int | None = 100) -> str:
    """Formats ids as ranges, like `3,5-8`."""
    runs = itertools.groupby(enumerate(sorted(ids)), key=lambda pair: pair[1] - pair[0])
    spans = ([id for _, id in run] for _, run in runs)
    return printable(",".join(f"{s[0]}-{s[-1]}" if s[1:] else str(s[0]) for s in spans), limit)


def without_password(url: str) -> str:
    """Also leaves out a certificate, which is no secret but would fill many lines."""
    bare = re.sub(r"//.*@", "//***@", url)
    return re.sub(r"(?<=[?&])(\w*password|ssl_ca_data)=[^&]*", r"\1=***", bare)
