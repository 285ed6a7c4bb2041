"""Checks that a Redis server allows what vramq and Celery need, and stores jobs durably."""

import contextlib
import json

from redis.connection import parse_url

from vramq.broker.errors import BrokerError
from vramq.broker.store import keys, scripts
from vramq.broker.store.connection import ACL_FIX, Connection
from vramq.broker.text import without_password

# These are the commands that Python sends. The Lua scripts' commands are read from the scripts.
_COMMANDS = """
BLMOVE BLPOP BRPOP HKEYS HVALS MGET PING UNLINK XRANGE XREVRANGE XTRIM
ZREMRANGEBYSCORE ZREVRANGE ZREVRANGEBYSCORE
"""


def check_rights(connection: Connection) -> None:
    """Raises if the ACL lacks a right, which could otherwise fail a transition halfway."""
    database = parse_url(connection.url).get("db", 0)  # type: ignore[no-untyped-call]
    celery = f"{keys.CELERY}/{database}"
    commands = [
        *sorted({*scripts.commands(), *_COMMANDS.split()} - {"TIME"}),
        ["MULTI"],
        ["EXEC"],
        ["TIME"],
        ["XREAD", "STREAMS", keys.EVENTS, "0"],
        ["LPUSH", keys.CELERY + "queue", "message"],
        ["SUBSCRIBE", keys.RELAY + "host"],
        ["PUBLISH", keys.RELAY + "host", "message"],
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


def durability_warnings(connection: Connection) -> list[str]:
    """Returns a warning for each setting that may lose jobs, unless the server hides it."""
    found = []
    with contextlib.suppress(BrokerError):
        info = connection.command("INFO")
        policy = info.get("maxmemory_policy", "noeviction")
        if policy != "noeviction":
            found.append(
                f"Redis may evict jobs (maxmemory-policy {policy}). Set that to noeviction."
            )
        if not info.get("aof_enabled", True):
            found.append(
                "Redis does not persist each write, so its restart loses jobs. "
                "Set appendonly yes and appendfsync always."
            )
        elif connection.command("CONFIG", "GET", "appendfsync")[1:] == ["no"]:
            found.append("Redis does not sync, so a power cut loses jobs. Set appendfsync always.")
    return found
