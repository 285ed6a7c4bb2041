"""Keeps users' text harmless wherever it is shown."""


def printable(text: str, limit: int | None = None) -> str:
    """One line with control characters and stray bytes spelled out, cut to `limit`."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    if limit is not None and len(text) > limit:
        return text[: limit - 1] + "…"
    return text


def quoted(value: object) -> str:
    """A value as an error message repeats it."""
    return f"'{printable(str(value), 80)}'"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
