"""What every route does: it applies the limits, finds the caller, and works in a thread."""

import asyncio
import contextlib
import json
import logging
import re
import socket
import time
from collections.abc import Callable, Iterable
from typing import Any

from pydantic import ValidationError
from tornado import web
from tornado.iostream import StreamClosedError

from vramq.api.callers import LARGEST_REQUEST, Callers, Credentials
from vramq.broker.errors import InputError, LoginError, OutageError, RateError
from vramq.broker.host import accounts
from vramq.broker.text import printable, quoted
from vramq.broker.transport import json_codec
from vramq.broker.transport.api_connection import MEMBER_HEADER, STATUSES
from vramq.service import Service

log = logging.getLogger(__name__)

# A client that ignores refusals gets each one this late, so that it keeps the server less busy.
_REFUSAL_DELAY_S = 0.25
# A stream shows this often that it is alive, and checks that its caller may still read it.
_PULSE_INTERVAL_S = 10


class Handler(web.RequestHandler):
    largest_request = LARGEST_REQUEST
    query_names: frozenset[str] = frozenset()
    is_warm = False
    waits = False
    keep_alive = b""
    """What a stream sends when it has nothing else to send."""

    def initialize(self, callers: Callers) -> None:
        self._callers = callers
        self._chunks: list[bytes] = []
        self._held_bytes = 0
        self._is_closed = False
        self._is_answering = self._is_streaming = False
        self._loop = asyncio.get_running_loop()
        self._pulse_at = time.monotonic() + _PULSE_INTERVAL_S

    def set_default_headers(self) -> None:
        self.clear_header("Server")
        self.set_header("Content-Type", "application/json")
        self.set_header("X-Content-Type-Options", "nosniff")
        self.set_header("Cache-Control", "no-store")

    def compute_etag(self) -> None:
        return None

    async def prepare(self) -> None:
        """Refuses a request before its body is read, if it is too large or comes from nobody."""
        self._credentials = self._read_credentials()
        self._allowance = self._callers.allowance(self._credentials)
        length = self.request.headers.get("Content-Length", "0")
        has_length = (
            re.fullmatch("[0-9]{1,18}", length) and "Transfer-Encoding" not in self.request.headers
        )
        size = int(length) if has_length else 0
        admitted = size if size <= self.largest_request else 0
        try:
            self._allowance.admit(admitted, is_warm=self.is_warm)
        except RateError:
            await asyncio.sleep(_REFUSAL_DELAY_S)
            raise
        self._held_bytes = admitted
        if not has_length:
            raise web.HTTPError(411, "The request has no Content-Length. Give one.")
        if size > self.largest_request:
            most = f"{self.largest_request >> 20} MiB"
            raise web.HTTPError(413, f"The request is over {most}. Split it into smaller ones.")
        self.principal = await asyncio.to_thread(self._callers.identify, self._credentials)
        if unknown := self.request.query_arguments.keys() - self.query_names:
            raise InputError(f"This route takes no {quoted(min(unknown))}. See /v1/openapi.json.")

    def data_received(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_finish(self) -> None:
        self._release()

    def on_connection_close(self) -> None:
        super().on_connection_close()
        self._is_closed = True
        # A request that is being answered holds its body until `on_finish`.
        if not self._is_answering:
            self._release()

    @property
    def body(self) -> bytes:
        return b"".join(self._chunks)

    async def answer(self, work: Callable[[Service], object]) -> None:
        """Answers with what `work` returns, as JSON."""
        self._is_answering = True
        service = self._callers.service(self.principal)
        async with contextlib.nullcontext() if self.waits else self._allowance.turns:
            if not self._is_closed:
                self.write(await asyncio.to_thread(lambda: json_codec.encode(work(service))))

    async def stream(self, work: Callable[[Service], Iterable[bytes]]) -> None:
        """Sends each part as it comes. `work` may fail before the answer has begun."""
        self._is_answering = True
        service = self._callers.new_service(self.principal, self._pulse)

        async with self._allowance.turns:
            parts = await asyncio.to_thread(work, service)

        def run() -> None:
            self.send(b"")
            for part in parts:
                self.send(part)
                self._pulse()

        with contextlib.suppress(StreamClosedError):
            await asyncio.to_thread(run)

    def send(self, part: bytes) -> None:
        """Sends a part from the stream's thread, and waits until the client has room for it."""

        async def write() -> None:
            self._is_streaming = True
            self.write(part)
            await self.flush()

        if self._is_closed:
            raise StreamClosedError
        asyncio.run_coroutine_threadsafe(write(), self._loop).result()

    def log_exception(self, kind: Any, error: Any, traceback: Any) -> None:
        if describe(error)[0] == 500:
            log.error("%s failed.", self.request.path, exc_info=(kind, error, traceback))
        if self._is_streaming:
            # The client must not take a stream that failed for a whole one.
            self.request.connection.close()  # type: ignore[union-attr]

    def write_error(self, status_code: int, **details: Any) -> None:
        status, answer = describe(details["exc_info"][1])
        self.set_status(status)
        if status == 401:
            self.set_header("WWW-Authenticate", "Bearer")
        if status == 429:
            self.set_header("Retry-After", "1")
        self.finish(json.dumps(answer) + "\n")

    def _pulse(self) -> None:
        if self._is_closed:
            raise StreamClosedError
        if time.monotonic() >= self._pulse_at:
            self._pulse_at = time.monotonic() + _PULSE_INTERVAL_S
            self.send(self.keep_alive)
            with contextlib.suppress(OutageError):
                if self._callers.identify(self._credentials) != self.principal:
                    raise LoginError("Your rights have changed. Send the request again.")

    def _release(self) -> None:
        if self._held_bytes:
            self._allowance.release(self._held_bytes)
            self._held_bytes = 0

    def _read_credentials(self) -> Credentials:
        peer = self.request.connection.stream.socket  # type: ignore[union-attr]
        if peer is None:
            raise web.Finish
        scheme, _, token = self.request.headers.get("Authorization", "").partition(" ")
        return Credentials(
            uid=accounts.peer_uid(peer) if peer.family == socket.AF_UNIX else None,
            token=token.strip() if scheme.lower() == "bearer" else "",
            address=self.request.remote_ip or "",
            member_token=self.request.headers.get(MEMBER_HEADER, "")[:100] or None,
        )


def describe(error: BaseException) -> tuple[int, dict[str, str]]:
    """Returns the status and the body with which to report an error."""
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        where = printable(".".join(map(str, problem["loc"])), 200) or "The request"
        error = InputError(f"{where}: {problem['msg']}. See /v1/openapi.json.")
    for kind, status in STATUSES.items():
        if isinstance(error, kind):
            return status, {"error": str(error), "kind": kind.__name__}
    if isinstance(error, web.HTTPError):
        what = (
            "This route takes another method"
            if error.status_code == 405
            else "There is no such route"
        )
        message = error.get_message() or f"{what}. See /v1/openapi.json."
        return error.status_code, {"error": message, "kind": "InputError"}
    message = "The API server failed, which is a bug in vramq. Its log has the traceback."
    return 500, {"error": message, "kind": "Error"}
