"""The connection to Redis. It runs commands and scripts, and explains their errors to users."""

import contextlib
import functools
import re
import secrets
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import redis
from redis.backoff import NoBackoff
from redis.client import PubSub
from redis.retry import Retry

from vramq.broker.errors import (
    BrokerError,
    InputError,
    OlderFormatError,
    OutageError,
    RefusalError,
)
from vramq.broker.store import keys, scripts
from vramq.broker.text import without_password

T = TypeVar("T")
Word = str | bytes | int | float
Words = Sequence[Word]

LONGEST_BLOCK_S = 2
"""Blocking reads stay well below the socket timeout."""

ACL_FIX = "Give its user the rules `~vramq:* &* +@all -@dangerous +info`."

_SOCKET_TIMEOUT_S = 10
_CONNECT_TIMEOUT_S = 3
_NO_LIMIT = 1 << 30
_REFUSALS = re.compile(r"\b(MISCONF|OOM|NOREPLICAS)\b|maxmemory")
_HUNG_UP = re.compile(r"reset by peer|closed by server")
_REJOIN = "Use the URL that `up` or `rotate` printed last on the queue's first host."
_NEEDS_TLS = "A queue's --listen needs the rediss:// URL that `up` prints there."
_NOT_PRIMARY = re.compile(r"against a read only|Link with MASTER is down|master -> replica")


def as_dict(pairs: Sequence[str]) -> dict[str, str]:
    """Converts a hash that a script returned as a flat list."""
    return dict(zip(pairs[::2], pairs[1::2], strict=True))


class _CurrentPassword(redis.CredentialProvider):
    def __init__(self, read: Callable[[], str], at_first: str) -> None:
        self._read, self._at_first = read, at_first

    def get_credentials(self) -> tuple[str]:
        return (self._read() or self._at_first,)


def _client(url: str, most_connections: int | None, password: Callable[[], str] | None) -> Any:
    options: dict[str, Any] = {
        "protocol": 2,
        "decode_responses": True,
        "encoding_errors": "surrogateescape",
        "socket_timeout": _SOCKET_TIMEOUT_S,
        "socket_connect_timeout": _CONNECT_TIMEOUT_S,
        # A listener sends nothing, so it would never learn that its server's host is gone.
        "health_check_interval": 30,
        # One more try replaces a stale connection. Callers decide about longer outages.
        "retry": Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,)),
        "max_connections": most_connections or _NO_LIMIT,
    }
    try:
        # Ctrl-C can leave a blocking pool locked for good, so only workers use one.
        pool = (
            redis.BlockingConnectionPool.from_url(url, timeout=None, **options)
            if most_connections
            else redis.ConnectionPool.from_url(url, **options)
        )
        if password:
            at_first = pool.connection_kwargs.pop("password")
            pool.connection_kwargs["credential_provider"] = _CurrentPassword(password, at_first)
        pool.connection_class(**pool.connection_kwargs)
    except (ValueError, TypeError, redis.RedisError):
        raise InputError(
            f"{without_password(url)} is not a Redis URL. "
            "Write it like redis://:PASSWORD@HOST:6379/0."
        ) from None
    return redis.Redis.from_pool(pool)


class Connection:
    def __init__(
        self,
        url: str,
        fix: Callable[[], str] | None,
        most_connections: int | None,
        password: Callable[[], str] | None = None,
    ) -> None:
        """With `most_connections`, a command waits for a free one. Subscriptions do not count.

        `password` is asked at each new connection, so that a client outlives `vramq rotate`.
        """
        self.url = url
        self._fix = fix or (lambda: "Start that Redis, or correct VRAMQ_URL or --url.")
        self._uuid: str | None = None
        self._redis = _client(url, most_connections, password)
        self._subscriber = _client(url, None, password)
        self._script = functools.cache(lambda name: self._redis.register_script(scripts.load(name)))

    def open(self, *, to_migrate: bool = False) -> str:
        """Checks the store's format, creating the store if there is none, and returns its UUID."""
        found = self._evaluate("open", [uuid.uuid4().hex])
        if isinstance(found, str):
            raise BrokerError(
                f"Redis at {without_password(self.url)} is version {found}, and vramq needs 6.2 or "
                "later. Upgrade it, or leave out the URL to get a private Redis."
            )
        version, store_uuid, migration = found
        if int(version) > keys.FORMAT:
            raise self._newer_format()
        if (int(version) < keys.FORMAT or migration) and not to_migrate:
            raise self._older_format()
        self._uuid = store_uuid
        return str(store_uuid)

    @property
    def uuid(self) -> str:
        return self._uuid or self.open()

    def command(self, *words: Word) -> Any:
        self._open_once()
        return self._call(lambda: self._redis.execute_command(words[0], *_encoded(words[1:])))

    def commands(self, batch: Sequence[Words], *, may_fail: bool = False) -> list[Any]:
        """Runs commands in one round trip. With `may_fail`, errors are returned as replies.

        They may run twice, so a write that must not be repeated needs `script_once`.
        """

        def run() -> list[Any]:
            replies: list[Any] = self._pipeline(batch).execute(raise_on_error=False)
            for reply in replies:
                if isinstance(reply, Exception) and (not may_fail or _is_from_replica(reply)):
                    raise reply
            return replies

        self._open_once()
        return self._call(run)

    def together(self, batch: Sequence[Words]) -> list[Any]:
        """Runs commands with no others between them, even if Redis is over its maxmemory."""
        flat = (word for words in batch for word in (len(words), *words))
        replies = zip(batch, self.script("together", *flat), strict=True)
        return [self._converted(words[0], reply) for words, reply in replies]

    def script(self, name: str, *arguments: Word, after: Words | None = None) -> Any:
        """Runs a script after the command `after`, in the same round trip and disk sync."""
        self._open_once()
        return self._evaluate(name, arguments, after)

    def script_once(self, name: str, *arguments: Word) -> Any:
        """Runs a script that calls Lua's `once`, and so has no effect if it is repeated."""
        return self.script(name, *arguments, secrets.token_hex(8))

    def now(self) -> int:
        seconds, microseconds = self.command("TIME")
        return int(seconds * 1000 + microseconds // 1000)

    @contextlib.contextmanager
    def subscription(self, channel: str) -> Iterator[PubSub]:
        """Yields a listener once Redis has confirmed the subscription."""
        with self.translating(), self._subscriber.pubsub() as listener:
            listener.subscribe(channel)
            listener.get_message(timeout=_SOCKET_TIMEOUT_S)
            yield listener

    def close(self) -> None:
        self._redis.close()
        self._subscriber.close()

    def _pipeline(self, batch: Sequence[Words]) -> Any:
        pipeline = self._redis.pipeline(transaction=False)
        for command, *arguments in batch:
            pipeline.execute_command(command, *_encoded(arguments))
        return pipeline

    def _call(self, request: Callable[[], T]) -> T:
        with self.translating():
            try:
                return request()
            except redis.ResponseError as error:
                if not _is_from_replica(error):
                    raise
            except (KeyboardInterrupt, SystemExit):
                # The reply may still arrive, and must not be read as the next command's reply.
                self._redis.connection_pool.disconnect(inuse_connections=False)
                raise
            # The address may lead to a new primary by now. The subscriptions must move too.
            self._redis.connection_pool.disconnect(inuse_connections=False)
            self._subscriber.connection_pool.disconnect()
            return request()

    def _converted(self, command: Word, reply: Any) -> Any:
        convert = self._redis.response_callbacks.get(command)
        return convert(reply) if convert else reply

    def _open_once(self) -> None:
        if self._uuid is None:
            self.open()

    def _evaluate(self, name: str, arguments: Words, after: Words | None = None) -> Any:
        script, encoded = self._script(name), _encoded(arguments)

        def run() -> Any:
            if after:
                # Given a pipeline, the script would first ask whether Redis has it.
                pipeline = self._pipeline([after]).evalsha(script.sha, 0, *encoded)
                with contextlib.suppress(redis.exceptions.NoScriptError):
                    return _checked(pipeline.execute(raise_on_error=False)[-1])
            return script(args=encoded)

        return self._call(run)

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

    def _older_format(self) -> BrokerError:
        return OlderFormatError(
            f"The store at {without_password(self.url)} is from an earlier vramq. "
            "Run `vramq up` to migrate it."
        )

    def _explain(self, error: redis.RedisError) -> BrokerError:
        where = f"Redis at {without_password(self.url)}"
        detail = str(error).split(". ")[-1 if "connecting" in str(error) else 0].rstrip(".")
        if isinstance(error, redis.exceptions.NoPermissionError) or "ACL failure" in str(error):
            return BrokerError(f"The ACL of {where} denies a request ({detail}). {ACL_FIX}")
        if isinstance(error, redis.AuthenticationError):
            return BrokerError(f"{where} refused the login. Correct the password in the URL.")
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            cause = re.search(r"verify failed: ([^(]*)|$", str(error))
            why = ((cause and cause[1]) or "it is not trusted").strip(". ")
            return OutageError(f"{where} has another certificate than expected ({why}). {_REJOIN}")
        if self.url.startswith("redis://") and _HUNG_UP.search(str(error)):
            return OutageError(f"Cannot reach {where} ({detail}). {self._fix()} {_NEEDS_TLS}")
        if "NEWERFORMAT" in str(error):
            return self._newer_format()
        if "OLDERFORMAT" in str(error):
            return self._older_format()
        if _is_from_replica(error):
            return RefusalError(
                f"{where} refuses writes, since it is a replica. Give the address of the primary."
            )
        if isinstance(error, redis.ConnectionError | redis.TimeoutError) or "BUSY" in str(error):
            return OutageError(f"Cannot reach {where} ({detail}). {self._fix()}")
        if _REFUSALS.search(str(error)):
            return RefusalError(
                f"{where} refuses writes ({detail}). Give it disk space or memory; "
                "accepted jobs are kept."
            )
        return BrokerError(f"{where} answered with an error: {error}")


def _is_from_replica(error: Exception) -> bool:
    return _NOT_PRIMARY.search(str(error)) is not None


def _checked(reply: Any) -> Any:
    if isinstance(reply, Exception):
        raise reply
    return reply


def _encoded(words: Words) -> list[Word]:
    """Encodes the text that may hold bytes which are not UTF-8, since hiredis would refuse it."""
    return [
        word.encode(errors="surrogateescape") if type(word) is str and not word.isascii() else word
        for word in words
    ]
