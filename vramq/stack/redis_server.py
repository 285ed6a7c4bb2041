"""Finds or installs the program for the private Redis, and writes its configuration."""

import contextlib
import fcntl
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote_plus

from platformdirs import user_data_path

from vramq.broker.config.validation import parse_address
from vramq.broker.errors import Error
from vramq.broker.host import disk
from vramq.broker.host.home import Home, write_atomically
from vramq.stack import redis_files
from vramq.stack.saved_options import StackOptions

_INSTALL_TIMEOUT_S = 300
# The store's commands need 6.2. The repair after a power cut needs the manifest, which came in 7.0.
_OLDEST_MAJOR = 7
_WANTED = f"redis-server of version {_OLDEST_MAJOR} or later"
BUNDLED = Path(sys.prefix, "bundle", "redis")
"""Where an installation from `make bundle` has its Redis."""


def programs_on_path() -> list[str]:
    names, folders = ("redis-server", "valkey-server"), os.get_exec_path()
    found = (shutil.which(name, path=folder or ".") for name in names for folder in folders)
    return [os.path.abspath(program) for program in found if program]


def find_program(say: Callable[[str], None]) -> str:
    """Returns a recent server from PATH or the bundle, or installs conda-forge's for this user."""
    for program in [*programs_on_path(), str(BUNDLED / "bin" / "redis-server")]:
        if (_major_version(program) or 0) >= _OLDEST_MAJOR:
            return program
    prefix = user_data_path("vramq") / "redis"
    prefix.mkdir(parents=True, exist_ok=True)
    with (prefix.parent / "redis.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "installed").exists():
            say(f"PATH has no {_WANTED}. Installing conda-forge's build into {prefix}.")
            try:
                import asyncio

                asyncio.run(asyncio.wait_for(install(prefix), _INSTALL_TIMEOUT_S))
            except Exception as error:
                cause = (str(error) or "no answer").splitlines()[0]
                raise Error(
                    f"Could not install Redis ({cause}). Put Valkey or a {_WANTED} on "
                    "PATH, or set VRAMQ_URL to a Redis that you have."
                ) from None
            (prefix / "installed").touch()
    return str(prefix / "bin" / "redis-server")


def _major_version(program: str) -> int | None:
    """Returns None if the program does not run, or does not tell."""
    with contextlib.suppress(OSError):
        done = subprocess.run([program, "--version"], stdin=subprocess.DEVNULL, capture_output=True)
        if found := re.search(rb"\bv=([0-9]+)\.", done.stdout):
            return int(found[1])
    return None


async def install(prefix: Path, version: str = f">={_OLDEST_MAJOR}", glibc: str = "") -> None:
    """Installs conda-forge's build. With `glibc`, it is for other machines that have that one."""
    import rattler

    overrides = (
        rattler.VirtualPackageOverrides(libc=rattler.Override.string(glibc)) if glibc else None
    )
    machine = rattler.VirtualPackage.detect(overrides)
    package = f"redis-server {version}"
    records = await rattler.solve(["conda-forge"], [package], virtual_packages=machine)
    # OpenSSL reads its settings from its prefix, which on another machine anyone might create.
    elsewhere = "/nonexistent" if glibc else None
    await rattler.install(records, prefix, show_progress=False, alternative_target_prefix=elsewhere)


def command(home: Home, options: StackOptions, say: Callable[[str], None]) -> list[str]:
    """Writes the configuration, and returns the command to run in Redis's folder."""
    folder = home.folder("redis")
    # The choice is saved, since an older Redis that appears on PATH could not read the data.
    choice = folder / "program"
    program = choice.read_text() if choice.exists() else ""
    is_usable = os.path.isfile(program) and os.access(program, os.X_OK)
    # One that fails to tell its version stays, since it may be the only one that can read the data.
    if is_usable and (major := _major_version(program)) and major < _OLDEST_MAJOR:
        say(f"{program} is too old. A newer Redis takes over its data.")
        is_usable = False
    if not is_usable:
        program = find_program(say)
        write_atomically(choice, program)
    redis_files.repair(folder, program, say)
    if options.listen:
        from vramq.broker.host import certificates

        key = home.folder("secrets") / "redis.key"
        certificates.ensure(home.redis_certificate, key, parse_address(options.listen)[0])
    write_atomically(folder / "redis.conf", _configuration(home, options))
    return [program, "redis.conf"]


def is_outdated(home: Home, options: StackOptions) -> bool:
    """Tells whether the Redis that runs listens otherwise than it should, as after an upgrade."""
    path = home.path / "redis" / "redis.conf"
    lines = path.read_text().splitlines() if path.exists() else []
    has_certificate = home.redis_certificate.exists()
    return bool(options.listen) and not (
        has_certificate and {*_listening(home, options)} <= {*lines}
    )


def _configuration(home: Home, options: StackOptions) -> str:
    lines = [
        f"unixsocket {home.redis_socket}",
        "unixsocketperm 700",
        f"requirepass {home.secret('redis')}",
        "dir ./",
        "appendonly yes",
        f"appendfsync {options.appendfsync}",
        'save ""',
        # Redis's log of writes is compacted before it has used up the reserve of the disk.
        f"auto-aof-rewrite-min-size {disk.reserve_of(home.path) // 4}",
        "maxmemory-policy noeviction",
        # A busy card takes about three connections. Redis lowers this to fit its open-file limit.
        "maxclients 60000",
        # This keeps a job's hash in Redis's compact encoding.
        "hash-max-ziplist-value 2048",
        # A backup gets its dump at once.
        "repl-diskless-sync-delay 0",
        "port 0",
    ]
    return "\n".join(lines + _listening(home, options)) + "\n"


def _listening(home: Home, options: StackOptions) -> list[str]:
    if not options.listen:
        return []
    address, port = parse_address(options.listen)
    return [
        f"bind {address}",
        f"tls-port {port}",
        # These are relative to Redis's folder, since the state folder's path may need quoting.
        f"tls-cert-file ../secrets/{home.redis_certificate.name}",
        "tls-key-file ../secrets/redis.key",
        "tls-auth-clients no",
    ]


def url_for_other_hosts(home: Home, address: str, password: str) -> str:
    """Returns a URL that holds the certificate, in the option of redis-py that trusts it."""
    first, *body, last = home.redis_certificate.read_text().splitlines()
    certificate = quote_plus("\n".join([first, "".join(body), last]), safe="/")
    return f"rediss://:{password}@{address}?ssl_ca_data={certificate}"
