"""The Redis store: the only record of jobs, hosts and bookings.

Every transition is one Lua script in lua/. A script checks first and writes after, since Redis
does not roll back; it reads the server's clock; and it is safe to repeat, since a script can run
and its reply be lost. A script whose effect would add up uses `once` for that.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from vramq.broker.errors import InputError
from vramq.broker.host import disk
from vramq.broker.host.home import Home
from vramq.broker.store.access import Audit, Mode, Tokens
from vramq.broker.store.calls import Calls
from vramq.broker.store.cluster_state import ClusterStates
from vramq.broker.store.connection import Connection
from vramq.broker.store.events import Events
from vramq.broker.store.hosts import Hosts
from vramq.broker.store.internal_errors import InternalErrors
from vramq.broker.store.job_changes import JobChanges
from vramq.broker.store.jobs import Jobs
from vramq.broker.store.members import Members
from vramq.broker.store.outbox import Outbox
from vramq.broker.store.relay import Relay
from vramq.broker.store.reports import Counters, Reports
from vramq.broker.store.submissions import Submissions
from vramq.broker.store.usage import UsageRecords
from vramq.broker.store.waits import Waits

if TYPE_CHECKING:
    from vramq.broker.config.settings import Settings


class Store:
    """The store's client. It connects on first use, and threads may share it."""

    def __init__(
        self,
        url: str,
        *,
        fix: Callable[[], str] | None = None,
        most_connections: int | None = None,
        password: Callable[[], str] | None = None,
    ) -> None:
        """Takes `fix`, which returns the advice that errors give when Redis cannot be reached."""
        self.connection = Connection(url, fix, most_connections, password)
        self.shared_home: Home | None = None
        """This host's state folder, if that is in shared mode."""
        self.calls = Calls(self.connection)
        self.events = Events(self.connection)
        self.internal_errors = InternalErrors(self.connection)
        self.hosts = Hosts(self.connection)
        self.jobs = Jobs(self.connection)
        self.reports = Reports(self.connection)
        self.usage = UsageRecords(self.connection)
        self.members = Members(self.connection)
        self.cluster_state = ClusterStates(self.connection)
        self.control = JobChanges(self.connection)
        self.submissions = Submissions(self.connection)
        self.counters = Counters(self.connection)
        self.waits = Waits(self.connection)
        self.mode = Mode(self.connection)
        self.tokens = Tokens(self.connection)
        self.audit = Audit(self.connection)
        self.outbox = Outbox(self.connection)
        self.relay = Relay(self.connection)

    def close(self) -> None:
        self.connection.close()


def open_store(settings: "Settings") -> Store:
    """Returns the store at the URL of the settings, or else this host's private one."""
    if settings.api_url():
        raise InputError(
            "A daemon needs the queue's Redis, and not its API. Give a redis:// URL, or in shared "
            "mode run `sudo vramq up --shared`."
        )
    home = Home(settings.home)

    def fix() -> str:
        if disk.is_exhausted(home.path):
            return f"The disk under {home.path} is full. Free some space; accepted jobs are kept."
        return home.earlier_queue() or "Start vramq on this host with `vramq up`, or set VRAMQ_URL."

    if settings.url:
        store = Store(settings.url)
    else:
        home.check_is_ours()
        store = Store(home.redis_url, fix=fix, password=lambda: home.secret_if_made("redis"))
    if home.is_shared:
        store.shared_home, store.relay.only_under = home, home.path
    return store
