"""Bare connections for the calls that every job makes.

redis-py's client and pool cost about as much CPU again as the call itself.
"""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any

import redis

Words = tuple[object, ...]


class Lines:
    def __init__(self, connect: Callable[[], Any], most: int) -> None:
        self._connect = connect
        self._room = threading.Semaphore(most)
        self._idle: list[Any] = []

    def call(self, *words: object, after: Words | None = None) -> Any:
        """It may be sent twice, so it must be safe to repeat. `after` goes just before it."""
        with self._room:
            line = self._take()
            try:
                try:
                    return _exchange(line, words, after)
                except redis.ConnectionError:
                    # It may only have gone stale.
                    return _exchange(line, words, after)
            finally:
                self._idle.append(line)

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
        line.send_packed_command(line.pack_commands([after, words] if after else [words]), False)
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
