"""Has this host's API server do the work of `submit` and `ls`, which people run all the time.

Importing pydantic and redis-py takes several times as long as the rest of such a command. The
server has them loaded. If anything goes wrong, the command does the work itself, and so every error
still comes from one place. Both ways use one request id, so no job is queued twice.
"""

import contextlib
import getpass
import json
import os
import socket
import time
from dataclasses import asdict
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import unquote

from vramq.broker.home import Home
from vramq.broker.options import Options
from vramq.broker.settings import Settings

_SCHEME = "http+unix://"
# A server that is slower than this is busy or stuck, and the command then goes on without it.
_TIMEOUT_S = 5


def ask(settings: Settings, command: str, arguments: dict[str, Any]) -> Any:
    """Returns the answer of a route in vramq/api/shortcuts.py, or None if there is none."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        if not (path := _socket_path(settings)):
            return None
        caller = {"user": getpass.getuser(), "zone": os.environ.get("TZ")}
        expires_at = time.time() + _TIMEOUT_S
        body = json.dumps(
            caller | {"expires_at": expires_at, "arguments": arguments}, default=_plain
        ).encode()
        # Even http.client would add a quarter to the command's time.
        head = f"POST /commands/1/{command} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
        with socket.socket(socket.AF_UNIX) as server, server.makefile("rb") as reply:
            server.settimeout(_TIMEOUT_S)
            server.connect(path)
            server.sendall(head.encode() + body)
            status, _, answer = reply.read().partition(b"\r\n\r\n")
        if status.split()[1:2] == [b"200"]:
            return json.loads(answer)
    return None


def _socket_path(settings: Settings) -> str | None:
    if url := settings.api_url():
        return unquote(url.removeprefix(_SCHEME)) if url.startswith(_SCHEME) else None
    home = Home(settings.home)
    if settings.url or not home.daemon_pid("redis"):
        # This host's server may belong to another queue than the one that is meant.
        return None
    home.check_is_ours()
    return str(home.api_socket)


def _plain(value: Options | datetime | timedelta) -> object:
    if isinstance(value, Options):
        return asdict(value)
    return value.isoformat() if isinstance(value, datetime) else f"PT{value.total_seconds():f}S"
