"""The kombu transport of our workers. It speaks to the same Redis lists as kombu's own.

kombu's Redis transport holds six connections for each worker, which limited a Redis to about 900
cards. This one waits on one, and does all else on the connection of the worker's store.
"""

import contextlib
import json
import time
from collections.abc import Callable
from typing import Any, ClassVar

from kombu.transport import virtual
from kombu.utils.json import dumps
from redis.connection import parse_url

from vramq.broker.celery_app import CONTROL_EXCHANGE, CONTROL_QUEUES
from vramq.broker.errors import BrokerError, OutageError
from vramq.broker.store import keys
from vramq.broker.store.connection import LONGEST_BLOCK_S, Connection

NAME = f"{__name__}:Transport"

# This is how kombu joins the parts of a binding.
_SEPARATOR = "\x06\x16"
_RETRY_S = 0.2


def set_up(store: Connection, on_poll: Callable[[], None]) -> None:
    """Prepares the transport, which will call `on_poll` whenever it looks for a message."""
    Transport.store, Transport.waiting = store, Connection(store.url, None, 1)
    Transport.database = parse_url(store.url).get("db", 0)  # type: ignore[no-untyped-call]
    Transport.on_poll = on_poll


class _Channel(virtual.Channel):
    """Sends what Flower wants to know. None of it matters to a job, so an outage may drop it."""

    supports_fanout = True
    do_restore = False
    connection: "Transport"

    def _queue_bind(self, exchange: str, routing_key: str, pattern: str, queue: str) -> None:
        if exchange == CONTROL_EXCHANGE:
            self._send("SADD", keys.CELERY + CONTROL_QUEUES, queue)

    def get_table(self, exchange: str) -> list[Any]:
        bindings = self._send("SMEMBERS", f"{keys.CELERY}_kombu.binding.{exchange}")
        return [binding.split(_SEPARATOR) for binding in bindings or ()]

    def _put(self, queue: str, message: object, **_: object) -> None:
        self._send("LPUSH", keys.CELERY + queue, dumps(message))

    def _put_fanout(self, exchange: str, message: object, routing_key: str, **_: object) -> None:
        channel = f"{keys.CELERY}/{self.connection.database}.{exchange}/{routing_key}"
        self._send("PUBLISH", channel, dumps(message))

    def _delete(self, *_: object, **__: object) -> None:
        """Leaves the list in place, for the worker that takes over."""

    def _send(self, *words: str) -> Any:
        with contextlib.suppress(BrokerError):
            return self.connection.store.raw(*words)
        return None


class Transport(virtual.Transport):
    Channel = _Channel
    driver_type = driver_name = "redis"
    implements = virtual.Transport.implements.extend(
        asynchronous=False, exchange_type=frozenset(["direct", "fanout"])
    )
    store: ClassVar[Connection]
    waiting: ClassVar[Connection]
    database: ClassVar[int]
    on_poll: ClassVar[Callable[[], None]]

    def drain_events(self, connection: object, timeout: object = None, **_: object) -> None:
        """Delivers one message, or raises TimeoutError. An outage only makes it wait."""
        Transport.on_poll()
        lists = [keys.CELERY + queue for queue in self._callbacks or ()]
        try:
            popped = self.waiting.raw("BRPOP", *lists, LONGEST_BLOCK_S)
        except OutageError:
            popped = None
            time.sleep(_RETRY_S)
        if popped is None:
            raise TimeoutError
        self._deliver(json.loads(popped[1]), popped[0].removeprefix(keys.CELERY))
