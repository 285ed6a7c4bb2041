"""The JSON that crosses the API. Every model, dataclass and named tuple is an object in it."""

import dataclasses
import json
from collections.abc import Mapping, Set
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from vramq.broker.errors import InputError

DEEPEST = 64

_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_SQUARE_BRACKETS = bytes.maketrans(b"{}", b"[]")


def encode(value: object) -> bytes:
    # Only the json module carries the bytes of arguments that are not UTF-8.
    text = json.dumps(_plain(value), separators=(",", ":"), default=_other).encode()
    if b"Infinity" not in text:
        return text
    # JSON has no word for infinity, but every parser reads this number as that.
    parts = _split_at_quotes(text)
    parts[::2] = [part.replace(b"Infinity", b"1e999") for part in parts[::2]]
    return b'"'.join(parts)


def decode(text: bytes) -> Any:
    """Parses a request's body, after refusing one that is nested too deeply to handle."""
    brackets = b"".join(_split_at_quotes(text)[::2]).translate(_SQUARE_BRACKETS, _ALL_BUT_BRACKETS)
    depth = 0
    while b"[]" in brackets and depth <= DEEPEST:
        brackets = brackets.replace(b"[]", b"")
        depth += 1
    if depth + brackets.count(b"[") > DEEPEST:
        raise InputError(f"The request nests more than {DEEPEST} levels deep. Flatten it.")
    try:
        return json.loads(text.decode("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"The request is not JSON in UTF-8: {error}. Correct it.") from None


def _split_at_quotes(text: bytes) -> list[bytes]:
    """Returns parts that are in turn outside and inside the strings of the JSON text."""
    return text.replace(b"\\\\", b"\\u005c").replace(b'\\"', b"\\u0022").split(b'"')


def _plain(value: Any) -> Any:
    """Turns named tuples into dicts, since the json module would write them as lists."""
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Set):
        return [_plain(item) for item in value]
    return value


def _other(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump()
    if dataclasses.is_dataclass(value):
        return {each.name: _plain(getattr(value, each.name)) for each in dataclasses.fields(value)}
    return to_jsonable_python(value)
