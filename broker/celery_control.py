"""A kombu transport whose broadcasts also reach our workers, which read only lists."""

from typing import Any

from kombu.transport import redis
from kombu.utils.json import dumps

from vramq.broker.celery_app import CONTROL_EXCHANGE, CONTROL_QUEUES

# Flower waits one second for the answers. A worker that is away longer need not get the question.
_KEPT_S = 5


class _Channel(redis.Channel):
    def _put_fanout(self, exchange: str, message: Any, routing_key: str, **options: Any) -> None:
        # The workers of release 0.2.0 still listen.
        super()._put_fanout(exchange, message, routing_key, **options)  # type: ignore[misc]
        if exchange != CONTROL_EXCHANGE:
            return
        text = dumps(message)
        with self.conn_or_acquire() as client, client.pipeline() as pipeline:
            for queue in client.smembers(CONTROL_QUEUES):
                pipeline.lpush(queue.decode(), text).pexpire(queue.decode(), 1000 * _KEPT_S)
            pipeline.execute()


class Transport(redis.Transport):
    Channel = _Channel
