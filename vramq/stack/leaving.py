"""Takes a host out of the cluster before its agent is stopped."""

import contextlib
import time
from pathlib import Path

from broker.errors import BrokerError
from broker.home import AgentNote
from broker.store import Store
from broker.store.hosts import Seat, UnseatedError
from vramq.client.owning import login

_POLL_S = 0.1


def mark_away(agent: AgentNote) -> bool:
    """False if the broker could not be told."""
    try:
        with contextlib.closing(Store(agent.url)) as store:
            store.hosts.leave(Seat(agent.name, agent.identity), away=True)
    except BrokerError:
        return False
    return True


def cancel_jobs(agent: AgentNote) -> None:
    """Returns when the host runs none. Its agent must be live."""
    seat = Seat(agent.name, agent.identity)
    with contextlib.closing(Store(agent.url)) as store, contextlib.suppress(UnseatedError):
        store.hosts.leave(seat, away=True)
        assigned = store.members.assigned(seat)
        # A job that has moved on to another host is not ours to cancel; only its old copy ends.
        jobs = [
            job
            for job in store.jobs.find(sorted({each.job for each in assigned.values()}))
            if job.fault or any(member.token in assigned for member in job.attempts[-1].members)
        ]
        store.steering.cancel(jobs, by=login())
        while store.members.assigned(seat) or any(Path(agent.spool, t).exists() for t in assigned):
            time.sleep(_POLL_S)
