"""Writes systemd units that start vramq at boot, and leave running jobs alone when they stop."""

import getpass
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vramq.broker.errors import Error
from vramq.broker.home import Home, write_atomically
from vramq.broker.machine import VRAMQ_COMMAND
from vramq.broker.settings import xdg_folder


@dataclass(frozen=True)
class Unit:
    home: Home
    role: str
    """The command that the unit runs, which is `up` for the whole stack."""
    options: Sequence[str]
    system: bool
    account: str | None = None
    """The account of a system unit, if that is not the caller's."""
    root_variables_file: Path | None = None
    unit_lines: Sequence[str] = ()
    service_lines: Sequence[str] = ()

    @property
    def name(self) -> str:
        return "vramq.service" if self.role == "up" else f"vramq-{self.role}.service"

    @property
    def target(self) -> str:
        return "multi-user.target" if self.system else "default.target"

    @property
    def variables_file(self) -> Path:
        return self.root_variables_file or self.home.path / "secrets" / f"{self.role}.env"

    def text(self) -> str:
        lines = ["[Unit]", f"Description=vramq {self.role}", "StartLimitIntervalSec=0"]
        if self.system:
            # At a shutdown these units stop after vramq, so that jobs can still save their work and
            # vramq can still query systemd.
            needs = "network-online.target remote-fs.target dbus.service"
            # CUDA fails until these have started. systemd ignores any that is not installed.
            drivers = "nvidia-persistenced.service nvidia-fabricmanager.service"
            lines += ["Wants=network-online.target", f"After={needs} {drivers}"]
        lines += [*self.unit_lines, "", "[Service]", *self.service_lines]
        if self.system:
            lines.append(f"User={self.account or getpass.getuser()}")
        lines += [
            f"Environment={_quoted(f'VRAMQ_HOME={self.home.path}')}",
            f"EnvironmentFile=-{_literal(self.variables_file)}",
            f"ExecStart={command_line([*VRAMQ_COMMAND, self.role, *self.options])}",
        ]
        if self.role == "up":
            lines += [
                f"ExecStop={command_line([*VRAMQ_COMMAND, 'down'])}",
                "Type=forking",
                f"PIDFile={_literal(self.home.daemon_file('up', 'pid'))}",
                "TimeoutStartSec=infinity",
            ]
        lines += [
            "Restart=on-failure",
            "RestartSec=2",
            "# At a shutdown, the running jobs get their grace time.",
            "TimeoutStopSec=25min",
            "# The jobs stay in this unit's cgroup, and must outlive it.",
            "KillMode=process",
            "OOMPolicy=continue",
            "TasksMax=infinity",
            "# NCCL locks memory.",
            "LimitMEMLOCK=infinity",
            "",
            "[Install]",
            f"WantedBy={self.target}",
        ]
        return "\n".join(lines) + "\n"

    def save_variables(self, variables: Mapping[str, str]) -> None:
        """Saves the variables outside the world-readable unit, since the URL holds a password."""
        if not self.root_variables_file:
            self.home.folder("secrets")
        special = str.maketrans({c: "\\" + c for c in '\\"`$'})
        lines = (f'{name}="{value.translate(special)}"\n' for name, value in variables.items())
        write_atomically(self.variables_file, "".join(lines))

    def install(self) -> Path:
        """Writes the unit and enables it, as `systemctl enable` would."""
        user_folder = xdg_folder("CONFIG", ".config").with_name("systemd") / "user"
        path = (Path("/etc/systemd/system") if self.system else user_folder) / self.name
        link = path.parent / f"{self.target}.wants" / self.name
        try:
            link.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(self.text())
            if not os.path.lexists(link):
                link.symlink_to(path)
        except PermissionError:
            raise Error(
                f"Cannot write {path}. Leave out --install, and pipe this into `sudo tee {path}`."
            ) from None
        return path


def _literal(value: object) -> str:
    return str(value).replace("%", "%%")


def _quoted(word: str) -> str:
    escaped = _literal(word).replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'"{escaped}"' if escaped != word or {" ", "'", ";"} & set(word) or not word else word


def command_line(words: Sequence[str]) -> str:
    return " ".join(_quoted(word).replace("$", "$$") for word in words)
