"""The record of what admins have done."""

from vramq.broker.specs import Model
from vramq.broker.store import keys
from vramq.broker.store.connection import Connection
from vramq.broker.text import printable

MOST_ENTRIES = 100_000
_LONGEST_ACTION = 500


class AuditEntry(Model):
    at: int
    user: str
    action: str


class Audit:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def record(self, user: str, action: str) -> None:
        now = self._connection.now()
        entry = AuditEntry(at=now, user=user, action=printable(action, _LONGEST_ACTION))
        self._connection.commands(
            [("RPUSH", keys.AUDIT, entry.dumps()), ("LTRIM", keys.AUDIT, -MOST_ENTRIES, -1)]
        )

    def latest(self, number: int) -> list[AuditEntry]:
        """Returns the last entries, oldest first."""
        texts = self._connection.command("LRANGE", keys.AUDIT, -max(1, number), -1)
        return [AuditEntry.loads(text) for text in texts]
