"""The operations of the service that concern hosts and people, and not jobs."""

from vramq.broker.model.hosts import Host
from vramq.broker.model.policy import Policy
from vramq.broker.store import Store
from vramq.broker.store.access import ApiToken, AuditEntry
from vramq.service import cluster, leavers, logins, timeline
from vramq.service.cluster import When
from vramq.service.models import (
    ClusterStatus,
    Metrics,
    NewToken,
    Overview,
    PastTime,
    Principal,
    Reserved,
    SetupWarnings,
    Timeline,
)
from vramq.service.operations import operation


class ClusterOperations:
    principal: Principal
    _store: Store

    # The cluster

    @operation("anyone")
    def now(self) -> int:
        return self._store.connection.now()

    @operation("anyone")
    def store_id(self) -> str:
        return self._store.connection.uuid

    @operation("anyone")
    def hosts(self) -> list[Host]:
        return self._store.hosts.all()

    @operation("anyone")
    def status(self) -> ClusterStatus:
        return cluster.status(self._store, self._store.hosts.all())

    @operation("anyone")
    def overview(self, skip: int = 0) -> Overview:
        """Returns the hosts, the running jobs, and the queue after `skip`, or its last page."""
        return cluster.overview(self._store, self.principal, skip)

    @operation("anyone")
    def timeline(self, since: PastTime) -> Timeline:
        """Returns who has held the cards since then, and the starts that are expected next."""
        return timeline.timeline(self._store, since)

    def metrics(self) -> Metrics:
        """Returns the figures from which the pages make their anonymous metrics."""
        return cluster.metrics(self._store)

    @operation("anyone")
    def policy(self) -> Policy:
        """Returns the policy in force, which is that of the leading scheduler."""
        return self._store.cluster_state.policy()

    @operation("anyone")
    def setup_warnings(self) -> SetupWarnings:
        return cluster.setup_warnings(self._store)

    @operation("anyone")
    def check_redis(self) -> str:
        """Fails unless Redis allows all that vramq needs. Returns its version."""
        return cluster.check_redis(self._store)

    @operation("admin", once=True)
    def drain(self, where: str, reason: str | None) -> cluster.Target:
        return cluster.drain(self._store, self.principal, where, reason)

    @operation("admin", once=True)
    def resume(self, where: str) -> cluster.Target:
        return cluster.resume(self._store, self.principal, where)

    @operation("admin", once=True)
    def give_up(self, host: str) -> int:
        """Counts the jobs of a silent host as lost, and returns their number."""
        return cluster.give_up(self._store, self.principal, host)

    @operation("admin", once=True)
    def remove_host(self, host: str) -> int:
        """Gives a silent host up, and removes it. Returns the number of its jobs that are lost."""
        return cluster.give_up(self._store, self.principal, host, remove=True)

    @operation("admin", once=True)
    def reserve(self, where: str, owner: str, until: When, begin: When | None = None) -> Reserved:
        """Keeps the cards of `HOST` or `HOST:0,1` for one owner's jobs over a period."""
        return cluster.reserve(self._store, self.principal, where, owner, until, begin)

    @operation("anyone")
    def reservations(self) -> list[Reserved]:
        return cluster.current_reservations(self._store)

    @operation("admin", once=True)
    def unreserve(self, id: int) -> None:
        cluster.unreserve(self._store, self.principal, id)

    # People

    @operation("anyone")
    def caller(self) -> Principal:
        """Returns who the service takes the caller to be."""
        return self.principal._replace(member_token=None)

    @operation("anyone", once=True)
    def create_token(self, user: str | None = None) -> NewToken:
        return logins.create_token(self._store, self.principal, user)

    @operation("anyone")
    def tokens(self) -> list[ApiToken]:
        return logins.list_tokens(self._store, self.principal)

    @operation("anyone", once=True)
    def revoke_token(self, id: str) -> None:
        logins.revoke_token(self._store, self.principal, id)

    @operation("admin")
    def belongings(self, user: str) -> leavers.Belongings:
        """Returns what the queue keeps under a person's name."""
        return leavers.belongings(self._store, user)

    @operation("admin")
    def remove_user(self, user: str) -> leavers.Belongings:
        """Cancels and removes what a person has. Repeat it once the remaining jobs have ended."""
        return leavers.remove(self._store, self.principal, user)

    @operation("admin")
    def audit(self, number: int = 100) -> list[AuditEntry]:
        """Returns the last things that admins did, oldest first."""
        return self._store.audit.latest(number)
