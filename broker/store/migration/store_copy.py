"""Keeps a copy of the store as it was, in the form that `redis-cli --pipe` loads."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import hiredis
import redis

from vramq.broker.errors import Error
from vramq.broker.host import disk
from vramq.broker.host.home import Home
from vramq.broker.store import keys
from vramq.broker.store.connection import Connection

_BATCH = 2000
_EARLIER_FORMAT = 1


def keep(connection: Connection, home: Home, say: Callable[[str], None]) -> Iterator[str]:
    path = home.folder("copies") / f"{connection.uuid[:12]}-format-{_EARLIER_FORMAT}.resp"
    draft = path.with_suffix(f".{os.getpid()}")
    for earlier in path.parent.glob(f"{path.stem}.[0-9]*"):
        earlier.unlink()
    try:
        with connection.translating():
            yield from _write(connection.url, draft)
        draft.replace(path)
    except OSError as error:
        # Nothing has been converted yet, so the earlier release can have its store back.
        draft.unlink(missing_ok=True)
        connection.together(_undoing_the_first_write())
        raise Error(
            f"Cannot keep a copy of the store in {path.parent}: {error.strerror}. "
            "Nothing was changed. Free some space, and try again."
        ) from None
    say(f"A copy of the store is in {path}. Remove it once you trust the upgrade.")


def _write(url: str, path: Path) -> Iterator[str]:
    path.touch(0o600)
    # This client of its own leaves the dumps as bytes.
    with redis.Redis.from_url(url, protocol=2) as client, path.open("wb") as file:
        cursor, copied, total = 0, 0, client.dbsize()
        while True:
            cursor, names = client.scan(cursor, f"{keys.PREFIX}*", _BATCH)
            reads = client.pipeline(transaction=False)
            for name in names:
                reads.dump(name).pttl(name)
            replies = reads.execute()
            restores = (
                ("RESTORE", name, max(0, left_ms), dump, "REPLACE")
                for name, dump, left_ms in zip(names, replies[::2], replies[1::2], strict=True)
                if dump and name != keys.LEASE.encode()
            )
            disk.write(file.fileno(), _packed(restores))
            copied += len(names)
            yield f"Copied {copied:,} of {total:,} keys."
            if cursor == 0:
                break
        disk.write(file.fileno(), _packed(_undoing_the_first_write()))
        os.fsync(file.fileno())


def _undoing_the_first_write() -> list[tuple[str | int, ...]]:
    return [
        ("HSET", keys.META, "format", _EARLIER_FORMAT),
        ("HDEL", keys.META, "migration"),
        ("DEL", keys.LEASE),
    ]


def _packed(commands: Iterable[Any]) -> bytes:
    return b"".join(map(hiredis.pack_command, commands))
