"""What all routes share: the login, the viewer's time zone, and the way to the service."""

import asyncio
import base64
import contextlib
import hmac
import math
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import unquote
from zoneinfo import ZoneInfo

from flower.api import BaseApiHandler
from flower.views import BaseHandler
from tornado import web

from vramq.broker.errors import AccessError, BrokerError, InputError, LoginError
from vramq.broker.model.jobs import VIEWERS_ZONE
from vramq.broker.text import quoted
from vramq.dashboard.rendering import NAMES
from vramq.dashboard.task_events import Relay
from vramq.service import Service
from vramq.service.models import Principal

T = TypeVar("T")

_SHORTEST_KEEP_S = 0.5
# An answer is kept for this multiple of the time it took, which bounds its share of a core.
_KEEP_PER_COST = 3

USER = "vramq"
CHALLENGE = 'Basic realm="vramq", charset="UTF-8"'

_LONGEST_NUMBER = 18
_HOW_TO_LOG_IN = (
    "Log in with a token from `vramq token create` as the password, under any user name. "
    "Or use the login that `vramq status` prints."
)


class _Entry:
    def __init__(self) -> None:
        self.answer: Future[Any] = Future()
        self.stale_at = math.inf


class Cache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[Hashable, _Entry] = {}

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Returns the cached answer, or computes it. Concurrent callers share even an error."""
        started = time.monotonic()
        mine = _Entry()
        with self._lock:
            self._entries = {k: e for k, e in self._entries.items() if e.stale_at > started}
            entry = self._entries.setdefault(key, mine)
        if entry is mine:
            keep_s = _SHORTEST_KEEP_S
            try:
                entry.answer.set_result(compute())
                keep_s = max(keep_s, _KEEP_PER_COST * (time.monotonic() - started))
            except Exception as error:
                entry.answer.set_exception(error)
            entry.stale_at = time.monotonic() + keep_s
        found: T = entry.answer.result()
        return found


@dataclass(frozen=True)
class Context:
    service: Service
    """The service for whoever has Flower's own password."""
    password: str
    relay: Relay
    cache: Cache = field(default_factory=Cache)


class Handler(BaseHandler):  # type: ignore[misc]
    """Lets in the holder of Flower's password as an admin, and a token's holder as its user."""

    viewer: Principal | None = None
    """The person who has logged in with a token."""

    def initialize(self, context: Context) -> None:
        self.context, self.service = context, context.service

    async def prepare(self) -> None:
        # After a person has logged out, Back must not show their pages.
        self.set_header("Cache-Control", "no-store")
        await self._log_in()
        # Our script sets the cookie. Without it, times are in the server's zone.
        with contextlib.suppress(KeyError, ValueError, OSError):
            VIEWERS_ZONE.set(ZoneInfo(unquote(self.get_cookie("vramq_zone", ""))))

    def text(self, name: str) -> str:
        """Returns a query argument as it was given. Flower's own method would escape it."""
        return str(self.get_argument(name, "", strip=False, escape=False))

    def required(self, name: str) -> str:
        if not self.text(name):
            raise web.HTTPError(400, "%s", f"The address lacks `{name}`. Add it.")
        return self.text(name)

    def number(self, name: str) -> int | None:
        text = self.text(name)
        if text and not (text.isdecimal() and len(text) <= _LONGEST_NUMBER):
            raise web.HTTPError(400, "%s", f"{name}: {quoted(text)} is not a whole number.")
        return int(text) if text else None

    def cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        return self.context.cache.get((self.viewer, key), compute)

    async def ask(self, question: Callable[[], T]) -> T:
        """Runs `question` in a thread, so that a slow Redis holds up no other request."""
        try:
            return await asyncio.to_thread(question)
        except LoginError:
            raise web.HTTPError(401) from None
        except BrokerError as error:
            raise web.HTTPError(503, "%s", str(error)) from None
        except InputError as error:
            status = 403 if isinstance(error, AccessError) else 404
            raise web.HTTPError(status, "%s", str(error)) from None

    def write_error(self, status_code: int, **details: Any) -> None:
        if status_code != 401:
            super().write_error(status_code, **details)
            return
        self.set_header("WWW-Authenticate", CHALLENGE)
        self.set_header("Content-Type", "text/plain; charset=UTF-8")
        self.finish(_HOW_TO_LOG_IN)

    async def _log_in(self) -> None:
        scheme, _, encoded = self.request.headers.get("Authorization", "").partition(" ")
        try:
            login = base64.b64decode(encoded) if scheme.lower() == "basic" else b""
        except ValueError:
            login = b""
        own = f"{USER}:{self.context.password}".encode(errors="surrogateescape")
        if not hmac.compare_digest(login, own):
            token = login.partition(b":")[2].decode(errors="replace")
            if not token:
                raise web.HTTPError(401)
            self.service = await self.ask(lambda: self.service.logged_in(token))
            self.viewer = self.service.principal
        self.current_user = self.service.principal.name


class Page(Handler):
    def get_template_namespace(self) -> dict[str, Any]:
        return dict(super().get_template_namespace()) | NAMES | {"who": self.service.principal}


class Api(Handler, BaseApiHandler):  # type: ignore[misc]
    """A route whose errors are plain text."""
