"""Reads and writes the payload files of any host, a chunk at a time and in base64.

The chunks travel over channels, so Redis passes them on without keeping them.
"""

import json
import secrets
import threading
from collections.abc import Callable
from typing import Any

from vramq.broker.errors import Error, JobError, OutageError
from vramq.broker.store import keys
from vramq.broker.store.connection import LONGEST_BLOCK_S, Connection

_REPLY_TIMEOUT_S = 20

Message = dict[str, Any]


class Payloads:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def write(self, host: str, name: str, size: int, offset: int, data: str) -> int | None:
        """Returns how much of the file the host now has, or None if the host does not answer."""
        reply = self._ask(host, {"name": name, "size": size, "offset": offset, "data": data})
        if reply and "error" in reply:
            raise Error(f"{host} cannot keep the call's data: {reply['error']}. Free space there.")
        return reply["size"] if reply else None

    def read(self, host: str, name: str, offset: int) -> str:
        """Returns a chunk. Raises OutageError if that is worth trying again, and else JobError."""
        reply = self._ask(host, {"name": name, "offset": offset})
        if reply is None:
            if self._connection.command("HGET", keys.HOST + host, "status") in (None, "offline"):
                raise JobError(f"The call's data is on {host}, which is offline. Try again later.")
            raise OutageError(f"The call's data is on {host}, which does not answer just now.")
        if not reply.get("data"):
            raise JobError(f"{host} no longer has the call's data. Submit the call again.")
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

    def _ask(self, host: str, request: Message) -> Message | None:
        reader = self._channel(secrets.token_hex(16))
        with self._connection.subscription(reader) as listener:
            if not self._publish(self._channel(host), request | {"reader": reader}):
                return None
            reply = listener.get_message(timeout=_REPLY_TIMEOUT_S)
        return json.loads(reply["data"]) if reply and reply["type"] == "message" else None

    def _channel(self, name: str) -> str:
        return f"{self._connection.uuid}:payloads:{name}"

    def _publish(self, channel: str, message: Message) -> int:
        return int(self._connection.command("PUBLISH", keys.LOGS + channel, json.dumps(message)))
