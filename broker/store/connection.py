"""The connection to Redis. It runs commands and scripts, and explains their errors to users."""

import contextlib
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.client import PubSub
from redis.retry import Retry

from vramq.broker.errors import BrokerError, InputError, OutageError, RefusalError
from vramq.broker.store import keys, scripts
from vramq.broker.store.raw_connections import RawConnections, Word, Words
from vramq.broker.text import without_password

LONGEST_BLOCK_S = 2
"""Blocking reads stay well below the socket timeout."""

ACL_FIX = "Give its user the rules `~vramq:* &* +@all -@dangerous +info`."

_SOCKET_TIMEOUT_S = 10
_CONNECT_TIMEOUT_S = 3
_MOST_SUBSCRIPTIONS = 10_000
_REFUSALS = re.compile(r"\b(MISCONF|OOM|READONLY|NOREPLICAS|MASTERDOWN)\b|maxmemory|read only")


def as_dict(pairs: Sequence[str]) -> dict[str, str]:
    """Converts a hash that a script returned as a flat list."""
    return dict(zip(pairs[::2], pairs[1::2], strict=True))


class Connection:
    def __init__(self, url: str, fix: Callable[[], str] | None, most_connections: int) -> None:
        self.url = url
        self._fix = fix or (lambda: "Start that Redis, or correct VRAMQ_URL or --url.")
        self._uuid: str | None = None
        try:
            pool = redis.ConnectionPool.from_url(
                url,
                max_connections=_MOST_SUBSCRIPTIONS,
                protocol=2,
                decode_responses=True,
                encoding_errors="surrogateescape",
                socket_timeout=_SOCKET_TIMEOUT_S,
                socket_connect_timeout=_CONNECT_TIMEOUT_S,
                # A listener sends nothing, so it would never learn that its server's host is gone.
                health_check_interval=30,
                # One more try replaces a stale connection. Callers decide about longer outages.
                retry=Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,)),
            )
            pool.connection_class(**pool.connection_kwargs)
        except (ValueError, TypeError, redis.RedisError):
            raise InputError(
                f"{without_password(url)} is not a Redis URL. "
                "Write it like redis://:PASSWORD@HOST:6379/0."
            ) from None
        # redis-py's client only makes subscriptions, and converts replies.
        self._redis: Any = redis.Redis.from_pool(pool)
        self._raw = RawConnections(
            lambda: pool.connection_class(**pool.connection_kwargs), most_connections
        )

    def open(self) -> str:
        """Checks the store's format, creating the store if there is none, and returns its UUID."""
        version, found = self._evaluate("open", (keys.FORMAT, uuid.uuid4().hex))
        if int(version) > keys.FORMAT:
            raise self._newer_format()
        self._uuid = found
        return str(found)

    @property
    def uuid(self) -> str:
        return self._uuid or self.open()

    def command(self, *words: Word) -> Any:
        return self.commands([words])[0]

    def raw(self, *words: Word) -> Any:
        """Runs a command, and returns the reply as Redis sent it."""
        self._open_once()
        with self.translating():
            return _checked(self._raw.call(words)[0])

    def commands(
        self, batch: Sequence[Words], *, atomic: bool = False, may_fail: bool = False
    ) -> list[Any]:
        """Runs commands in one round trip. With `may_fail`, errors are returned as replies."""
        self._open_once()
        with self.translating():
            if atomic:
                replies = [*map(_checked, self._raw.call(("MULTI",), *batch, ("EXEC",)))][-1]
            else:
                replies = self._raw.call(*batch) if batch else []
            return [
                self._converted(words[0], reply if may_fail else _checked(reply))
                for words, reply in zip(batch, replies, strict=True)
            ]

    def script(self, name: str, *arguments: Word, after: Words | None = None) -> Any:
        """Runs a script after the command `after`, in the same round trip and disk sync."""
        self._open_once()
        return self._evaluate(name, arguments, after)

    def now(self) -> int:
        seconds, microseconds = self.command("TIME")
        return int(seconds * 1000 + microseconds // 1000)

    @contextlib.contextmanager
    def subscription(self, channel: str) -> Iterator[PubSub]:
        """Yields a listener once Redis has confirmed the subscription."""
        with self.translating(), self._redis.pubsub() as listener:
            listener.subscribe(keys.LOGS + channel)
            listener.get_message(timeout=_SOCKET_TIMEOUT_S)
            yield listener

    def close(self) -> None:
        self._raw.close()
        self._redis.close()

    def _converted(self, command: Word, reply: Any) -> Any:
        convert = self._redis.response_callbacks.get(command)
        return convert(reply) if convert and not isinstance(reply, Exception) else reply

    def _open_once(self) -> None:
        if self._uuid is None:
            self.open()

    def _evaluate(self, name: str, arguments: Words, after: Words | None = None) -> Any:
        script, before = scripts.load(name), [after] if after else []
        try:
            try:
                return _checked(self._raw.call(*before, ("EVALSHA", script.sha, 0, *arguments))[-1])
            except redis.exceptions.NoScriptError:
                return _checked(self._raw.call(("EVAL", script.source, 0, *arguments))[0])
        except redis.RedisError as error:
            raise self._explain(error) from error

    @contextlib.contextmanager
    def translating(self) -> Iterator[None]:
        try:
            yield
        except redis.RedisError as error:
            raise self._explain(error) from error

    def _newer_format(self) -> BrokerError:
        return BrokerError(
            f"The store at {without_password(self.url)} was written by a newer vramq. "
            "Upgrade vramq on this host."
        )

    def _explain(self, error: redis.RedisError) -> BrokerError:
        where = f"Redis at {without_password(self.url)}"
        detail = str(error).split(". ")[-1 if "connecting" in str(error) else 0].rstrip(".")
        if isinstance(error, redis.exceptions.NoPermissionError) or "ACL failure" in str(error):
            return BrokerError(f"The ACL of {where} denies a request ({detail}). {ACL_FIX}")
        if isinstance(error, redis.AuthenticationError):
            return BrokerError(f"{where} refused the login. Correct the password in the URL.")
        if "NEWERFORMAT" in str(error):
            return self._newer_format()
        if isinstance(error, redis.ConnectionError | redis.TimeoutError) or "BUSY" in str(error):
            return OutageError(f"Cannot reach {where} ({detail}). {self._fix()}")
        if _REFUSALS.search(str(error)):
            return RefusalError(
                f"{where} refuses writes ({detail}). Give it disk space or memory; "
                "accepted jobs are kept."
            )
        return BrokerError(f"{where} answered with an error: {error}")


def _checked(reply: Any) -> Any:
    if isinstance(reply, Exception):
        raise reply
    return reply
