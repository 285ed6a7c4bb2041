"""What a worker asks of the store about the members on its host."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from vramq.broker.jobs import Assignment, Member, Outcome, Progress
from vramq.broker.specs import Model, Spec
from vramq.broker.store.connection import Connection, as_dict
from vramq.broker.store.hosts import HostIdentity, UnregisteredError, parse_assignment


class PortTakenError(Exception):
    """Another member on this host holds the port."""


class Claim(NamedTuple):
    job: int
    attempt: int
    member: Member
    spec: Spec
    environment: Mapping[str, str] | None
    world_size: int = 1
    layers: int | None = None
    """Of the whole model."""
    sources: str | None = None
    snapshot: str | None = None
    """Digests of blobs."""


class Report(Model):
    """What is new about a running member."""

    pid: int | None = None
    prepared: bool | None = None
    progress: Progress | None = None
    figures: str | None = None
    """As JSON, which Lua leaves alone."""
    changed_code: str | None = None


class Members:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        # Its digest and its variables. Like jobs share one, and it is most of a claim.
        self._last_environment: tuple[str, Mapping[str, str]] = ("", {})

    def assigned(self, host_id: HostIdentity) -> dict[str, Assignment]:
        """The members that hold bookings on this host, by token."""
        rows = as_dict(self._script("assigned", host_id))
        return {token: found for token, text in rows.items() if (found := parse_assignment(text))}

    def claim(
        self, host_id: HostIdentity, token: str, spool_id: str, port: int, log: str
    ) -> Claim | None:
        """None if the member is not wanted. An earlier claim stands, and is what comes back."""
        known, variables = self._last_environment
        reply = self._script("claim", host_id, token, spool_id, port, log, known)
        if reply == "port taken":
            raise PortTakenError
        if reply is None:
            return None
        job, attempt, member, spec, digest, environment, *rest = reply
        if environment:
            variables = json.loads(environment)
            self._last_environment = digest, variables
        captured = variables if digest else None
        return Claim(job, attempt, Member.loads(member), Spec.loads(spec), captured, *rest)

    def report(
        self, host_id: HostIdentity, token: str, report: Report, tail: bytes = b""
    ) -> Member | None:
        """Returns the member as the store has it, or None if it is not wanted."""
        reply = self._script("report", host_id, token, report.dumps(), tail)
        return Member.loads(reply) if reply else None

    def finish(
        self,
        host_id: HostIdentity,
        token: str,
        outcome: Outcome,
        *,
        report: Report | None = None,
        tail: bytes = b"",
        result: bytes = b"",
    ) -> None:
        """Frees the member's bookings. Call it only when all its processes are gone."""
        news = report.dumps() if report else "{}"
        self._script("finish", host_id, token, outcome.dumps(), news, tail, result)

    def _script(self, name: str, host_id: HostIdentity, *arguments: str | bytes | int) -> Any:
        reply = self._connection.script(name, *host_id, *arguments)
        if reply == "unregistered":
            raise UnregisteredError(host_id)
        return reply
