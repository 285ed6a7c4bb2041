"""The Redis store: the only record of jobs, hosts and bookings.

Every transition is one Lua script in lua/. A script checks first and writes after, since Redis
does not roll back; it reads the server's clock; and it is safe to repeat, since a script can run
and its reply be lost.
"""

from collections.abc import Callable

from broker.store.calls import Calls
from broker.store.connection import Connection
from broker.store.events import Events
from broker.store.faults import Faults
from broker.store.hosts import Hosts
from broker.store.jobs import Jobs
from broker.store.logs import Logs
from broker.store.members import Members
from broker.store.situations import Situations
from broker.store.steering import Steering
from broker.store.submissions import Submissions
from broker.store.tallies import Tallies
from broker.store.waits import Waits


class Store:
    """Connects on first use. Threads may share one."""

    def __init__(
        self, url: str, *, fix: Callable[[], str] | None = None, most_connections: int = 1000
    ) -> None:
        """`fix` gives what an error tells the user to do when Redis cannot be reached."""
        self.connection = Connection(url, fix, most_connections)
        self.calls = Calls(self.connection)
        self.events = Events(self.connection)
        self.faults = Faults(self.connection)
        self.hosts = Hosts(self.connection)
        self.jobs = Jobs(self.connection)
        self.logs = Logs(self.connection)
        self.members = Members(self.connection)
        self.situations = Situations(self.connection)
        self.steering = Steering(self.connection)
        self.submissions = Submissions(self.connection)
        self.tallies = Tallies(self.connection)
        self.waits = Waits(self.connection)

    def close(self) -> None:
        self.connection.close()
