"""Finds out who sent a request, and keeps each caller's allowance and service."""

import functools
import hashlib
from collections import OrderedDict
from typing import NamedTuple

from vramq.api.limits import Allowance
from vramq.broker.store import Store
from vramq.service import Service, logins
from vramq.service.models import Principal
from vramq.service.waits import Pulse

_MOST_REMEMBERED = 10_000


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
