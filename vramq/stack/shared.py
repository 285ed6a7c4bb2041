"""Root's part of `up` and `down` in shared mode.

Root starts the listener of the root supervisors. It leaves all else to the ordinary `up` and
`down`, which it runs under the daemons' account.
"""

import contextlib
import fcntl
import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import BinaryIO

from vramq.broker.config.settings import MACHINE_FILE, Settings, read_file, settings_files
from vramq.broker.errors import Error, InputError
from vramq.broker.host import accounts
from vramq.broker.host.accounts import Account
from vramq.broker.host.home import (
    LAST_SHARED_HOME_LINK,
    RUN_FOLDER,
    SHARED_HOME,
    SHARED_HOME_LINK,
    VRAMQ_COMMAND,
    Home,
    locked_pid,
    shared_home_of_host,
)
from vramq.broker.text import printable
from vramq.gpu_worker.job import root_supervisor
from vramq.stack import daemons, install_check, shared_home, systemd
from vramq.stack.saved_options import (
    DAEMON_VARIABLES,
    StackOptions,
    daemon_variables,
    inherited_variables,
)


def home_for(settings: Settings) -> Home:
    """Returns the folder that the admin has named, or else the host's shared one."""
    if "home" in settings.given:
        return Home(settings.home)
    return shared_home_of_host() or Home(SHARED_HOME)


def home_to_manage(settings: Settings) -> Home | None:
    """Returns the shared folder that a command such as `down` must have its account act on."""
    own, home = Home(settings.home), settings.shared_home()
    if os.geteuid() == 0 and not home and not any(map(own.daemon_pid, daemons.ROLES)):
        # Root may have had a private queue once, which would hide the shared one.
        home = home_for(settings) if home_for(settings).is_shared else None
    return None if home == own and own.belongs_to_caller else home


def acting_for(home: Home | None) -> contextlib.AbstractContextManager[None]:
    """Gives root only the rights of a shared folder's account. Without one, it does nothing."""
    if home is None:
        return contextlib.nullcontext()
    check_is_root()
    account = shared_home.owner_of(home)
    return accounts.acting_as(account.pw_uid, account.pw_gid)


def saved_options(home: Home) -> StackOptions:
    if not home.is_shared:
        return StackOptions()
    with acting_for(home):
        return StackOptions.saved(home) or StackOptions()


def set_up(
    home: Home, settings: Settings, account_name: str | None, say: Callable[[str], None]
) -> Account:
    """Checks the installation, and returns the daemons' account."""
    check_is_root()
    if problem := install_check.problem():
        raise Error(problem)
    if settings.min_uid not in (None, accounts.first_uid()):
        raise InputError(
            f"min_uid counts only as a line of its own in {MACHINE_FILE}. "
            f"Write it there like this: min_uid = {settings.min_uid}"
        )
    return shared_home.prepare(home, account_name, say)


def remember(home: Home) -> None:
    """Lets users and root find the queue while it is down, unless another one runs here."""
    running = Home(SHARED_HOME_LINK.resolve())
    if running == home or not running.is_shared:
        LAST_SHARED_HOME_LINK.unlink(missing_ok=True)
        LAST_SHARED_HOME_LINK.symlink_to(home.path)


def check_is_root() -> None:
    if os.geteuid() != 0:
        raise Error("Only root can do that to a queue in shared mode. Run this with sudo.")


def variables(settings: Settings) -> dict[str, str]:
    """Returns root's own settings as variables, since the daemons cannot read root's files."""
    found = {}
    for key, value in read_file(settings_files()[0]).items():
        if isinstance(value, dict):
            value = [f"{name}={text}" for name, text in getattr(settings, key).items()]
        if key == "devices":
            value = settings.devices
        if f"VRAMQ_{key.upper()}" in DAEMON_VARIABLES:
            found[f"VRAMQ_{key.upper()}"] = (
                json.dumps(value) if isinstance(value, list) else str(value)
            )
    return found | daemon_variables() | ({"VRAMQ_URL": settings.url} if settings.url else {})


def up(home: Home, account: Account, settings: Settings, flags: Sequence[str]) -> int:
    if systemd.runs_shared_mode():
        raise Error("systemd runs vramq here. Use `vramq service --install --shared` instead.")
    was_listening = bool(_listener_pid(home))
    _end_listener_of_other_release(home)
    _start_listener(home, account)
    status = run_as(account, home, ["up", *flags], variables(settings))
    if status and not was_listening:
        daemons.end(lambda: _listener_pid(home))
        return status
    remember(home)
    if not Home(SHARED_HOME_LINK).is_shared:
        SHARED_HOME_LINK.unlink(missing_ok=True)
        SHARED_HOME_LINK.symlink_to(home.path)
    return status


def down(home: Home, flags: Sequence[str] = (), *, kill: bool) -> int:
    check_is_root()
    account = shared_home.owner_of(home)
    if kill and not systemd.runs_shared_mode():
        # Cancelling the jobs may start the agent, which needs the listener.
        _start_listener(home, account)
    status = run_as(account, home, ["down", *flags, *(["--kill"] if kill else [])], {})
    if systemd.runs_shared_mode():
        subprocess.run(["systemctl", "stop", "vramq.service"], check=False)
    daemons.end(lambda: _listener_pid(home))
    if SHARED_HOME_LINK.resolve() == home.path:
        remember(home)
        SHARED_HOME_LINK.unlink()
    return status


def stop_unless_systemd_runs_it(home: Home) -> None:
    """Stops daemons that `up --shared` started, so that units can take over. Jobs go on."""
    if _listener_pid(home):
        down(home, kill=False)


def environment(account: Account, home: Home) -> dict[str, str]:
    """Returns the variables of the daemons' account, apart from vramq's settings."""
    found = inherited_variables(to_another_account=True) | {
        "PATH": os.environ.get("PATH", os.defpath)
    }
    for name in found.keys() & {"PATH", "LD_LIBRARY_PATH"}:
        found[name] = install_check.trusted_path(found[name])
    return found | {"HOME": str(home.path), "USER": account.pw_name, "VRAMQ_HOME": str(home.path)}


def run_as(
    account: Account,
    home: Home,
    words: Sequence[str],
    settings: dict[str, str],
    stdin: BinaryIO | None = None,
) -> int:
    """Runs a vramq command under the daemons' account, and returns its exit status."""
    # The daemons' account gets no hold on root's terminal, so its output passes through here.
    with subprocess.Popen(
        [*VRAMQ_COMMAND, *words],
        env=environment(account, home) | settings,
        cwd="/",
        stdin=stdin or subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
        start_new_session=True,
        preexec_fn=lambda: accounts.become(account),
        umask=0o077,
    ) as child:
        for line in child.stdout or ():
            print(printable(line.rstrip("\n")), flush=True)
        for line in child.communicate()[1].splitlines():
            print(printable(line), file=sys.stderr)
    return child.returncode


def _pid_file(home: Home) -> Path:
    return home.supervisor_socket.with_suffix(".pid")


def _listener_pid(home: Home) -> int | None:
    return locked_pid(_pid_file(home))


def _end_listener_of_other_release(home: Home) -> None:
    """Its supervisors would run the code that it has loaded. Those that have jobs go on."""
    path = home.supervisor_socket.with_suffix(".release")
    if not (path.exists() and path.read_text() == metadata.version("vramq")):
        daemons.end(lambda: _listener_pid(home))


def _start_listener(home: Home, account: Account) -> None:
    RUN_FOLDER.mkdir(exist_ok=True)
    RUN_FOLDER.chmod(0o755)
    path = home.supervisor_socket
    daemons.rotate_log(path.with_suffix(".log"))
    with (
        open(_pid_file(home), "ab", buffering=0, opener=daemons.private) as pid_file,
        open(path.with_suffix(".log"), "ab", opener=daemons.private) as log,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        try:
            fcntl.flock(pid_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        pid_file.truncate(0)
        path.unlink(missing_ok=True)
        listener.bind(str(path))
        # Nobody can connect before `listen`, so the socket is never open to others.
        path.chmod(0o600)
        os.chown(path, account.pw_uid, account.pw_gid)
        listener.listen(socket.SOMAXCONN)
        child = subprocess.Popen(
            [*root_supervisor.COMMAND, "listen"],
            env={},
            cwd="/",
            stdin=listener.fileno(),
            stdout=log,
            stderr=log,
            pass_fds=[pid_file.fileno()],
            start_new_session=True,
        )
        pid_file.write(b"%d" % child.pid)
        path.with_suffix(".release").write_text(metadata.version("vramq"))
