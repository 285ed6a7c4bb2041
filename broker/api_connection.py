"""Sends the service's operations to an API server, over a Unix socket or TLS."""

import contextlib
import http.client
import json
import os
import socket
import ssl
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from vramq.broker import errors, json_codec
from vramq.broker.errors import BrokerError, InputError, OutageError
from vramq.broker.text import without_password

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
        self._idle: list[http.client.HTTPConnection] = []
        self._pid = os.getpid()

    def call(self, operation: str, arguments: Mapping[str, Any]) -> Any:
        with self._exchange(operation, arguments, _ANSWER_TIMEOUT_S) as response:
            return json.loads(response.read())

    def stream(self, operation: str, arguments: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Yields the events of a stream as they come. Each holds an `item` or a `note`."""
        with self._exchange(operation, arguments, _STREAM_TIMEOUT_S) as response:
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
        for connection in idle:
            connection.close()

    @contextlib.contextmanager
    def _exchange(
        self, operation: str, arguments: Mapping[str, Any], timeout_s: float
    ) -> Iterator[http.client.HTTPResponse]:
        body = json_codec.encode(arguments)
        give_up = time.monotonic() + _RATE_PATIENCE_S
        try:
            while True:
                connection, response = self._send(f"/v1/operations/{operation}", body, timeout_s)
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
            raise self._unreachable(broken) from None
        finally:
            if response.isclosed() and connection.sock and len(self._idle) < _MOST_IDLE:
                self._idle.append(connection)
            else:
                connection.close()

    def _send(
        self, path: str, body: bytes, timeout_s: float
    ) -> tuple[http.client.HTTPConnection, http.client.HTTPResponse]:
        if self._pid != os.getpid():
            # A forked child must not share its parent's connections.
            self._pid, self._idle = os.getpid(), []
        while True:
            try:
                connection, is_new = self._idle.pop(), False
            except IndexError:
                connection, is_new = self._connect(), True
            try:
                connection.sock.settimeout(timeout_s)
                # The server may refuse a request before it has all been sent.
                with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
                    connection.request("POST", path, body, self._headers)
                return connection, connection.getresponse()
            except _BROKEN as broken:
                connection.close()
                # The server closes connections that have long been idle.
                if is_new or isinstance(broken, TimeoutError):
                    raise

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
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        return OutageError(
            f"Cannot reach the queue at {where} ({cause}). Ask its admin to start it, "
            "or correct VRAMQ_URL or --url."
        )


def _error(answer: Mapping[str, Any]) -> Exception:
    kinds = {kind.__name__: kind for kind in STATUSES}
    return kinds.get(answer["kind"], errors.Error)(answer["error"])
