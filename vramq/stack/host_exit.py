"""Takes a host out of the cluster before its agent is stopped."""

import contextlib
import time
from pathlib import Path

from vramq.broker.errors import BrokerError
from vramq.broker.home import AgentRecord
from vramq.broker.store import Store
from vramq.broker.store.hosts import HostIdentity, UnregisteredError
from vramq.service.models import Principal

_POLL_S = 0.1


def mark_away(agent: AgentRecord) -> bool:
    """Tells the broker that the host is away. Returns False if the broker could not be told."""
    try:
        with contextlib.closing(Store(agent.url)) as store:
            store.hosts.leave(HostIdentity(agent.name, agent.identity), away=True)
    except BrokerError:
        return False
    return True


def cancel_jobs(agent: AgentRecord) -> None:
    """Cancels the host's jobs, and returns when they have ended. Its agent must be running."""
    host_id = HostIdentity(agent.name, agent.identity)
    with contextlib.closing(Store(agent.url)) as store, contextlib.suppress(UnregisteredError):
        store.hosts.leave(host_id, away=True)
        assigned = store.members.assigned(host_id)
        # A job that has moved to another host is not cancelled. Only its old copy here ends.
        jobs = [
            job
            for job in store.jobs.find(sorted({each.job for each in assigned.values()}))
            if job.fault or any(member.token in assigned for member in job.attempts[-1].members)
        ]
        store.control.cancel(jobs, by=Principal.current().name)
        while store.members.assigned(host_id) or any(
            Path(agent.spool, t).exists() for t in assigned
        ):
            time.sleep(_POLL_S)
