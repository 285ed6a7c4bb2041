"""The stream of changes to jobs. It is capped, so readers use it only to learn when to look."""

from vramq.broker.model.states import State
from vramq.broker.store import keys
from vramq.broker.store.connection import LONGEST_BLOCK_S, Connection

_BATCH = 2000


class Cursor:
    """A position in the stream. It starts at the end, and so sees only later changes."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        newest = connection.command("XREVRANGE", keys.EVENTS, "+", "-", "COUNT", 1)
        self._position: str = newest[0][0] if newest else "0-0"

    def read(self, timeout: float = LONGEST_BLOCK_S) -> dict[int, State | None] | None:
        """Returns the state of each job that changed, or None if changes may have been missed."""
        block_ms = max(1, round(min(timeout, LONGEST_BLOCK_S) * 1000))
        read = ("XREAD", "COUNT", _BATCH, "BLOCK", block_ms, "STREAMS", keys.EVENTS, self._position)
        read_oldest = ("XRANGE", keys.EVENTS, "-", "+", "COUNT", 1)
        reply, oldest = self._connection.commands([read, read_oldest])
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
