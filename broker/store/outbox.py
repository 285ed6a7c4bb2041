"""The outbox of --notify. The script that ends a job writes to it, and the scheduler sends.

A message's subject is the digest of its address, a space, and a job's id or its owner and group.
Each address is a receiver, which gets one message at a time.
"""

import uuid
from typing import NamedTuple

from vramq.broker.model.jobs import JobRecord
from vramq.broker.model.specs import Model
from vramq.broker.model.states import STATES, State
from vramq.broker.store import keys
from vramq.broker.store.connection import Connection, as_dict

_BATCH = 1000


class Delivery(Model):
    """What has become of a message."""

    tries: int = 0
    is_sent: bool = False
    error: str | None = None
    has_given_up: bool = False


class Message(NamedTuple):
    subject: str
    lease: str
    delivery: Delivery

    @property
    def address_digest(self) -> str:
        return self.subject.partition(" ")[0]


class Outbox:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def due_receivers(self) -> dict[str, str]:
        """Returns the addresses that may be sent a message now, by digest. Expired ones are ''."""
        return as_dict(self._connection.script("due_receivers"))

    def take(self, address_digest: str, lease_s: float) -> Message | None:
        lease = uuid.uuid4().hex
        found = self._connection.script("take_message", address_digest, lease, _ms(lease_s))
        return Message(found[0], lease, Delivery.loads(found[1] or "{}")) if found else None

    def settle(
        self, message: Message, delivery: Delivery | None, retry_s: float | None, pause_s: float
    ) -> None:
        """Pauses the receiver, and removes the message unless it is to go again after `retry_s`."""
        retry_ms = "" if retry_s is None else _ms(retry_s)
        text = delivery.dumps() if delivery else ""
        self._connection.script(
            "settle_message", message.subject, message.lease, text, retry_ms, _ms(pause_s)
        )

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
        about = job.group_key if job.group else job.id
        text = self._connection.command("GET", f"{keys.DELIVERY}{job.notify} {about}")
        return Delivery.loads(text) if text and job.ended else Delivery()


def _ms(seconds: float) -> int:
    return round(1000 * seconds)
