"""The outbox of --notify. The script that ends a job writes to it, and the scheduler sends.

A message's subject is the digest of its address, a space, and a job's id or its owner and group.
"""

from typing import NamedTuple

from vramq.broker.jobs import JobRecord
from vramq.broker.specs import Model
from vramq.broker.states import STATES, State
from vramq.broker.store import keys
from vramq.broker.store.connection import Connection

_BATCH = 1000


class Delivery(Model):
    """What has become of a message."""

    tries: int = 0
    is_sent: bool = False
    error: str | None = None
    has_given_up: bool = False


class Message(NamedTuple):
    subject: str
    lease: int
    delivery: Delivery

    @property
    def address_digest(self) -> str:
        return self.subject.partition(" ")[0]


class Outbox:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def take(self, lease_s: float) -> Message | None:
        found = self._connection.script("take_message", round(1000 * lease_s))
        return Message(found[0], found[1], Delivery.loads(found[2] or "{}")) if found else None

    def settle(self, message: Message, delivery: Delivery | None, retry_s: float | None) -> None:
        """Removes the message, unless it is to be tried again after `retry_s`."""
        retry_ms = "" if retry_s is None else round(1000 * retry_s)
        text = delivery.dumps() if delivery else ""
        self._connection.script("settle_message", message.subject, message.lease, text, retry_ms)

    def ended_jobs(self, message: Message) -> dict[int, State]:
        """Returns the states of the message's jobs, or nothing while one of them has not ended."""
        digest, _, about = message.subject.partition(" ")
        is_group = "\n" in about
        # The newest come first, since those are the likeliest to be still waiting.
        ids = (
            self._connection.command("ZREVRANGE", keys.GROUP + about, 0, -1)
            if is_group
            else [about]
        )
        states = {}
        for start in range(0, len(ids), _BATCH):
            batch = ids[start : start + _BATCH]
            reads = [("HMGET", keys.JOB + id, "notify", "state", "finished_at") for id in batch]
            for id, row in zip(batch, self._connection.commands(reads, may_fail=True), strict=True):
                if isinstance(row, list) and row[0] == digest and row[1] in STATES:
                    if not row[2]:
                        return {}
                    states[int(id)] = row[1]
        return states

    def delivery(self, job: JobRecord) -> Delivery | None:
        """Returns None if the job has no --notify."""
        if not job.notify:
            return None
        about = f"{job.owner}\n{job.group}" if job.group else job.id
        text = self._connection.command("GET", f"{keys.DELIVERY}{job.notify} {about}")
        return Delivery.loads(text) if text and job.ended else Delivery()
