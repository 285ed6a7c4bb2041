"""Whether a Redis is set up to keep what it is given."""

import contextlib

from broker.errors import BrokerError
from broker.store.connection import Connection


def warnings(connection: Connection) -> list[str]:
    """Each with its fix. A server that hides its settings gets the benefit of the doubt."""
    found = []
    with contextlib.suppress(BrokerError):
        info = connection.command("INFO")
        if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
            found.append(
                f"Redis may evict jobs (maxmemory-policy {policy}). Set that to noeviction."
            )
        if not info.get("aof_enabled", True):
            found.append(
                "Redis does not persist each write, so its restart loses jobs. "
                "Set appendonly yes and appendfsync always."
            )
        elif connection.command("CONFIG GET", "appendfsync").get("appendfsync") == "no":
            found.append("Redis does not sync, so a power cut loses jobs. Set appendfsync always.")
    return found
