"""Records which running members wait for which jobs. A wait expires unless it is repeated."""

from collections import defaultdict
from collections.abc import Iterable

from vramq.broker.model.specs import Model
from vramq.broker.store import keys
from vramq.broker.store.connection import Connection
from vramq.broker.text import id_ranges

REPEAT_S = 5
_KEPT_MS = 3 * REPEAT_S * 1000


class Deadlock(Model):
    waiting: list[int]
    """The running jobs that hold the room."""
    blocked: list[int]
    """The queued jobs that they wait for."""

    def involves(self, job_id: int) -> bool:
        return job_id in self.waiting or job_id in self.blocked

    def describe(self) -> str:
        waiting, blocked = id_ranges(self.waiting), id_ranges(self.blocked)
        return (
            f"Deadlock: job {waiting} is waiting for job {blocked}, "
            "which cannot start until a waiting job ends. Cancel a waiting job, and submit jobs "
            "that mostly wait with --gpus 0 --cpus 0.1, outside any --max-running."
        )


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
        """Returns the ids that each member waits for, by its token."""
        since = self._connection.now() - _KEPT_MS
        found = defaultdict(set)
        for entry in self._connection.command("ZRANGEBYSCORE", keys.WAITS, since, "+inf"):
            token, _, id = entry.rpartition(" ")
            found[token].add(int(id))
        return dict(found)

    def deadlock(self) -> Deadlock | None:
        """Returns the deadlock that the scheduler last found, if any."""
        text = self._connection.command("GET", keys.DEADLOCK)
        return Deadlock.loads(text) if text else None

    def set_deadlock(self, deadlock: Deadlock | None, kept_s: float) -> None:
        if deadlock:
            self._connection.command("SET", keys.DEADLOCK, deadlock.dumps(), "EX", round(kept_s))
        else:
            self._connection.command("DEL", keys.DEADLOCK)
