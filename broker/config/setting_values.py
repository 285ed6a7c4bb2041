"""Parsers for the values of settings. Each returns the value, or raises a ValueError."""

import contextlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vramq.broker.config import notify_addresses
from vramq.broker.config.options import PRESET_OPTIONS, Options
from vramq.broker.config.validation import number, printable_pairs
from vramq.broker.errors import InputError, suggestion
from vramq.broker.text import quoted
from vramq.broker.units import parse_bytes, parse_duration, parse_size

CAPS: dict[str, Callable[[Any], float]] = {
    "max_gpus_per_owner": number(0.01, 1e6),
    "max_vram_per_owner": parse_size,
}
_MOST_FAKE_GPUS = 64
API_SCHEMES = ("https://", "http+unix://")
_HTTPS_URL = re.compile(
    r"https://([\w.-]+|\[[0-9a-fA-F:.]+\])(:[0-9]{1,4}|:[1-6][0-9]{4})?/?", re.ASCII
)


def fake_sizes(text: str) -> list[int]:
    """Returns the MiB of each card in a list like `2x24G,1x80G`."""
    sizes: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(?:([1-9][0-9]{0,3})\s*[xX]\s*)?([0-9.]+[^xX]*)", part)
        if not match or (part.strip().isdecimal() and int(part) <= _MOST_FAKE_GPUS):
            raise InputError(f"{quoted(text)} is not a list of cards. Write it like 2x24G,1x80G.")
        sizes += [parse_size(match[2])] * int(match[1] or 1)
    if len(sizes) > _MOST_FAKE_GPUS:
        raise InputError(f"{quoted(text)} lists too many cards. Declare {_MOST_FAKE_GPUS} at most.")
    return sizes


def fake_gpus(value: object) -> str:
    text = string(value)
    fake_sizes(text)
    return text


def home(value: object) -> Path:
    if not str(value).isprintable():
        raise InputError(f"{quoted(value)} holds unprintable characters. Choose another folder.")
    return path(value).resolve()


def url(value: object) -> str:
    text = string(value)
    if not text.startswith(("redis://", "rediss://", "unix://", *API_SCHEMES)):
        # The message leaves out the URL, since it may hold a password.
        raise InputError(
            "it must start with redis://, rediss://, unix://, https:// or http+unix://."
        )
    if text.startswith("https://") and not _HTTPS_URL.fullmatch(text):
        raise InputError("write it like https://HOST:PORT, and put the token in VRAMQ_API_TOKEN.")
    return text


def host_name(value: object) -> str:
    text = string(value)
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", text):
        raise InputError(f"{quoted(text)} cannot name a host. Use letters, digits, '.', '_', '-'.")
    return text


def address(value: object) -> str:
    text = string(value)
    if not re.fullmatch(r"[A-Za-z0-9._:-]{1,253}", text):
        raise InputError(f"{quoted(text)} is not an address. Give this host's IP or DNS name.")
    return text


def admins(value: object) -> list[str]:
    names = [entry.strip() for entry in strings(value) if entry.strip()]
    for name in names:
        if "," in name or not name.isprintable():
            raise InputError(f'{quoted(name)} is not one name. Write it like ["ada", "@staff"].')
    return names


def notify_hosts(value: object) -> list[str]:
    hosts = [entry.strip() for entry in strings(value) if entry.strip()]
    for host in hosts:
        if not re.fullmatch(r"@[\w.-]+|([\w.-]+|\[[0-9a-fA-F:]+\])(:[0-9]+)?", host):
            raise InputError('give each as a bare host, like "hooks.slack.com" or "@example.org".')
    return hosts


def _tables(value: object, each_for: str, example: str) -> dict[str, dict[str, Any]]:
    """Reads tables from the settings file, or their JSON from a variable."""
    with contextlib.suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) else value
    if not isinstance(value, dict) or not all(isinstance(each, dict) for each in value.values()):
        raise InputError(
            f"give a table for each {each_for}, like {example}. A variable takes JSON."
        )
    return value


def presets(value: object) -> dict[str, dict[str, Any]]:
    found = _tables(value, "preset", "[presets.short]")
    for name, options in found.items():
        if not re.fullmatch(r"[\w.-]+", name):
            raise InputError(
                f"{quoted(name)} cannot be a name. Use letters, digits, '.', '_', '-'."
            )
        if unknown := sorted(options.keys() - PRESET_OPTIONS):
            fix = suggestion(unknown[0], PRESET_OPTIONS)
            raise InputError(f"a preset cannot give {quoted(unknown[0])}. {fix}")
        Options.parse(options)
    return found


def owner_caps(value: object) -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, float]] = {}
    for owner, given in _tables(value, "owner", "[owner_caps.ada]").items():
        if owner.startswith("@"):
            raise InputError(f"{quoted(owner)} is a group. Give a table for each of its members.")
        if unknown := sorted(given.keys() - CAPS):
            raise InputError(f"{quoted(unknown[0])} is not a cap. {suggestion(unknown[0], CAPS)}")
        try:
            found[owner] = {name: CAPS[name](each) for name, each in given.items()}
        except ValueError as error:
            raise InputError(f"for {quoted(owner)}, {error}") from None
    return found


def smtp_url(value: object) -> str:
    text = string(value)
    if not re.fullmatch(r"smtps?://([^\s/?#]+@)?[\w.-]+(:[0-9]{1,5})?/?", text):
        raise InputError("write it like smtp://HOST:25, or smtps://USER:PASSWORD@HOST:465.")
    notify_addresses.check_port(text)
    return text


def limit(value: object) -> float:
    seconds = parse_duration(value)
    if not seconds:
        raise InputError("a limit of zero would end each job at once. Leave it out for no limit.")
    return seconds


def turn(value: object) -> float:
    seconds = parse_duration(value)
    if not seconds:
        raise InputError("a job would yield before it has done anything. Give at least 1s.")
    return seconds


def token(value: object) -> str:
    text = string(value)
    if not re.fullmatch(r"\w+", text.strip(), re.ASCII):
        raise InputError("that is not a token. Copy the line that `vramq token create` printed.")
    return text.strip()


def log_size(value: object) -> int:
    size = parse_bytes(value)
    if size < 4 << 10:
        raise InputError(f"{quoted(value)} would not hold a traceback. Give at least 4K.")
    return size


def joined(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _split(value: object) -> object:
    """Splits a variable, which holds `K=V,K=V`, or a JSON list if a value has a comma."""
    if not isinstance(value, str):
        return value
    return json.loads(value) if value.startswith("[") else value.split(",")


def string(value: object) -> str:
    # The message leaves out the value, since it may be a password.
    if not isinstance(value, str):
        raise InputError("it must be a string. Put it in quotes.")
    return value


def strings(value: object) -> list[str]:
    items = _split(value)
    if not isinstance(items, list | tuple) or not all(isinstance(each, str) for each in items):
        raise InputError(f'{quoted(value)} is not a list of strings. Write it like ["a", "b"].')
    return list(items)


def capabilities(value: object) -> dict[str, str]:
    return printable_pairs(_split(value))


def path(value: object) -> Path:
    return Path(os.path.expanduser(value if isinstance(value, Path) else string(value))).absolute()


def keep_for(value: object) -> float:
    seconds = parse_duration(value)
    if seconds < 1:
        raise InputError("a job would be gone before its end is seen. Give at least 1s.")
    return seconds
