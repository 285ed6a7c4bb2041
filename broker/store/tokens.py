"""The tokens with which people log in over TCP. The store has only a hash of each secret."""

import hashlib
import secrets

from vramq.broker.specs import Model
from vramq.broker.store import keys
from vramq.broker.store.connection import Connection

_PREFIX = "vramq"


class ApiToken(Model):
    id: str
    user: str
    uid: int | None = None
    """In shared mode, the user's uid, so that a new account of that name inherits no token."""
    created_at: int
    created_by: str


class _Stored(Model):
    token: ApiToken
    digest: str


class Tokens:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def create(self, user: str, uid: int | None, by: str) -> tuple[ApiToken, str]:
        """Returns the token's record, and the text to log in with, which is not stored."""
        now = self._connection.now()
        token = ApiToken(id=secrets.token_hex(6), user=user, uid=uid, created_at=now, created_by=by)
        text = f"{_PREFIX}_{token.id}_{secrets.token_hex(24)}"
        stored = _Stored(token=token, digest=_digest(text))
        self._connection.command("HSET", keys.TOKENS, token.id, stored.dumps())
        return token, text

    def verify(self, text: str) -> ApiToken | None:
        id = text.removeprefix(f"{_PREFIX}_").partition("_")[0]
        found = self._connection.command("HGET", keys.TOKENS, id)
        stored = _Stored.loads(found) if found else None
        is_right = stored and secrets.compare_digest(stored.digest, _digest(text))
        return stored.token if stored and is_right else None

    def all(self) -> list[ApiToken]:
        stored = map(_Stored.loads, self._connection.command("HVALS", keys.TOKENS))
        return sorted((each.token for each in stored), key=lambda token: token.created_at)

    def revoke(self, id: str) -> None:
        self._connection.command("HDEL", keys.TOKENS, id)


def _digest(text: str) -> str:
    # A token has 192 random bits, so a slow password hash would add nothing.
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
