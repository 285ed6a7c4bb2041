"""The Redis store: the only record of jobs, hosts and bookings.

Every transition is one Lua script in lua/. A script checks first and writes after, since Redis
does not roll back; it reads the server's clock; and it is safe to repeat, since a script can run
and its reply be lost.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from vramq.broker import disk
from vramq.broker.errors import InputError
from vramq.broker.home import Home
from vramq.broker.store.audit import Audit
from vramq.broker.store.calls import Calls
from vramq.broker.store.cluster_state import ClusterStates
from vramq.broker.store.connection import Connection
from vramq.broker.store.control import Control
from vramq.broker.store.counters import Counters
from vramq.broker.store.events import Events
from vramq.broker.store.faults import Faults
from vramq.broker.store.hosts import Hosts
from vramq.broker.store.jobs import Jobs
from vramq.broker.store.logs import Logs
from vramq.broker.store.members import Members
from vramq.broker.store.mode import Mode
from vramq.broker.store.outbox import Outbox
from vramq.broker.store.payloads import Payloads
from vramq.broker.store.reports import Reports
from vramq.broker.store.submissions import Submissions
from vramq.broker.store.tokens import Tokens
from vramq.broker.store.waits import Waits

if TYPE_CHECKING:
    from vramq.broker.settings import Settings


class Store:
    """The store's client. It connects on first use, and threads may share it."""

    def __init__(
        self, url: str, *, fix: Callable[[], str] | None = None, most_connections: int = 1000
    ) -> None:
        """Takes `fix`, which returns the advice that errors give when Redis cannot be reached."""
        self.connection = Connection(url, fix, most_connections)
        self.calls = Calls(self.connection)
        self.events = Events(self.connection)
        self.faults = Faults(self.connection)
        self.hosts = Hosts(self.connection)
        self.jobs = Jobs(self.connection)
        self.reports = Reports(self.connection)
        self.logs = Logs(self.connection)
        self.members = Members(self.connection)
        self.cluster_state = ClusterStates(self.connection)
        self.control = Control(self.connection)
        self.submissions = Submissions(self.connection)
        self.counters = Counters(self.connection)
        self.waits = Waits(self.connection)
        self.mode = Mode(self.connection)
        self.tokens = Tokens(self.connection)
        self.audit = Audit(self.connection)
        self.outbox = Outbox(self.connection)
        self.payloads = Payloads(self.connection)

    def close(self) -> None:
        self.connection.close()


def open_store(settings: "Settings", most_connections: int = 1000) -> Store:
    """Returns the store at the URL of the settings, or else this host's private one."""
    if settings.api_url():
        raise InputError(
            "A daemon needs the queue's Redis, and not its API. Give a redis:// URL, or in shared "
            "mode run `sudo vramq up --shared`."
        )
    home = Home(settings.home)

    def fix() -> str:
        if disk.is_full(home.path):
            return f"The disk under {home.path} is full. Free some space; accepted jobs are kept."
        return home.earlier_queue() or "Start vramq on this host with `vramq up`, or set VRAMQ_URL."

    if settings.url:
        store = Store(settings.url, most_connections=most_connections)
    else:
        home.check_is_ours()
        store = Store(home.redis_url, fix=fix, most_connections=most_connections)
    if home.is_shared:
        store.logs.only_under = home.path
    return store
