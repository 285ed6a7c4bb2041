"""What a host does about its jobs as it is brought down: it keeps them, or it cancels them."""

import contextlib
import time
from pathlib import Path

from vramq.broker.errors import BrokerError
from vramq.broker.host.state_files import AgentRecord
from vramq.broker.store import Store
from vramq.broker.store.hosts import HostIdentity, UnregisteredError
from vramq.gpu_worker.spool import Found, SpoolFile
from vramq.service.models import Principal

_CANCEL_POLL_S = 0.1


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
            if job.damage or any(member.token in assigned for member in job.attempts[-1].members)
        ]
        store.control.cancel(jobs, by=Principal.current().name)
        # The store may have lost a job that still runs.
        for path in (each for each in Path(agent.spool).glob("*") if each.name not in assigned):
            with SpoolFile(str(path)) as file:
                if file.found is Found.HELD:
                    file.ask_to_stop("cancelled")
        while store.members.assigned(host_id) or agent.jobs():
            time.sleep(_CANCEL_POLL_S)
