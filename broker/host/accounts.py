"""The machine's accounts, and which of them may own jobs in shared mode.

The root supervisor imports this module, so it uses only the standard library.
"""

import codecs
import contextlib
import ctypes
import functools
import grp
import os
import pwd
import re
import socket
import struct
import time
from collections.abc import Iterable, Iterator

Account = pwd.struct_passwd

NO_SUCH_ACCOUNT = "there is no such account"

_USUAL_FIRST_UID = 1000
# Python 3.10 has no TOML reader. `up --shared` checks that this finds the setting's value.
_FIRST_UID_LINES = {
    "/etc/vramq.toml": rb"(?m)^\s*min_uid\s*=\s*[\"']?([1-9][0-9]*)",
    "/etc/login.defs": rb"(?m)^\s*UID_MIN\s+([1-9][0-9]*)",
}
_NOBODY = 65534
_KEYCTL_SYSCALL = {"x86_64": 250, "aarch64": 219, "ppc64le": 271}.get(os.uname().machine, -1)
_JOIN_SESSION_KEYRING = 1
_CREDENTIALS = struct.Struct("iII")
_LIBC = ctypes.CDLL(None)


class _Shadow(ctypes.Structure):
    """The start of C's `struct spwd`."""

    _fields_ = (
        ("name_and_password", ctypes.c_void_p * 2),
        ("password_ageing", ctypes.c_long * 5),
        ("expiry_day", ctypes.c_long),
    )


_LIBC.getspnam.restype = ctypes.POINTER(_Shadow)


def find(name_or_uid: str | int) -> Account | None:
    try:
        if isinstance(name_or_uid, int):
            return pwd.getpwuid(name_or_uid)
        return pwd.getpwnam(name_or_uid)
    except (KeyError, ValueError):
        return None


def why_not_owner(name: str, uid: int | None, daemon_uid: int) -> str | None:
    """Returns why this host runs no job as that account. `uid` is the one that the job expects."""
    account = find(name)
    if account is None:
        return NO_SUCH_ACCOUNT
    if uid not in (None, account.pw_uid):
        return f"its uid is {account.pw_uid} here, and {uid} where the job was submitted"
    if account.pw_uid < first_uid() or account.pw_uid in (_NOBODY, daemon_uid):
        return "jobs never run as root or as a system account"
    return None


def former(uid: int) -> Account | None:
    """Returns a stand-in for a person whose account is gone, unless another has the uid now."""
    if find(uid) or uid < first_uid():
        return None
    return Account((str(uid), "", uid, _NOBODY, "", "/", ""))


def has_expired(name: str) -> bool:
    """Tells whether the account is past its expiry date, which only root can read.

    A locked password says nothing, since an account that logs in by key has no password.
    """
    shadow = _LIBC.getspnam(os.fsencode(name))
    return bool(shadow and 0 <= shadow.contents.expiry_day <= time.time() / 86400)


def exists(entry: str) -> bool:
    """Tells whether there is such an account, or for `@name` such a group."""
    with contextlib.suppress(KeyError):
        return bool(grp.getgrnam(entry[1:]) if entry.startswith("@") else find(entry))
    return False


def is_listed(account: Account, entries: Iterable[str]) -> bool:
    """Tells whether an entry names the account, or names one of its groups as `@group`."""
    for entry in entries:
        if entry == account.pw_name:
            return True
        with contextlib.suppress(KeyError):
            if entry.startswith("@") and grp.getgrnam(entry[1:]).gr_gid in groups_of(account):
                return True
    return False


def members_of(entry: str, known: Iterable[str]) -> list[str] | None:
    """Returns the accounts in a `@group`, or None if it cannot be found.

    A directory service may list no accounts, so each of the `known` names is looked up too.
    """
    try:
        group = grp.getgrnam(entry[1:])
    except (KeyError, ValueError):
        return None
    listed = {*group.gr_mem, *(a.pw_name for a in pwd.getpwall() if a.pw_gid == group.gr_gid)}
    others = filter(None, map(find, set(known) - listed))
    return sorted(listed | {each.pw_name for each in others if group.gr_gid in groups_of(each)})


def peer_uid(connection: socket.socket) -> int:
    """Asks the kernel who is at the other end of a Unix socket."""
    answer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(answer)[1])


def become(account: Account, groups: list[int] | None = None) -> None:
    """Gives up root for good."""
    # The session keyring survives a change of account, and may hold root's or another job's keys.
    # This call fails only where the kernel or a container offers no keyrings.
    _LIBC.syscall(_KEYCTL_SYSCALL, _JOIN_SESSION_KEYRING, None)
    os.setgroups(groups_of(account) if groups is None else groups)
    os.setresgid(account.pw_gid, account.pw_gid, account.pw_gid)
    os.setresuid(account.pw_uid, account.pw_uid, account.pw_uid)


@contextlib.contextmanager
def acting_as(uid: int, gid: int) -> Iterator[None]:
    """Gives a root process only that account's rights until the block ends. Blocks may nest."""
    before = os.geteuid(), os.getegid(), os.getgroups()
    _switch(uid, gid, [])
    try:
        yield
    finally:
        _switch(*before)


def _switch(uid: int, gid: int, groups: list[int]) -> None:
    os.seteuid(0)
    os.setgroups(groups)
    os.setegid(gid)
    os.seteuid(uid)


def groups_of(account: Account) -> list[int]:
    return os.getgrouplist(account.pw_name, account.pw_gid)


@functools.cache
def first_uid() -> int:
    """Returns the lowest uid of a person. Only root's own files have a say in that."""
    for path, pattern in _FIRST_UID_LINES.items():
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if found := re.search(pattern, file.read().removeprefix(codecs.BOM_UTF8)):
                return int(found[1])
    return _USUAL_FIRST_UID
