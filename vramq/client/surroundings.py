"""What a job takes from the caller's machine. `submit` needs it at once, so it imports little."""

import functools
import json
import os
import re
from collections.abc import Container, Mapping
from typing import Any

from vramq.broker import limits
from vramq.broker.errors import InputError
from vramq.broker.options import Options
from vramq.broker.text import quoted
from vramq.client import command_lines
from vramq.client.command_lines import LONGEST_ARGUMENT, in_shell, portable

_LARGEST_ENVIRONMENT = 1 << 20


class Surroundings:
    """Reads the caller's folder, environment and limits, each only once."""

    def __init__(self, *, is_local: bool = True, passes_on: Container[str] | None = None) -> None:
        self._is_local = is_local
        self._passes_on = passes_on
        self._check_program = functools.cache(command_lines.check_program)

    def command(self, command: object, options: Options) -> list[str]:
        """Returns the words that the job will run, after checking them."""
        words = command_lines.as_words(command)
        if options.shell:
            if len(words) > 1 and any(re.search(r"""[\s'"]|^$""", word) for word in words):
                raise InputError("--shell takes one string. Put quotes around the whole command.")
            words = in_shell(" ".join(words))
        elif self._is_local:
            on_our_path = not (options.force or options.no_env or "PATH" in options.env)
            self._check_program(words[0], self.folder(options), on_our_path)
        elif not words[0].startswith(("/", "./")):
            command_lines.check_is_name(words[0])
        command_lines.check_size(words)
        return [*map(portable, words)]

    def spec_fields(self, options: Options) -> dict[str, Any]:
        """Returns the fields of the job's Spec, apart from its command and its root."""
        auto = options.vram == "auto"
        return options.values_for("spec") | {
            "cwd": portable(self.folder(options)),
            "env": checked_variables(options.env, self.environment(options)),
            "prepare": in_shell(portable(options.prepare)) if options.prepare else None,
            "umask": self._umask,
            "limits": self._limits,
            "threads": options.threads,
            "retry_oom": auto if options.retry_oom is None else options.retry_oom,
            "spare_vram": auto,
        }

    def folder(self, options: Options) -> str:
        return options.cwd or self._cwd

    def environment(self, options: Options) -> str | None:
        return None if options.no_env else self._environment

    @functools.cached_property
    def _cwd(self) -> str:
        try:
            return os.getcwd()
        except FileNotFoundError:
            raise InputError("The current folder is gone. Change to one, or give --cwd.") from None

    @functools.cached_property
    def _environment(self) -> str:
        # os.environb.items() would take a tenth of the time of a whole submission.
        pairs = tuple(os.environb._data.items())  # type: ignore[attr-defined]
        if self._passes_on is not None:
            pairs = tuple(pair for pair in pairs if os.fsdecode(pair[0]) in self._passes_on)
        return _as_json(pairs)

    @functools.cached_property
    def _limits(self) -> dict[str, int]:
        return limits.current()

    @functools.cached_property
    def _umask(self) -> int:
        # os.umask() can read the mask only by setting it, which other threads would notice.
        with open("/proc/self/status", "rb", buffering=0) as status:
            found = re.search(rb"Umask:\s*(\d+)", status.read(512))
        return int(found[1], 8) if found else 0o022


def _is_login(name: bytes, value: bytes) -> bool:
    """Tells whether a variable is part of a login over TLS, which must not reach the store."""
    return name == b"VRAMQ_API_TOKEN" or (name == b"VRAMQ_URL" and value.startswith(b"https://"))


@functools.lru_cache(maxsize=1)
def _as_json(environment: tuple[tuple[bytes, bytes], ...]) -> str:
    kept = (pair for pair in environment if not _is_login(*pair))
    pairs = ([part.decode(errors="surrogateescape") for part in pair] for pair in kept)
    return json.dumps({name: value for name, value in pairs if name}, sort_keys=True)


def checked_variables(given: Mapping[str, str], environment: str | None) -> dict[str, str]:
    if len(environment or "") + sum(map(len, given.values())) > _LARGEST_ENVIRONMENT:
        raise InputError("The environment is over 1 MiB. Trim it, or use --no-env and --env.")
    for name, value in given.items():
        if len(f"{name}={value}".encode(errors="replace")) > LONGEST_ARGUMENT:
            raise InputError(f"env: {quoted(name)} is over 128 KiB. Put the data in a file.")
    return {portable(name): portable(value) for name, value in given.items()}
