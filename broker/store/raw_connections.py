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
        # A semaphore, without the cost of threading's.
        self._tickets: SimpleQueue[None] = SimpleQueue()
        for _ in range(most):
            self._tickets.put(None)

    def call(self, words: Words, after: Words | None = None) -> Any:
        """It may be sent twice, so it must be safe to repeat. `after` goes just before it."""
        self._tickets.get()
        line = None
        try:
            return _exchange(line := self._take(), words, after)
        except redis.ConnectionError:
            # It may only have gone stale.
            return _exchange(line, words, after)
        finally:
            if line:
                self._idle.append(line)
            self._tickets.put(None)

    def close(self) -> None:
        for line in self._idle:
            line.disconnect()

    def _take(self) -> Any:
        try:
            while (line := self._idle.pop()).pid != os.getpid():
                pass
        except IndexError:
            return self._connect()
        return line


def _exchange(line: Any, words: Words, after: Words | None) -> Any:
    try:
        line.send_packed_command(
            [_packed(after) + _packed(words) if after else _packed(words)], False
        )
        if after:
            with contextlib.suppress(redis.ResponseError):
                line.read_response()
        return line.read_response()
    except redis.ResponseError:
        raise
    except BaseException:
        # Its reply may still come, and must not be taken for the next one's.
        line.disconnect()
        raise


def _packed(words: Words) -> bytes:
    encoded = [w.encode(errors="surrogateescape") if isinstance(w, str) else w for w in words]
    return hiredis.pack_command(tuple(encoded))  # type: ignore[arg-type, no-any-return]
