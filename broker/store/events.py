"""The stream of changes to jobs. It is capped, so it tells when to look, not what is true."""

from vramq.broker.jobs import State
from vramq.broker.store import keys
from vramq.broker.store.connection import LONGEST_BLOCK_S, Connection

_BATCH = 2000


class Cursor:
    """Reads on from where the stream ended when the cursor was made."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        newest = connection.command("XREVRANGE", keys.EVENTS, "+", "-", "COUNT", 1)
        self._position: str = newest[0][0] if newest else "0-0"

    def read(self, timeout: float = LONGEST_BLOCK_S) -> dict[int, State | None] | None:
        """The latest state of the jobs that changed, or None if changes may have been missed."""
        block_ms = max(1, round(min(timeout, LONGEST_BLOCK_S) * 1000))
        reply, oldest = self._connection.commands(
            [
                (
                    "XREAD",
                    "COUNT",
                    _BATCH,
                    "BLOCK",
                    block_ms,
                    "STREAMS",
                    keys.EVENTS,
                    self._position,
                ),
                ("XRANGE", keys.EVENTS, "-", "+", "COUNT", 1),
            ]
        )
        entries = reply[0][1] if reply else []
        missed = bool(oldest) and _order(oldest[0][0]) > _order(self._position)
        if entries:
            self._position = entries[-1][0]
        if missed:
            return None
        return {
            id: event["state"]
            for _, event in entries
            for id in range(int(event.get("from") or event["job"]), int(event["job"]) + 1)
        }


class Events:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def cursor(self) -> Cursor:
        return Cursor(self._connection)


def _order(entry_id: str) -> list[int]:
    return [int(part) for part in entry_id.split("-")]
