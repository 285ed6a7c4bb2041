"""Which running members are waiting for which jobs. A wait counts while its client repeats it."""

from collections import defaultdict
from collections.abc import Iterable

from broker.store import keys
from broker.store.connection import Connection

REPEAT_S = 5
_KEPT_MS = 3 * REPEAT_S * 1000


class Waits:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def note(self, token: str, ids: Iterable[int]) -> None:
        now = self._connection.now()
        self._connection.commands(
            [
                ("ZREMRANGEBYSCORE", keys.WAITS, "-inf", now - _KEPT_MS),
                *(("ZADD", keys.WAITS, now, f"{token} {id}") for id in ids),
                ("PEXPIRE", keys.WAITS, _KEPT_MS),
            ]
        )

    def current(self) -> dict[str, set[int]]:
        """The ids that each member waits for, by its token."""
        since = self._connection.now() - _KEPT_MS
        found = defaultdict(set)
        for entry in self._connection.command("ZRANGEBYSCORE", keys.WAITS, since, "+inf"):
            token, _, id = entry.rpartition(" ")
            found[token].add(int(id))
        return dict(found)
