"""Makes the account and the state folder of shared mode, or converts a personal queue's folder.

This runs as root. Once the folder belongs to the daemons' account, root writes nothing in it.
"""

import contextlib
import grp
import os
import pwd
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Container
from pathlib import Path

from vramq.broker.errors import Error, InputError
from vramq.broker.host import accounts, disk
from vramq.broker.host.accounts import Account
from vramq.broker.host.home import SHARED_HOME, Home, can_be_socket
from vramq.broker.host.state_files import SharedMarker
from vramq.broker.text import quoted
from vramq.stack import daemons, install_check

DEFAULT_ACCOUNT = "vramq"
_LOST_AND_FOUND = "lost+found"
# Only these are copied. The earlier account knows the old passwords, and chose the old options.
_KEPT_FILES = (
    *("redis/appendonlydir/*", "secrets/identity"),
    *("hosts/*/*/logs/*.log", "hosts/*/*/payloads/*"),
)


def prepare(home: Home, account_name: str | None, say: Callable[[str], None]) -> Account:
    """Returns the daemons' account, after making whatever is missing."""
    _check_place(home)
    if home.is_shared:
        account = owner_of(home)
        if account_name not in (None, account.pw_name):
            raise InputError(f"{home.path} belongs to {account.pw_name}. Leave out --account.")
        return account
    earlier = _earlier_account(home)
    account = _account(account_name or DEFAULT_ACCOUNT, home, say)
    # A mount point cannot be renamed, so there the work is done inside, once it is root's.
    is_mounted = _is_mount_point(home.path)
    if is_mounted:
        _give(home.path, 0, 0, 0o711)
    beside = home.path if is_mounted else home.path.parent
    draft = Home(Path(tempfile.mkdtemp(dir=beside, prefix=f".{home.path.name}-")))
    try:
        if earlier:
            _copy_queue(home, earlier, draft)
        for path in draft.path.rglob("*"):
            _give(path, account.pw_uid, account.pw_gid, 0o700 if path.is_dir() else 0o600)
        marker = SharedMarker(
            daemon_uid=account.pw_uid, earlier_account=earlier.pw_name if earlier else None
        )
        draft.shared_marker.write_text(marker.dumps())
        draft.shared_marker.chmod(0o644)
        os.sync()
    except BaseException:
        shutil.rmtree(draft.path)
        raise
    if earlier:
        backup = Path(tempfile.mkdtemp(dir=beside, prefix=f"{home.path.name}.personal-"))
        if is_mounted:
            _move_contents(home.path, backup, sparing=[draft.path, backup])
        else:
            home.path.rename(backup)
        say(f"The queue has moved to shared mode. Its earlier folder is kept as {backup}.")
    if is_mounted:
        _move_contents(draft.path, home.path)
        draft.path.rmdir()
        _give(home.path, account.pw_uid, account.pw_gid, 0o711)
    else:
        _give(draft.path, account.pw_uid, account.pw_gid, 0o711)
        with contextlib.suppress(FileNotFoundError):
            (home.path / _LOST_AND_FOUND).rmdir()
        draft.path.rename(home.path)
    return account


def _give(path: Path, uid: int, gid: int, mode: int) -> None:
    path.chmod(mode)
    os.chown(path, uid, gid)


def _is_mount_point(path: Path) -> bool:
    """Also finds a bind mount within one file system, which `os.path.ismount` misses."""
    points = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    # The kernel writes a space, a tab, a newline or a backslash in octal.
    return bytes(path) in (
        re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), p) for p in points
    )


def _contents(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.name != _LOST_AND_FOUND]


def _move_contents(source: Path, target: Path, sparing: Container[Path] = ()) -> None:
    # The marker goes last, since it says that the folder is ready.
    for path in sorted(_contents(source), key=lambda path: path == Home(source).shared_marker):
        if path not in sparing:
            path.rename(target / path.name)


def owner_of(home: Home) -> Account:
    """Returns the daemons' account of a shared state folder."""
    uid = home.path.stat().st_uid
    account = accounts.find(uid)
    # Root's marker names the account, so a user's own folder cannot pass for a shared one.
    with contextlib.suppress(ValueError), disk.open_regular(str(home.shared_marker)) as file:
        is_roots = os.fstat(file.fileno()).st_uid == 0
        if account and is_roots and SharedMarker.loads(file.read(4096).decode()).daemon_uid == uid:
            return account
    raise Error(f"{home.path} does not belong to the account that it was made for. Give it back.")


def _check_place(home: Home) -> None:
    fix = f"Use {SHARED_HOME}. To keep a queue's history, move its folder there first."
    if not can_be_socket(home.path / "redis" / "socket"):
        raise InputError(f"{home.path} is too long for a socket, or has unusual characters. {fix}")
    if not home.path.parent.exists():
        subprocess.run(["mkdir", "-p", home.path.parent], check=True, umask=0o022)
    if problem := install_check.replaceable(home.path) or install_check.closed(home.path):
        raise InputError(f"{problem}, so {home.path} cannot hold a shared queue. {fix}")


def _earlier_account(home: Home) -> Account | None:
    """Returns the account whose personal queue is in the folder, or None if the folder is empty."""
    if not (home.path.exists() and _contents(home.path)):
        return None
    secrets = home.path / "secrets"
    # A mount point may be root's, although the files in it are not.
    holder = secrets if home.path.stat().st_uid == 0 else home.path
    account = accounts.find(holder.lstat().st_uid) if secrets.is_dir() else None
    if account is None:
        raise InputError(f"{home.path} holds files, but no queue. Give an empty or a new folder.")
    with accounts.acting_as(account.pw_uid, account.pw_gid):
        has_daemons = any(map(home.daemon_pid, daemons.ROLES))
        has_daemons = has_daemons or any(map(home.has_agent, home.agent_records()))
        has_jobs = any(home.path.glob("hosts/*/*/spool/*"))
    if has_daemons or has_jobs:
        raise Error(
            f"The personal queue in {home.path} is still in use. As {account.pw_name}, wait for "
            "its running jobs or cancel them, and run `vramq down`."
        )
    return account


def _copy_queue(home: Home, earlier: Account, copy: Home) -> None:
    """Copies the files with the earlier account's rights, since it may have made links of them."""
    with accounts.acting_as(earlier.pw_uid, earlier.pw_gid):
        paths = [path for kept in _KEPT_FILES for path in home.path.glob(kept) if path.is_file()]
    for path in paths:
        target = copy.path / path.relative_to(home.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        with accounts.acting_as(earlier.pw_uid, earlier.pw_gid):
            source = path.open("rb")
        with source, target.open("wb") as file:
            shutil.copyfileobj(source, file)
        about = path.stat()
        os.utime(target, (about.st_atime, about.st_mtime))


def _account(name: str, home: Home, say: Callable[[str], None]) -> Account:
    if accounts.find(name) is None:
        useradd = shutil.which("useradd") or "/usr/sbin/useradd"
        flags = ["--system", "--user-group", "--no-create-home", "--shell", "/usr/sbin/nologin"]
        command = [useradd, *flags, "--home-dir", str(home.path), "--", name]
        made = subprocess.run(command, capture_output=True, text=True)
        if made.returncode:
            raise InputError(f"Cannot make the account {quoted(name)}: {made.stderr.strip()}")
        say(f"Made the account {name}, under which the daemons run.")
    account = pwd.getpwnam(name)
    sharers = {each.pw_name for each in pwd.getpwall() if each.pw_gid == account.pw_gid}
    sharers.update(*(each.gr_mem for each in grp.getgrall() if each.gr_gid == account.pw_gid))
    # The jobs' scratch files are open to this group.
    if account.pw_uid == 0 or sharers - {name}:
        raise InputError(
            f"The daemons cannot run as {quoted(name)}. Give an --account that is not root and has "
            "a group of its own, or a new name."
        )
    return account
