"""Finds out who sent a request, and limits each caller so that none crowds out the others."""

import asyncio
import functools
import hashlib
import time
from collections import OrderedDict
from typing import NamedTuple

from vramq.broker.errors import RateError
from vramq.broker.store import Store
from vramq.service import Service, logins
from vramq.service.models import Principal
from vramq.service.waits import Pulse

LARGEST_REQUEST = 4 << 20
LARGEST_SUBMISSION = 128 << 20
"""The limit for the operations that carry a whole submission, or a call's data."""
REQUESTS_PER_S = 200
WARM_REQUESTS_PER_S = 2000
BURST = 500
MOST_CONNECTIONS = 256

# A request counts once more for each part of this size.
_BYTES_PER_REQUEST = 256 << 10
# So many of a caller's requests are worked on at once. The others wait for their turn.
_TURNS = 2
_MOST_REMEMBERED = 10_000


class _Bucket:
    def __init__(self, per_s: float) -> None:
        self._per_s = per_s
        self._left = float(BURST)
        self._at = time.monotonic()

    def take(self, cost: float) -> None:
        now = time.monotonic()
        self._left = min(BURST, self._left + (now - self._at) * self._per_s)
        self._at = now
        if self._left < 1:
            raise RateError(
                f"You have sent more than {self._per_s:,} requests a second. Send fewer; one "
                "request can submit or wait for many jobs."
            )
        self._left -= cost


class Allowance:
    """What one caller has left. It is used only on the event loop."""

    def __init__(self) -> None:
        self.turns = asyncio.Semaphore(_TURNS)
        self._requests = _Bucket(REQUESTS_PER_S)
        self._warm_requests = _Bucket(WARM_REQUESTS_PER_S)
        self._held_bytes = 0

    def admit(self, size: int, *, is_warm: bool) -> None:
        """Counts a request, or raises RateError. Call `release` when it has been answered."""
        (self._warm_requests if is_warm else self._requests).take(1 + size / _BYTES_PER_REQUEST)
        if self._held_bytes + size > LARGEST_SUBMISSION + LARGEST_REQUEST:
            raise RateError("Your other requests are large, and not done yet. Wait for them.")
        self._held_bytes += size

    def release(self, size: int) -> None:
        self._held_bytes -= size


class Credentials(NamedTuple):
    uid: int | None
    """The uid that the kernel gave for a Unix socket. It is None over TLS."""
    token: str
    address: str
    member_token: str | None


class Callers:
    def __init__(self, store: Store, *, is_shared: bool) -> None:
        self._store = store
        self.is_shared = is_shared
        self._allowances: OrderedDict[object, Allowance] = OrderedDict()
        self._users: dict[bytes, object] = {}
        """The user of each token that has been accepted, by the token's hash."""
        # A job that repeats a request must meet the same service, which counts how long it waits.
        self.service = functools.lru_cache(maxsize=1024)(self.new_service)

    def allowance(self, credentials: Credentials) -> Allowance:
        """Returns the user's allowance, or for a token that is not yet known its address's."""
        key: object = credentials.uid
        if key is None:
            key = self._users.get(_hash(credentials.token), ("address", credentials.address))
        if key not in self._allowances:
            self._allowances[key] = Allowance()
        self._allowances.move_to_end(key)
        if len(self._allowances) > _MOST_REMEMBERED:
            self._allowances.popitem(last=False)
        return self._allowances[key]

    def identify(self, credentials: Credentials) -> Principal:
        """Asks the store each time, so that a revoked token or a former admin is refused."""
        if credentials.uid is not None:
            principal = logins.by_uid(self._store, credentials.uid, is_shared=self.is_shared)
        else:
            principal = logins.by_token(self._store, credentials.token, is_shared=self.is_shared)
            if len(self._users) > _MOST_REMEMBERED:
                self._users.clear()
            user = principal.name if principal.uid is None else principal.uid
            self._users[_hash(credentials.token)] = user
        return principal._replace(member_token=credentials.member_token)

    def new_service(self, principal: Principal, pulse: Pulse = lambda: None) -> Service:
        return Service(self._store, principal, pulse)


def _hash(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
