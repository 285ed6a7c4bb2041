"""Takes a consistent dump of a live store, and catches up a store that was restored from one."""

import contextlib
import io
import secrets
from collections.abc import Iterator
from typing import Any

import redis

from vramq.broker.errors import BrokerError, OutageError
from vramq.broker.model.states import LIVE_STATES
from vramq.broker.store import Store
from vramq.broker.store.connection import Connection

_CHUNK_BYTES = 1 << 20
# Redis sends a newline each second while it prepares the dump.
_TIMEOUT_S = 60
_MARKED = b"$EOF:"
_CUT_SHORT = "Redis broke off the dump, as when it lacks memory. See its log, and try again."


def dump(connection: Connection) -> Iterator[bytes]:
    """Yields an RDB file, as a replica gets it. Redis forks for that, and so pauses no one."""
    pool = redis.ConnectionPool.from_url(connection.url, protocol=2, socket_timeout=_TIMEOUT_S)
    with connection.translating(), contextlib.closing(pool):
        link: Any = pool.get_connection()
        try:
            for words in (["capa", "eof"], ["rdb-only", "1"]):
                link.send_command("REPLCONF", *words)
                link.read_response()
        except redis.ResponseError as error:
            raise _refusal(str(error)) from None
        link.send_command("SYNC")
        # redis-py cannot parse what follows.
        with link._sock.makefile("rb") as stream:
            try:
                yield from _read_dump(stream)
            except OSError:
                raise OutageError(_CUT_SHORT) from None


def _read_dump(stream: io.BufferedReader) -> Iterator[bytes]:
    """Reads a dump that its size precedes, or that a random mark precedes and ends."""
    while (header := stream.readline()) == b"\n":
        pass
    if not header.startswith(b"$"):
        raise _refusal(header.decode(errors="replace").strip("-\r\n"))
    mark = header.removeprefix(_MARKED).strip() if header.startswith(_MARKED) else b""
    left, held_back = 0 if mark else int(header[1:]), b""
    while held_back != mark or left:
        size = min(left, _CHUNK_BYTES) or _CHUNK_BYTES
        if not (data := stream.read1(size)):
            raise OutageError(_CUT_SHORT)
        left, data = max(0, left - len(data)), held_back + data
        end = max(0, len(data) - len(mark))
        held_back = data[end:]
        yield data[:end]


def _refusal(detail: str) -> BrokerError:
    return BrokerError(
        f"Redis gives no dump ({detail}). If it is your own, allow its user `+sync +replconf`."
    )


def catch_up(store: Store, last_id: int, backup_at: int) -> None:
    """Makes a restored store safe to run. Nothing else may use it meanwhile. It can be repeated."""
    while store.submissions.admit_leftovers():
        pass
    store.connection.script("restore/begin", last_id, secrets.token_hex(8))
    store.control.doubt(store.jobs.in_states(LIVE_STATES), backup_at)
    store.hosts.send_all_away("has not reported since the restore", is_restored=True)
