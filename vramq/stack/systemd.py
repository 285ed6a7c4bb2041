"""Writes systemd units that start vramq at boot, and leave running jobs alone when they stop."""

import getpass
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_config_path

from vramq.broker.errors import Error
from vramq.broker.host.home import SHARED_HOME_LINK, VRAMQ_COMMAND, Home, write_atomically
from vramq.gpu_worker.job import root_supervisor

# Jobs need the network, their owners' accounts and their folders. At a shutdown these units stop
# after vramq, so that jobs can still save their work.
NEEDED_BY_JOBS = "network-online.target remote-fs.target nss-user-lookup.target autofs.service"
# systemd reads this file as root, so it must not lie in the daemons' folder.
_VARIABLES_FILE = Path("/etc/vramq.env")
_SOCKET = "vramq-supervisor.socket"
_SUPERVISOR = "vramq-supervisor@.service"
_FOLDER = Path("/etc/systemd/system")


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
            # vramq asks systemd whether the machine is shutting down.
            needs = f"{NEEDED_BY_JOBS} dbus.service"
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
        """Saves the variables outside the world-readable unit, since URLs hold passwords."""
        if not self.root_variables_file:
            self.home.folder("secrets")
        special = str.maketrans({c: "\\" + c for c in '\\"`$'})
        lines = (f'{name}="{value.translate(special)}"\n' for name, value in variables.items())
        write_atomically(self.variables_file, "".join(lines))

    def install(self) -> Path:
        """Writes the unit and enables it, as `systemctl enable` would."""
        path = _folder(self.system) / self.name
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


def _folder(system: bool) -> Path:
    return _FOLDER if system else user_config_path("systemd") / "user"


def installed(role: str | None, *, system: bool) -> list[Path]:
    """Returns the files of the role's units, or of all of vramq's."""
    of_stack = ["vramq.service", _SOCKET, _SUPERVISOR]
    of_roles = {each: [f"vramq-{each}.service"] for each in ("worker", "scheduler", "flower")}
    by_role = {"up": of_stack} | of_roles
    names = by_role[role] if role else [name for some in by_role.values() for name in some]
    return [path for name in names if (path := _folder(system) / name).exists()]


def uninstall(units: Sequence[Path], home: Home, *, system: bool) -> None:
    """Stops and removes the units, and their variables. Running jobs go on."""
    names = [unit.name for unit in units]
    if not os.access(_folder(system), os.W_OK):
        raise Error(f"Cannot change {_folder(system)}. Run this with sudo.")
    systemctl = ["systemctl", *([] if system else ["--user"])]
    if is_running():
        subprocess.call([*systemctl, "stop", *(name for name in names if name != _SUPERVISOR)])
    for unit in units:
        for link in unit.parent.glob(f"*.wants/{unit.name}"):
            link.unlink()
        unit.unlink()
        role = unit.stem.partition("-")[2] or "up"
        if not home.is_shared:
            Unit(home, role, [], system).variables_file.unlink(missing_ok=True)
    if _SOCKET in names:
        _VARIABLES_FILE.unlink(missing_ok=True)
    if is_running():
        subprocess.call([*systemctl, "daemon-reload"])


def is_running() -> bool:
    return os.path.isdir("/run/systemd/system")


def runs_shared_mode() -> bool:
    return is_running() and subprocess.call(["systemctl", "is-active", "--quiet", _SOCKET]) == 0


def restart_unit_of(pid: int | None) -> bool:
    """Restarts the unit of `up`, if the process belongs to it. Returns False if it does not."""
    cgroups = Path(f"/proc/{pid}/cgroup").read_text() if pid else ""
    if not re.search(r"(?m)/vramq\.service$", cgroups):
        return False
    scope = ["--user"] if "/user@" in cgroups else []
    if subprocess.call(["systemctl", *scope, "restart", "vramq.service"]):
        raise Error("The unit did not restart. Run this as root, or see `journalctl -u vramq`.")
    return True


def _literal(value: object) -> str:
    return str(value).replace("%", "%%")


def _quoted(word: str) -> str:
    escaped = _literal(word).replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'"{escaped}"' if escaped != word or {" ", "'", ";"} & set(word) or not word else word


def command_line(words: Sequence[str]) -> str:
    return " ".join(_quoted(word).replace("$", "$$") for word in words)


def shared_unit_texts(home: Home, account: str, options: Sequence[str]) -> dict[str, str]:
    """Returns each unit's text, by its name."""
    stack = _stack_unit(home, account, options)
    # The socket is not wanted by sockets.target, since the unit of the daemons brings it up.
    socket = f"""[Unit]
Description=vramq's root supervisors

[Socket]
ListenStream={home.supervisor_socket}
SocketUser={account}
SocketMode=0600
Accept=yes
MaxConnections=65536
TriggerLimitIntervalSec=0
"""
    supervisor = f"""[Unit]
Description=vramq root supervisor
After={NEEDED_BY_JOBS}
# At a shutdown the daemons stop first, or they would start the stopped jobs again.
Before=vramq.service
CollectMode=inactive-or-failed

[Service]
ExecStart={command_line([*root_supervisor.COMMAND, "unit"])}
StandardInput=socket
StandardOutput=journal
StandardError=journal
Delegate=yes
# At a shutdown, the supervisor gives its job the grace time.
KillMode=mixed
TimeoutStopSec=25min
OOMPolicy=continue
TasksMax=infinity
LimitMEMLOCK=infinity
"""
    return {stack.name: stack.text(), _SOCKET: socket, _SUPERVISOR: supervisor}


def install_shared_units(
    home: Home, account: str, options: Sequence[str], variables: Mapping[str, str]
) -> None:
    stack = _stack_unit(home, account, options)
    stack.save_variables(variables)
    stack.install()
    for name, text in shared_unit_texts(home, account, options).items():
        (_FOLDER / name).write_text(text)


def start_shared_units() -> bool:
    """Starts or restarts the daemons. Returns False if systemd does not run on this machine."""
    if not is_running():
        return False
    for words in (["daemon-reload"], ["restart", _SOCKET, "vramq.service"]):
        if subprocess.call(["systemctl", *words]):
            raise Error("The units are installed, but did not start. See `journalctl -u vramq`.")
    return True


def _stack_unit(home: Home, account: str, options: Sequence[str]) -> Unit:
    link = command_line(["ln", "-sfn", str(home.path), str(SHARED_HOME_LINK)])
    return Unit(
        home,
        "up",
        ["--reset", *options],
        system=True,
        account=account,
        root_variables_file=_VARIABLES_FILE,
        unit_lines=[f"Wants={_SOCKET}", f"After={_SOCKET}"],
        service_lines=[f"ExecStartPre=+{link}"],
    )
