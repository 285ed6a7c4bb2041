"""Lets a job's owner reach it from elsewhere: its host, its port, and the files that it wrote."""

import os
import re
from collections.abc import Sequence

from vramq.broker.errors import AccessError, Error, InputError
from vramq.broker.model.jobs import JobRecord
from vramq.broker.store import Store
from vramq.broker.store.submissions import digest_of
from vramq.broker.text import quoted
from vramq.service.models import Location, Principal

_LONGEST_PATHS = 64 << 10


def locate(
    store: Store, principal: Principal, job: JobRecord, owner: str | None
) -> Location | None:
    """Returns None while the job waits."""
    if not (principal.is_owner(job.owned_by) or (job.owner == owner and not principal.is_verified)):
        fix = "" if principal.is_verified else f" If you mean it, add --owner {quoted(job.owner)}."
        raise AccessError(
            f"Job {job.id} belongs to {quoted(job.owner)}, and only its owner may enter it.{fix}"
        )
    if job.ended:
        raise Error(job.ending())
    member = job.attempts[-1].members[0] if job.state in ("running", "stopping") else None
    host = store.hosts.find(member.host) if member else None
    if not (member and member.log and host):
        return None
    workspace = os.path.dirname(os.path.dirname(member.log))
    return Location(
        host=host.inventory,
        account=job.owner if job.uid is not None else host.inventory.account,
        exec_socket=f"{workspace}/scratch/{member.token}.exec",
        port=member.booked_port,
    )


def outputs(
    store: Store,
    principal: Principal,
    job: JobRecord,
    paths: Sequence[str],
    name: str,
    offset: int,
    attempt: int | None,
) -> str:
    if not job.upload:
        raise InputError(f"Job {job.id} has no --upload, so its files are in its own folder.")
    claimed = [each.members[0] for each in job.attempts[:attempt] if each.members[0].log]
    if not claimed:
        raise Error(f"Job {job.id} has not started, so it has written nothing.")
    if sum(map(len, paths)) > _LONGEST_PATHS or not re.fullmatch(r"\w{1,64}", name):
        raise InputError("Those are too many paths, or the name is not plain. Give fewer.")
    request = {
        "outputs": job.id,
        "owner": [job.owner, job.uid],
        "paths": list(paths),
        # With this, nobody can read on from another person's fetch.
        "name": digest_of(repr((principal.name, principal.uid, job.id, name))),
        "offset": offset,
    }
    return store.relay.read_outputs(claimed[-1].host, request)
