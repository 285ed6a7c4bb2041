"""Finds or installs the program for the private Redis, and writes its configuration."""

import fcntl
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from vramq.broker.errors import Error
from vramq.broker.home import Home, write_atomically
from vramq.broker.settings import xdg_folder
from vramq.broker.validation import parse_address
from vramq.stack import redis_files
from vramq.stack.options import StackOptions

_INSTALL_TIMEOUT_S = 300


def find_program(say: Callable[[str], None]) -> str:
    """Returns a server from PATH, or installs conda-forge's into the user's data folder."""
    if found := shutil.which("redis-server") or shutil.which("valkey-server"):
        return os.path.abspath(found)
    prefix = xdg_folder("DATA", ".local/share") / "redis"
    prefix.mkdir(parents=True, exist_ok=True)
    with (prefix.parent / "redis.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "installed").exists():
            say(f"No redis-server is on PATH. Installing conda-forge's build into {prefix}.")
            try:
                import asyncio

                asyncio.run(asyncio.wait_for(_install(prefix), _INSTALL_TIMEOUT_S))
            except Exception as error:
                cause = (str(error) or "no answer").splitlines()[0]
                raise Error(
                    f"Could not install Redis ({cause}). Install the package redis-server or "
                    "valkey, or set VRAMQ_URL to a Redis that you have."
                ) from None
            (prefix / "installed").touch()
    return str(prefix / "bin" / "redis-server")


async def _install(prefix: Path) -> None:
    import rattler

    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], ["redis-server"], virtual_packages=machine)
    await rattler.install(records, target_prefix=prefix, show_progress=False)


def command(home: Home, options: StackOptions, say: Callable[[str], None]) -> list[str]:
    """Writes the configuration, and returns the command to run in Redis's folder."""
    folder = home.folder("redis")
    # The choice is saved, since an older Redis that appears on PATH could not read the data.
    choice = folder / "program"
    program = choice.read_text() if choice.exists() else ""
    if not (os.path.isfile(program) and os.access(program, os.X_OK)):
        program = find_program(say)
        write_atomically(choice, program)
    redis_files.repair(folder, program, say)
    lines = [
        f"unixsocket {home.redis_socket}",
        "unixsocketperm 700",
        f"requirepass {home.secret('redis')}",
        "dir ./",
        "appendonly yes",
        f"appendfsync {options.appendfsync}",
        'save ""',
        "maxmemory-policy noeviction",
        # A busy card takes about three connections. Redis lowers this to fit its open-file limit.
        "maxclients 60000",
        # This keeps a job's hash in Redis's compact encoding.
        "hash-max-ziplist-value 2048",
    ]
    if options.listen:
        address, port = parse_address(options.listen)
        lines += [f"bind {address}", f"port {port}"]
    else:
        lines.append("port 0")
    write_atomically(folder / "redis.conf", "\n".join(lines) + "\n")
    return [program, "redis.conf"]
