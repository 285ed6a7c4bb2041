"""Sends the service's operations to an API server, over a Unix socket or TLS.

It stands on http.client, since httpx takes over twice the CPU for a request, which warm calls would
feel, and its import would slow every command in shared mode by a quarter.
"""

import contextlib
import http.client
import json
import os
import select
import socket
import ssl
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from vramq.broker import errors
from vramq.broker.errors import BrokerError, InputError, OutageError, since_boot_s
from vramq.broker.text import without_password
from vramq.broker.transport import json_codec

UNIX_SCHEME = "http+unix://"
MEMBER_HEADER = "Vramq-Member"
"""A job sends its member's token in this header."""
STATUSES: dict[type[Exception], int] = {
    errors.UnknownJobError: 404,
    errors.AccessError: 403,
    errors.InputError: 400,
    errors.LoginError: 401,
    errors.RateError: 429,
    errors.RefusalError: 507,
    errors.OutageError: 503,
    errors.BrokerError: 502,
    errors.JobError: 410,
    errors.Error: 409,
    TimeoutError: 408,
}
"""The errors that can cross the API, with their HTTP statuses. Subclasses come first."""

_CONNECT_TIMEOUT_S = 10
# A large submission takes this long. A stream that is silent for the shorter time has died.
_ANSWER_TIMEOUT_S = 300
_STREAM_TIMEOUT_S = 60
# A program that outruns its rate is slowed down for up to this long, before it gets the error.
_RATE_PATIENCE_S = 30
_MOST_IDLE = 8
# The server closes a connection that has been idle for twice as long, perhaps just as it is used.
_LONGEST_IDLE_S = 30
# The store knows a repeated submission or call only for a while, so no request is repeated later.
_LATEST_REPEAT_S = 10
_BROKEN = (OSError, http.client.HTTPException)


def is_api_url(url: str) -> bool:
    return url.startswith((UNIX_SCHEME, "https://"))


class ApiConnection:
    """Keeps its connections open for the next request. Threads may share it."""

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        certificate: Path | None = None,
        member_token: str | None = None,
    ) -> None:
        self.url = url
        self._certificate = certificate
        self._headers = {"Content-Type": "application/json"}
        if token and not url.startswith(UNIX_SCHEME):
            self._headers["Authorization"] = f"Bearer {token}"
        if member_token:
            self._headers[MEMBER_HEADER] = member_token
        self._idle: list[tuple[http.client.HTTPConnection, float]] = []
        """The open connections that are not in use, and since when."""
        self._pid = os.getpid()

    def call(self, operation: str, arguments: Mapping[str, Any], *, once: bool = False) -> Any:
        """With `once`, a request whose answer is lost is not sent again, and the error says so."""
        with self._exchange(operation, arguments, _ANSWER_TIMEOUT_S, once) as response:
            return json.loads(response.read())

    def stream(self, operation: str, arguments: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Yields the events of a stream as they come. Each holds an `item` or a `note`."""
        with self._exchange(operation, arguments, _STREAM_TIMEOUT_S, once=False) as response:
            for line in response:
                event = json.loads(line) if line.endswith(b"\n") else {}
                if "error" in event or "end" in event:
                    response.read()
                    break
                if event:
                    yield event
            else:
                raise http.client.RemoteDisconnected("The answer was cut short")
        if "error" in event:
            raise _error(event)

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection, _ in idle:
            connection.close()

    @contextlib.contextmanager
    def _exchange(
        self, operation: str, arguments: Mapping[str, Any], timeout_s: float, once: bool
    ) -> Iterator[http.client.HTTPResponse]:
        path, body = f"/v1/operations/{operation}", json_codec.encode(arguments)
        give_up = time.monotonic() + _RATE_PATIENCE_S
        try:
            while True:
                connection, response = self._send(path, body, timeout_s, once)
                if response.status == 200:
                    break
                with contextlib.closing(connection):
                    error = self._refusal(response)
                if not isinstance(error, errors.RateError) or time.monotonic() > give_up:
                    raise error
                time.sleep(0.1)
        except _BROKEN as broken:
            raise self._unreachable(broken) from None
        try:
            yield response
        except _BROKEN as broken:
            raise (self._in_doubt if once else self._unreachable)(broken) from None
        finally:
            if response.isclosed() and connection.sock and len(self._idle) < _MOST_IDLE:
                self._idle.append((connection, since_boot_s()))
            else:
                connection.close()

    def _send(
        self, path: str, body: bytes, timeout_s: float, once: bool
    ) -> tuple[http.client.HTTPConnection, http.client.HTTPResponse]:
        repeat_until = since_boot_s() + _LATEST_REPEAT_S
        while True:
            reused = self._take_idle()
            connection = reused or self._connect()
            try:
                connection.sock.settimeout(timeout_s)
                # The server may refuse a request before it has all been sent.
                with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
                    connection.request("POST", path, body, self._headers)
                return connection, connection.getresponse()
            except _BROKEN as broken:
                connection.close()
                if once:
                    raise self._in_doubt(broken) from None
                # A connection can die unnoticed while it is idle, and a new one may then work.
                if not reused or since_boot_s() > repeat_until:
                    raise

    def _take_idle(self) -> http.client.HTTPConnection | None:
        """Returns an idle connection that the server has not closed, if there is one."""
        if self._pid != os.getpid():
            # A forked child must not share its parent's connections.
            self._pid, self._idle = os.getpid(), []
        while True:
            try:
                connection, since = self._idle.pop()
            except IndexError:
                return None
            # The server sends nothing unasked, so a socket that can be read has been closed.
            readable = select.poll()
            readable.register(connection.sock, select.POLLIN)
            if since_boot_s() - since < _LONGEST_IDLE_S and not readable.poll(0):
                return connection
            connection.close()

    def _connect(self) -> http.client.HTTPConnection:
        if self.url.startswith(UNIX_SCHEME):
            connection = http.client.HTTPConnection("localhost")
            connection.sock = socket.socket(socket.AF_UNIX)
            try:
                connection.sock.connect(unquote(self.url.removeprefix(UNIX_SCHEME)))
            except OSError:
                connection.close()
                raise
            return connection
        try:
            context = ssl.create_default_context(cafile=self._certificate)
        except OSError as error:
            raise InputError(
                f"Cannot use the certificate {self._certificate}: {error.strerror}. "
                "Correct VRAMQ_API_CA."
            ) from None
        address = urlsplit(self.url)
        connection = http.client.HTTPSConnection(
            address.hostname or "", address.port, timeout=_CONNECT_TIMEOUT_S, context=context
        )
        connection.connect()
        return connection

    def _refusal(self, response: http.client.HTTPResponse) -> Exception:
        try:
            return _error(json.loads(response.read()))
        except (ValueError, KeyError, TypeError):
            kind = OutageError if response.status >= 500 else BrokerError
            return kind(
                f"{without_password(self.url)} answered with status {response.status}, and not as "
                "vramq's API does. Correct VRAMQ_URL or --url."
            )

    def _unreachable(self, error: Exception) -> BrokerError:
        where = without_password(self.url)
        if isinstance(error, ssl.SSLCertVerificationError):
            return BrokerError(
                f"The certificate of {where} is not trusted ({error.verify_message}). Get the "
                "server's certificate from your admin, and set VRAMQ_API_CA to its path."
            )
        return OutageError(
            f"Cannot reach the queue at {where} ({_cause(error)}). Ask its admin to start it, "
            "or correct VRAMQ_URL or --url."
        )

    def _in_doubt(self, error: Exception) -> BrokerError:
        """Returns an error that is no OutageError, since callers repeat a request after those."""
        return BrokerError(
            f"The answer of the queue at {without_password(self.url)} was lost ({_cause(error)}). "
            "The request may have taken effect, so check that before you repeat it."
        )


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def _error(answer: Mapping[str, Any]) -> Exception:
    kinds = {kind.__name__: kind for kind in STATUSES}
    return kinds.get(answer["kind"], errors.Error)(answer["error"])
