"""What `up` was asked to run, kept for the keeper and for the next start."""

import contextlib
import hashlib
import ipaddress
import json
import os
import re
import socket
from collections.abc import Callable
from typing import Any

from typing_extensions import Self

from vramq.broker.errors import InputError
from vramq.broker.home import Home, write_atomically
from vramq.broker.settings import Settings, settings_files
from vramq.broker.specs import Model
from vramq.broker.text import quoted

_FILES = ("layout.json", "layout.copy.json")
DAEMON_VARIABLES = frozenset(
    {f"VRAMQ_{key.upper()}" for key in Settings.model_fields.keys() - {"url", "home"}}
    | {"CUDA_VISIBLE_DEVICES"}
)


def daemon_variables() -> dict[str, str]:
    """What the caller's environment says to daemons."""
    # A job's pinning is not meant for a stack that it starts.
    names = DAEMON_VARIABLES - ({"CUDA_VISIBLE_DEVICES"} if "VRAMQ_TOKEN" in os.environ else set())
    return {name: os.environ[name] for name in sorted(names) if name in os.environ}


class StackOptions(Model):
    worker: bool = True
    flower: bool = True
    listen: str | None = None
    flags: dict[str, Any] = {}
    """The settings that were given as flags."""

    variables: dict[str, str] = {}
    files: str = ""
    """A digest of the settings files, which the daemons read themselves."""
    appendfsync: str = "always"
    url: str | None = None
    """A supplied Redis."""
    name: str = ""
    """The name under which the agent registers."""

    @classmethod
    def saved(cls, home: Home) -> Self | None:
        for name in _FILES:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
                return cls.loads((home.path / "daemons" / name).read_text())
        return None

    @classmethod
    def repair(cls, home: Home, say: Callable[[str], None]) -> None:
        """Says so if the file is damaged, and restores it from its copy if there is one."""
        path = home.path / "daemons" / _FILES[0]
        try:
            cls.loads(path.read_text())
        except FileNotFoundError:
            path.with_name(_FILES[1]).unlink(missing_ok=True)
        except ValueError:
            if options := cls.saved(home):
                options.save(home)
                say(f"{path} was damaged, and has been restored from its copy.")
            else:
                path.unlink()
                say(f"{path} was damaged, and the options of `up` are lost. Give them again.")

    def save(self, home: Home) -> None:
        for name in _FILES:
            write_atomically(home.folder("daemons") / name, self.dumps())

    def after(self, earlier: "StackOptions", settings: Settings, *, running: bool) -> Self:
        """These options on top of the earlier ones, in the caller's surroundings.

        Flags and --listen last until they are reset, so that adding one option drops no other.
        Variables and left-out roles last while the stack runs.
        """
        flags = earlier.flags | self.flags
        variables = (earlier.variables if running else {}) | daemon_variables()
        roles_from = earlier if running and self == StackOptions() else self
        texts = [path.read_bytes() for path in settings_files() if path.is_file()]
        return self.model_copy(
            update={
                "worker": roles_from.worker,
                "flower": roles_from.flower,
                "listen": self.listen or (None if settings.url else earlier.listen),
                "flags": flags,
                "variables": variables,
                "files": hashlib.sha256(b"\0".join(texts)).hexdigest(),
                "appendfsync": variables.get("VRAMQ_APPENDFSYNC") or settings.appendfsync,
                "url": settings.url,
                "name": flags.get("name") or variables.get("VRAMQ_NAME") or settings.name,
            }
        )

    def roles(self) -> list[str]:
        wanted = {
            "redis": not self.url,
            "scheduler": True,
            "agent": self.worker,
            "flower": self.flower,
        }
        return [role for role, is_wanted in wanted.items() if is_wanted]

    def environment(self) -> dict[str, str]:
        """The options as the daemons get them, out of sight of `ps`."""
        settings = self.flags | {"url": self.url or "", "name": self.name}
        return self.variables | {
            f"VRAMQ_{key.upper()}": json.dumps(value) if isinstance(value, list) else str(value)
            for key, value in settings.items()
        }

    def as_flags(self) -> list[str]:
        """Those with which `up` asks for this layout."""
        words = []
        for key, value in (self.flags | {"listen": self.listen}).items():
            flag = "--capability" if key == "capabilities" else f"--{key.replace('_', '-')}"
            for item in value if isinstance(value, list) else [value]:
                words += [flag, str(item)] if item else []
        return words + ["--no-worker"] * (not self.worker) + ["--no-flower"] * (not self.flower)


def parse_address(text: str) -> tuple[str, int]:
    """The IP address and port of `--listen`."""
    match = re.fullmatch(r"\[?([^\[\]]+?)\]?:([0-9]{1,5})", text)
    if not match or not 0 < int(match[2]) < 65536:
        raise InputError(f"listen: {quoted(text)} is not HOST:PORT. Write it like 10.0.0.5:6380.")
    try:
        return str(ipaddress.ip_address(match[1])), int(match[2])
    except ValueError:
        pass
    try:
        return socket.gethostbyname(match[1]), int(match[2])
    except (OSError, UnicodeError):
        raise InputError(
            f"listen: {quoted(match[1])} is no known host name. Give an address of this host."
        ) from None
