"""Records whether the queue is in shared mode, so that all its hosts treat owners alike."""

from vramq.broker.errors import Error
from vramq.broker.home import Home, SharedMarker
from vramq.broker.store import keys
from vramq.broker.store.connection import Connection
from vramq.broker.store.control import Control
from vramq.broker.store.hosts import Hosts
from vramq.broker.store.jobs import Jobs
from vramq.broker.text import id_ranges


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
        Control(self._connection).hold(doubtful)
        self._connection.command("DEL", keys.TOKENS)
        self._connection.command("HSET", keys.META, "shared", 1)
        return [job.id for job in doubtful]
