"""The systemd units of shared mode: the daemons, and a root supervisor for each connection."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from vramq.broker.errors import Error
from vramq.broker.home import SHARED_HOME_LINK, Home
from vramq.stack import systemd
from vramq.stack.shared import SUPERVISOR_COMMAND

# systemd reads this file as root, so it must not lie in the daemons' folder.
_VARIABLES_FILE = Path("/etc/vramq.env")
_SOCKET = "vramq-supervisor.socket"
_FOLDER = Path("/etc/systemd/system")


def texts(home: Home, account: str, options: Sequence[str]) -> dict[str, str]:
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
After=network-online.target remote-fs.target
# At a shutdown the daemons stop first, or they would start the stopped jobs again.
Before=vramq.service
CollectMode=inactive-or-failed

[Service]
ExecStart={systemd.command_line([*SUPERVISOR_COMMAND, "unit"])}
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
    return {stack.name: stack.text(), _SOCKET: socket, "vramq-supervisor@.service": supervisor}


def install(home: Home, account: str, options: Sequence[str], variables: Mapping[str, str]) -> None:
    stack = _stack_unit(home, account, options)
    stack.save_variables(variables)
    stack.install()
    for name, text in texts(home, account, options).items():
        (_FOLDER / name).write_text(text)


def start() -> bool:
    """Starts or restarts the daemons. Returns False if systemd does not run on this machine."""
    if not os.path.isdir("/run/systemd/system"):
        return False
    for words in (["daemon-reload"], ["restart", _SOCKET, "vramq.service"]):
        if subprocess.call(["systemctl", *words]):
            raise Error("The units are installed, but did not start. See `journalctl -u vramq`.")
    return True


def _stack_unit(home: Home, account: str, options: Sequence[str]) -> systemd.Unit:
    link = systemd.command_line(["ln", "-sfn", str(home.path), str(SHARED_HOME_LINK)])
    return systemd.Unit(
        home,
        "up",
        ["--reset", *options],
        system=True,
        account=account,
        root_variables_file=_VARIABLES_FILE,
        unit_lines=[f"Wants={_SOCKET}", f"After={_SOCKET}"],
        service_lines=[f"ExecStartPre=+{link}"],
    )
