"""What `up` was asked to run, kept for the keeper and for the next implicit start."""

import ipaddress
import re
import socket
from typing import Any, Self

from broker.errors import InputError
from broker.home import Home, write_atomically
from broker.specs import Model
from broker.text import quoted


class Layout(Model):
    worker: bool = True
    flower: bool = True
    listen: str | None = None
    flags: dict[str, Any] = {}
    """Settings that were given as flags. The others are read afresh by each daemon."""
    url: str | None = None
    """A supplied Redis."""
    name: str = ""
    """The name under which the agent registers."""

    @classmethod
    def saved(cls, home: Home) -> Self | None:
        try:
            return cls.loads((home.path / "daemons" / "layout.json").read_text())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None

    def save(self, home: Home) -> None:
        write_atomically(home.folder("daemons") / "layout.json", self.dumps())

    def roles(self) -> list[str]:
        wanted = {
            "redis": not self.url,
            "scheduler": True,
            "agent": self.worker,
            "flower": self.flower,
        }
        return [role for role, is_wanted in wanted.items() if is_wanted]

    def variables(self) -> dict[str, str]:
        """The flags as the daemons get them, out of sight of `ps`."""
        settings = self.flags | {"url": self.url or "", "name": self.name}
        return {
            f"VRAMQ_{key.upper()}": ",".join(value) if isinstance(value, list) else str(value)
            for key, value in settings.items()
        }

    def options(self) -> list[str]:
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
