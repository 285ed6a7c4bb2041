"""Reports and lists faults: records that were skipped since reading or using them failed."""

from vramq.broker.constants import FAULT_SHOWN_MS
from vramq.broker.store import keys
from vramq.broker.store.connection import Connection

UNREADABLE = (ValueError, KeyError, TypeError, AttributeError, RecursionError)
"""The exceptions that parsing a damaged record can raise."""

_MOST_SHOWN = 5


class Faults:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def report(self, sentence: str) -> None:
        self._connection.script("report_fault", sentence)

    def recent(self) -> list[str]:
        """Returns the latest few faults of the last ten minutes as sentences, newest first."""
        since = self._connection.now() - FAULT_SHOWN_MS
        words = ("ZREVRANGEBYSCORE", keys.FAULTS, "+inf", since, "LIMIT", 0, _MOST_SHOWN)
        return list(self._connection.command(*words))
