"""Who may use the queue: its mode, people's tokens, and the record of what admins have done."""

import hashlib
import secrets

from vramq.broker.errors import Error
from vramq.broker.host.home import Home
from vramq.broker.host.state_files import SharedMarker
from vramq.broker.model.jobs import Owner
from vramq.broker.model.specs import Model
from vramq.broker.model.states import STATES
from vramq.broker.store import keys
from vramq.broker.store.connection import Connection
from vramq.broker.store.hosts import Hosts
from vramq.broker.store.job_changes import JobChanges
from vramq.broker.store.jobs import Jobs
from vramq.broker.text import id_ranges, printable

_PREFIX = "vramq"
MOST_ENTRIES = 100_000
_LONGEST_ACTION = 500


class Mode:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def is_shared(self) -> bool:
        return bool(self._connection.command("HEXISTS", keys.META, "shared"))

    def join(self, home: Home) -> list[int]:
        """Makes the queue shared if the host is. Returns the ids of the jobs that this held."""
        if home.is_shared == self.is_shared():
            return []
        if not home.is_shared:
            raise Error(
                "This queue is in shared mode, and this host would run everyone's jobs under one "
                "account. Join it with `sudo vramq up --shared`."
            )
        jobs = Jobs(self._connection)
        if live := [host.name for host in Hosts(self._connection).all() if host.status == "active"]:
            raise Error(f"{live[0]} serves this queue in personal mode. Run `vramq down` there.")
        if running := jobs.in_states(["running", "stopping"]):
            raise Error(
                f"Job {id_ranges(running)} still runs in personal mode. "
                "Keep the queue in that mode until its running jobs have ended."
            )
        # Anyone could name any owner in personal mode, so such a job waits for its owner's consent.
        earlier_account = SharedMarker.loads(home.shared_marker.read_text()).earlier_account
        waiting = jobs.find(jobs.in_states(["queued", "starting"]))
        doubtful = [job for job in waiting if job.owner != earlier_account and not job.held]
        JobChanges(self._connection).hold(doubtful)
        JobChanges(self._connection).give_uids(dict.fromkeys(jobs.in_states(STATES)))
        self._connection.command("DEL", keys.TOKENS)
        self._connection.command("HSET", keys.META, "shared", 1)
        return [job.id for job in doubtful]


class ApiToken(Model):
    id: str
    user: str
    uid: int | None = None
    """In shared mode, the user's uid, so that a new account of that name inherits no token."""
    created_at: int
    created_by: str

    @property
    def owned_by(self) -> Owner:
        return Owner(self.user, self.uid)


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


class AuditEntry(Model):
    at: int
    user: str
    action: str


class Audit:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def record(self, user: str, action: str) -> None:
        now = self._connection.now()
        entry = AuditEntry(at=now, user=user, action=printable(action, _LONGEST_ACTION))
        self._connection.script_once("audit", entry.dumps(), MOST_ENTRIES)

    def latest(self, number: int) -> list[AuditEntry]:
        """Returns the last entries, oldest first."""
        texts = self._connection.command("LRANGE", keys.AUDIT, -max(1, number), -1)
        return [AuditEntry.loads(text) for text in texts]
