"""Reads and writes the logs and payloads of any host, a chunk at a time.

The chunks travel over channels, so none passes through Redis's memory limit or its disk.
"""

import base64
import json
import re
import secrets
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vramq.broker.errors import Error, JobError, OutageError
from vramq.broker.host.log_files import Chunk, read_chunk
from vramq.broker.model.attempts import Member
from vramq.broker.store import keys
from vramq.broker.store.connection import LONGEST_BLOCK_S, Connection

# A reader of a log has its stored end to fall back on, and a payload is synced to the disk.
_LOG_TIMEOUT_S = 5
_PAYLOAD_TIMEOUT_S = 20

Message = dict[str, Any]
"""A request names a `log`, a `payload` or a job's `outputs`. A chunk's `data` is in base64."""


class OfflineError(JobError):
    """The host that keeps a payload is offline."""


class Relay:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.only_under: Path | None = None
        """If this state folder is set, a log is read from this machine only if it lies there."""

    def read_log(self, member: Member, offset: int) -> Chunk | None:
        """Returns a chunk of a log, or None if its host does not answer or no longer has it."""
        # The name holds the member's random token, so a file at this path is the log.
        if self._may_open(member.log or "") and (chunk := read_chunk(member.log or "", offset)):
            return chunk
        request = {"log": member.token, "offset": offset}
        reply = self._ask(self._name_now(member.host), request, _LOG_TIMEOUT_S)
        return Chunk(base64.b64decode(reply["data"]), reply["next_offset"]) if reply else None

    def read_payload(self, host: str, name: str, offset: int) -> str:
        """Returns a chunk. Raises OutageError if that is worth trying again, and else JobError."""
        host = self._name_now(host)
        reply = self._ask(host, {"payload": name, "offset": offset}, _PAYLOAD_TIMEOUT_S)
        if reply is None:
            if self._connection.command("HGET", keys.HOST + host, "status") in (None, "offline"):
                raise OfflineError(
                    f"The job's data is on {host}, which is offline. Try again later."
                )
            raise OutageError(f"The job's data is on {host}, which does not answer just now.")
        if not reply.get("data"):
            raise JobError(f"{host} no longer has the job's data. Submit it again.")
        return str(reply["data"])

    def write_payload(
        self, host: str, name: str, owner: str, size: int, offset: int, data: str
    ) -> int | None:
        """Returns how much of the file the host now has, or None if the host does not answer."""
        request = {"payload": name, "owner": owner, "size": size, "offset": offset, "data": data}
        reply = self._ask(host, request, _PAYLOAD_TIMEOUT_S)
        if reply and "error" in reply:
            raise Error(
                f"{host} cannot keep the job's data: {reply['error']}. "
                "Free space there, as with `vramq rm`."
            )
        return reply["size"] if reply else None

    def read_outputs(self, host: str, request: Message) -> str:
        """Returns a chunk of what a job wrote in its folder. It may be empty for now."""
        host = self._name_now(host)
        reply = self._ask(host, request, _PAYLOAD_TIMEOUT_S)
        if reply is None:
            raise OutageError(f"The job's files are on {host}, which does not answer just now.")
        if "error" in reply:
            raise JobError(f"Cannot fetch from {host}: {reply['error']}.")
        return str(reply["data"])

    def serve(
        self, host: str, answer: Callable[[Message], Message], closing: threading.Event
    ) -> None:
        """Answers the requests for this host's files until told to close."""
        with self._connection.subscription(self._channel(host)) as listener:
            while not closing.is_set():
                message = listener.get_message(timeout=LONGEST_BLOCK_S)
                if message and message["type"] == "message":
                    request = json.loads(message["data"])
                    self._publish(request["reader"], answer(request))

    def _ask(self, host: str, request: Message, timeout_s: float) -> Message | None:
        reader = self._channel(secrets.token_hex(16))
        with self._connection.subscription(reader) as listener:
            if not self._publish(self._channel(host), request | {"reader": reader}):
                return None
            reply = listener.get_message(timeout=timeout_s)
        return json.loads(reply["data"]) if reply and reply["type"] == "message" else None

    def _name_now(self, host: str) -> str:
        return self._connection.command("HGET", keys.RENAMED, host) or host

    def _may_open(self, path: str) -> bool:
        # A queue that was moved to shared mode names logs in folders that a user still controls.
        if self.only_under is None:
            return True
        in_home = re.escape(str(self.only_under)) + r"/hosts/\w[\w.-]*/\w+/logs/[\w-]+\.log"
        return re.fullmatch(in_home, path) is not None

    def _channel(self, name: str) -> str:
        # Channels span all of a server's databases.
        return f"{keys.RELAY}{self._connection.uuid}:{name}"

    def _publish(self, channel: str, message: Message) -> int:
        return int(self._connection.command("PUBLISH", channel, json.dumps(message)))
