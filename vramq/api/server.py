"""Runs the API server: on this host's Unix socket, and over TLS if api_listen is set."""

import asyncio
import contextlib
import json
import logging
import resource
import socket
import ssl
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tornado import httpserver, netutil, web
from tornado.iostream import IOStream

from vramq.api.callers import MOST_CONNECTIONS, Callers
from vramq.api.routes import routes
from vramq.broker.config.settings import Settings
from vramq.broker.config.validation import parse_address
from vramq.broker.errors import InputError
from vramq.broker.host import accounts
from vramq.broker.host.home import Home
from vramq.broker.store import open_store

log = logging.getLogger(__name__)

# Each wait holds a thread, which is made only when it is needed.
_MOST_THREADS = 10_000
_IDLE_TIMEOUT_S = 60
_BODY_TIMEOUT_S = 300
_BACKLOG = 1024
# With Python's default of 5 ms, a large request would delay each step of a small one by that much.
_SWITCH_INTERVAL_S = 0.001
_TOO_MANY_HEAD = (
    b"HTTP/1.1 429 Too Many Requests\r\nConnection: close\r\n"
    b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n"
)
_TOO_MANY = json.dumps(
    {
        "error": f"You have {MOST_CONNECTIONS} connections to the API. Close some.",
        "kind": "RateError",
    }
).encode()


class _Server(httpserver.HTTPServer):
    """Limits the connections of each account, or over TLS of each address."""

    def initialize(self, *args: Any, **kwargs: Any) -> None:
        super().initialize(*args, **kwargs)
        self._counts: Counter[object] = Counter()
        self._peers: dict[IOStream, object] = {}

    def handle_stream(self, stream: IOStream, address: Any) -> None:
        is_local = stream.socket.family == socket.AF_UNIX
        peer = accounts.peer_uid(stream.socket) if is_local else address[0]
        if self._counts[peer] < MOST_CONNECTIONS:
            self._counts[peer] += 1
            self._peers[stream] = peer
            super().handle_stream(stream, address)
            return
        if is_local:
            with contextlib.suppress(OSError):
                stream.socket.send(_TOO_MANY_HEAD % len(_TOO_MANY) + _TOO_MANY)
        stream.close()

    def on_close(self, server_conn: Any) -> None:
        self._counts -= Counter([self._peers.pop(server_conn.stream)])
        super().on_close(server_conn)


def run(settings: Settings) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    # Anyone can cause tornado's warnings about bad requests, and would fill the log with them.
    logging.getLogger("tornado.general").setLevel(logging.ERROR)
    asyncio.run(_serve(settings))


async def _serve(settings: Settings) -> None:
    home = Home(settings.home)
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_MOST_THREADS))
    callers = Callers(open_store(settings), is_shared=home.is_shared)
    app = web.Application(routes(callers), log_function=lambda _: None)

    def server(tls: ssl.SSLContext | None) -> _Server:
        return _Server(
            app,
            ssl_options=tls,
            # The handlers apply the real limits, and explain them.
            max_body_size=sys.maxsize,
            idle_connection_timeout=_IDLE_TIMEOUT_S,
            body_timeout=_BODY_TIMEOUT_S,
        )

    if settings.api_listen:
        address, port = parse_address(settings.api_listen, "api_listen")
        tls = _tls_context(settings, address)
        try:
            server(tls).listen(port, address, backlog=_BACKLOG)
        except OSError as error:
            raise InputError(
                f"Cannot listen on {settings.api_listen}: {error.strerror}. Correct api_listen."
            ) from None
        log.info("Listening on https://%s.", settings.api_listen)
    # `up` takes this socket as the sign that the server is ready, so it comes last.
    mode = 0o666 if home.is_shared else 0o600
    server(None).add_socket(netutil.bind_unix_socket(str(home.api_socket), mode, _BACKLOG))
    log.info("Listening on %s.", home.api_url)
    await asyncio.Event().wait()


def _tls_context(settings: Settings, address: str) -> ssl.SSLContext:
    home = Home(settings.home)
    certificate = settings.api_certificate or home.api_certificate
    key = settings.api_key or home.folder("secrets") / "api.key"
    if not settings.api_certificate:
        from vramq.broker.host import certificates

        certificates.ensure(certificate, key, address)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise InputError(
            f"Cannot use the certificate {certificate} with the key {key}: {error.strerror}. "
            "Give PEM files without a password, which the daemons' account can read."
        ) from None
    return context
