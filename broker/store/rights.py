"""Checks that a Redis user's ACL allows all that vramq and Celery will ask for."""

import json

from redis.connection import parse_url

from broker.errors import BrokerError
from broker.store import keys, scripts
from broker.store.connection import ACL_FIX, Connection, without_password

# Those of the Lua scripts are read from the scripts.
_COMMANDS = """
BLMOVE BLPOP BRPOP HKEYS MGET PING SUNION UNLINK XRANGE XREVRANGE XTRIM ZREMRANGEBYSCORE
ZREVRANGE ZREVRANGEBYSCORE
"""


def check(connection: Connection) -> None:
    """Otherwise a missing right would show only later, perhaps in the middle of a transition."""
    database = parse_url(connection.url).get("db", 0)  # type: ignore[no-untyped-call]
    celery = f"{keys.CELERY}/{database}"
    commands = [
        *sorted({*scripts.commands(), *_COMMANDS.split()} - {"TIME"}),
        *(["MULTI"], ["EXEC"], ["TIME"]),
        ["XREAD", "STREAMS", keys.EVENTS, "0"],
        ["LPUSH", keys.CELERY + "queue", "message"],
        ["SUBSCRIBE", keys.LOGS + "host"],
        ["PUBLISH", keys.LOGS + "host", "message"],
        ["PUBLISH", f"{celery}.celery.pidbox", "message"],
        ["PUBLISH", f"{celery}.celeryev/worker.heartbeat", "message"],
        # A pattern is allowed only if the ACL names that very pattern, or all channels.
        ["PSUBSCRIBE", f"{celery}.celery.pidbox"],
        ["PSUBSCRIBE", f"{celery}.celeryev/*"],
    ]
    if denied := connection.script("check_rights", json.dumps(commands)):
        raise BrokerError(
            f"The ACL of Redis at {without_password(connection.url)} denies "
            f"{', '.join(denied)}. {ACL_FIX}"
        )
