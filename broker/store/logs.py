"""Reads logs through Redis: either the stored tail, or the whole log relayed from its host.

The relay uses channels, not keys, so that no log passes through Redis's memory limit or its disk.
"""

import json
import re
import secrets
import threading
from collections.abc import Callable
from pathlib import Path

from vramq.broker.jobs import Member
from vramq.broker.log_files import Chunk, read_chunk
from vramq.broker.store import keys
from vramq.broker.store.connection import LONGEST_BLOCK_S, Connection

_REPLY_TIMEOUT_S = 5


class Logs:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.only_under: Path | None = None
        """If this state folder is set, a log is read from this machine only if it lies there."""

    def tail(self, job_id: int, member: Member) -> bytes:
        return _bytes(self._connection.command("HGET", f"{keys.TAIL}{job_id}", member.token) or "")

    def fetch(self, member: Member, offset: int) -> Chunk | None:
        """Returns a chunk of a log, or None if its host does not answer or no longer has it."""
        # The name holds the member's random token, so a file at this path is the log.
        if self._may_open(member.log or "") and (chunk := read_chunk(member.log or "", offset)):
            return chunk
        reader = self._channel(secrets.token_hex(16))
        request = json.dumps(
            {"token": member.token, "offset": offset, "reader": reader, "format": 2}
        )
        with self._connection.subscription(reader) as listener:
            if not self._publish(self._channel(member.host), request):
                return None
            reply = listener.get_message(timeout=_REPLY_TIMEOUT_S)
        if reply and reply["type"] == "message":
            return _parse_reply(_bytes(reply["data"]), offset)
        return None

    def serve(
        self, host: str, read: Callable[[str, int, bool], Chunk | None], closing: threading.Event
    ) -> None:
        """Answers fetches with `read(token, offset, follow_cuts)` until told to close."""
        with self._connection.subscription(self._channel(host)) as listener:
            while not closing.is_set():
                message = listener.get_message(timeout=LONGEST_BLOCK_S)
                if message and message["type"] == "message":
                    request = json.loads(message["data"])
                    format = request.get("format", 1)
                    chunk = read(request["token"], request["offset"], format > 1)
                    self._publish(request["reader"], _reply(chunk, format))

    def _may_open(self, path: str) -> bool:
        # A queue that was moved to shared mode names logs in folders that a user still controls.
        if self.only_under is None:
            return True
        in_home = re.escape(str(self.only_under)) + r"/hosts/\w[\w.-]*/\w+/logs/[\w-]+\.log"
        return re.fullmatch(in_home, path) is not None

    def _channel(self, name: str) -> str:
        # Channels span all of a server's databases.
        return f"{self._connection.uuid}:{name}"

    def _publish(self, channel: str, message: str | bytes) -> int:
        return int(self._connection.command("PUBLISH", keys.LOGS + channel, message))


def _reply(chunk: Chunk | None, format: int) -> bytes:
    """Encodes a chunk. Format 1 is that of release 0.2.0, which cut no logs and sent no offset."""
    if chunk is None:
        return b"-"
    if format == 1:
        return b"+" + chunk.data
    return b"=%d\n" % chunk.next_offset + chunk.data


def _parse_reply(reply: bytes, offset: int) -> Chunk | None:
    if reply.startswith(b"+"):
        return Chunk(reply[1:], offset + len(reply) - 1)
    if reply.startswith(b"="):
        next_offset, _, data = reply[1:].partition(b"\n")
        return Chunk(data, int(next_offset))
    return None


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
