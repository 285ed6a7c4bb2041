"""Bare connections, which cost a fraction of what redis-py's client and pool do."""

import os
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

import hiredis
import redis

Word = str | bytes | int | float
Words = Sequence[Word]


class RawConnections:
    def __init__(self, connect: Callable[[], Any], most: int) -> None:
        self._connect = connect
        self._idle: list[Any] = []
        # This queue acts as a semaphore, and is faster than threading.Semaphore.
        self._tickets: SimpleQueue[None] = SimpleQueue()
        for _ in range(most):
            self._tickets.put(None)

    def call(self, *commands: Words) -> list[Any]:
        """Returns the replies, errors included. If a reply is lost, the commands may run twice."""
        self._tickets.get()
        connection = None
        try:
            connection = self._take()
            return _exchange(connection, commands)
        except redis.ConnectionError:
            # The connection may only have gone stale, so the commands are tried once more.
            return _exchange(connection, commands)
        finally:
            if connection:
                self._idle.append(connection)
            self._tickets.put(None)

    def close(self) -> None:
        for connection in self._idle:
            connection.disconnect()

    def _take(self) -> Any:
        """Returns an idle connection or a new one. Those inherited through a fork are dropped."""
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return self._connect()
            if connection.pid == os.getpid():
                return connection


def _exchange(connection: Any, commands: Sequence[Words]) -> list[Any]:
    try:
        connection.send_packed_command([b"".join(map(_packed, commands))], check_health=False)
        return [_reply(connection) for _ in commands]
    except BaseException:
        # The reply may still arrive, and must not be read as the next command's reply.
        connection.disconnect()
        raise


def _reply(connection: Any) -> Any:
    try:
        return connection.read_response()
    except redis.ResponseError as error:
        return error


def _packed(words: Words) -> bytes:
    encoded = [w.encode(errors="surrogateescape") if isinstance(w, str) else w for w in words]
    return hiredis.pack_command(tuple(encoded))  # type: ignore[arg-type, no-any-return]
