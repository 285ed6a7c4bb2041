"""The operations of a worker on the members of its host."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from vramq.broker.model.attempts import Member, Outcome, Progress
from vramq.broker.model.placements import Assignment
from vramq.broker.model.specs import Model, Spec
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
    """The number of layers in the whole model."""
    sources: str | None = None
    snapshot: str | None = None
    """`sources` and `snapshot` are the digests of blobs."""
    owner: str = ""
    payloads: Sequence[str] = ()
    """The digests of the blobs that hold an Executor's call."""
    script: str | None = None
    """The digest of the blob that holds the copy of its script."""
    first_id: str | None = None
    hosts: Sequence[str] = ()
    uid: int | None = None
    missing: str | None = None
    """The field of the job whose blob the store no longer has."""
    upload: str | None = None
    """The digest of the blob that holds the Payload of its folder."""


class Report(Model):
    """What is new about a running member."""

    pid: int | None = None
    prepared: bool | None = None
    progress: Progress | None = None
    figures: str | None = None
    """The job's figures as JSON text, which Lua stores without parsing."""
    history: str | None = None
    """Their `History`, likewise."""
    changed_code: str | None = None


class Members:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def assigned(self, host_id: HostIdentity) -> dict[str, Assignment]:
        """Returns the members that hold bookings on this host, by token."""
        rows = as_dict(self._script("assigned", host_id))
        parsed = {token: parse_assignment(text) for token, text in rows.items()}
        return {token: assignment for token, assignment in parsed.items() if assignment}

    def claim(
        self, host_id: HostIdentity, token: str, spool_id: str, port: int, log: str
    ) -> Claim | None:
        """Claims a member, or returns its earlier claim. Returns None if it is not wanted."""
        reply = self._script("claim", host_id, token, spool_id, port, log)
        if reply == "port taken":
            raise PortTakenError
        if reply is None:
            return None
        job, attempt, member, spec, environment, *rest = reply
        captured = json.loads(environment) if environment else None
        return Claim(job, attempt, Member.loads(member), Spec.loads(spec), captured, *rest)

    def report(
        self,
        host_id: HostIdentity,
        token: str,
        report: Report,
        tail: bytes = b"",
        ran_ms: int | None = None,
    ) -> Member | None:
        """Returns the member as the store has it, or None if it is not wanted."""
        run_time = "" if ran_ms is None else ran_ms
        reply = self._script("report", host_id, token, report.dumps(), tail, run_time)
        return Member.loads(reply) if reply else None

    def copy_job(self, host_id: HostIdentity, token: str) -> bytes | None:
        """Returns what `adopt` needs of a member's job, or None if that is not complete yet."""
        text: str | None = self._connection.script("restore/copy_job", host_id.name, token)
        return text.encode(errors="surrogateescape") if text else None

    def adopt(
        self,
        token: str,
        copy: bytes,
        *,
        is_found: bool,
        time_s: float | None = None,
        signals: Sequence[tuple[int, str]] = (),
    ) -> bool:
        """Tells a restored store of a member in the spool. Returns False if it must be stopped."""
        told = json.dumps({"signals": signals} | ({"time_s": time_s} if time_s else {}))
        return not self._connection.script("restore/adopt", token, copy, int(is_found), told)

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
