"""Bare connections for the calls that every job makes, without redis-py's client and pool."""

import contextlib
import os
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import hiredis
import redis

Word = str | bytes | int | float
Words = tuple[Word, ...]


class RawConnections:
    def __init__(self, connect: Callable[[], Any], most: int) -> None:
        self._connect = connect
        self._idle: list[Any] = []
        # This queue acts as a semaphore, and is faster than threading.Semaphore.
        self._tickets: SimpleQueue[None] = SimpleQueue()
        for _ in range(most):
            self._tickets.put(None)

    def call(self, words: Words, after: Words | None = None) -> Any:
        """Sends `after` and then a command, which must be safe to repeat. Returns the reply."""
        self._tickets.get()
        connection = None
        try:
            connection = self._take()
            return _exchange(connection, words, after)
        except redis.ConnectionError:
            # The connection may only have gone stale, so the command is tried once more.
            return _exchange(connection, words, after)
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


def _exchange(connection: Any, words: Words, after: Words | None) -> Any:
    try:
        packed = _packed(after) + _packed(words) if after else _packed(words)
        connection.send_packed_command([packed], check_health=False)
        if after:
            with contextlib.suppress(redis.ResponseError):
                connection.read_response()
        return connection.read_response()
    except redis.ResponseError:
        raise
    except BaseException:
        # The reply may still arrive, and must not be read as the next command's reply.
        connection.disconnect()
        raise


def _packed(words: Words) -> bytes:
    encoded = [w.encode(errors="surrogateescape") if isinstance(w, str) else w for w in words]
    return hiredis.pack_command(tuple(encoded))  # type: ignore[arg-type, no-any-return]
