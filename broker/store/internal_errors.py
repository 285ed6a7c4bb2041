"""Reports and lists internal errors: records that were skipped, since using them failed."""

from vramq.broker.model.constants import ERROR_SHOWN_MS
from vramq.broker.store import keys
from vramq.broker.store.connection import Connection

UNREADABLE = (ValueError, KeyError, TypeError, AttributeError, RecursionError)
"""The exceptions that parsing a damaged record can raise."""

_MOST_SHOWN = 5


class InternalErrors:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def report(self, sentence: str) -> None:
        self._connection.script("report_internal_error", sentence)

    def recent(self) -> list[str]:
        """Returns the latest few errors of the last ten minutes as sentences, newest first."""
        since = self._connection.now() - ERROR_SHOWN_MS
        words = ("ZREVRANGEBYSCORE", keys.INTERNAL_ERRORS, "+inf", since, "LIMIT", 0, _MOST_SHOWN)
        return list(self._connection.command(*words))
