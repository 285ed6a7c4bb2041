"""The running jobs that still depend on the earlier release, and so cannot go on through it."""

import fcntl
import time
from collections.abc import Callable
from pathlib import Path

from vramq.broker.errors import Error
from vramq.broker.model.attempts import Member
from vramq.broker.model.constants import DEFAULT_DEGRADED_AFTER_MS
from vramq.broker.model.jobs import JobRecord
from vramq.broker.store import Store, keys
from vramq.broker.store.connection import Connection
from vramq.broker.text import id_ranges

_LONGEST_DRAIN_S = 60
_POLL_S = 0.1


def check_none_needs_its_release(store: Store) -> None:
    """Release 0.2.0 ran calls and snapshots from its installed files, which an upgrade removes."""
    in_the_way = [
        job.id
        for job in _running(store)
        if _loads_our_files(store, job)
        and any(_runs_under_0_2(store.connection, each) for each in job.attempts[-1].members)
    ]
    if in_the_way:
        raise Error(
            f"Job {id_ranges(in_the_way)} was started by vramq 0.2.0, and may still load that "
            "release's files, so nothing was migrated. Install 0.2.0 or 0.3.0 again until it has "
            "ended, and then upgrade."
        )


def await_warm_calls(store: Store, say: Callable[[str], None]) -> None:
    """In personal mode a warm process uses the store itself, so it must finish its calls first."""
    connection = store.connection
    pools = {pool for job in _running(store) if (pool := job.shape.request.pool)}
    reads = [("HVALS", f"{keys.PREFIX}residents:{pool}") for pool in pools]

    def has_calls() -> bool:
        return any(map(any, connection.commands(reads)))

    if store.mode.is_shared() or not has_calls():
        return
    say(f"Waiting up to {_LONGEST_DRAIN_S} s for warm processes to finish their calls.")
    give_up = time.monotonic() + _LONGEST_DRAIN_S
    while has_calls() and time.monotonic() < give_up:
        time.sleep(_POLL_S)


def _running(store: Store) -> list[JobRecord]:
    ids = store.jobs.in_states(["running", "stopping"])
    return [job for job in store.jobs.find(ids) if job.attempts]


def _loads_our_files(store: Store, job: JobRecord) -> bool:
    spec = store.jobs.spec(job.id)
    has_snapshot = store.connection.command("HEXISTS", f"{keys.JOB}{job.id}", "snapshot")
    return bool(has_snapshot or (spec and spec.call and not spec.warm))


def _runs_under_0_2(connection: Connection, member: Member) -> bool:
    # Later releases end the id of a spool file with a dash and the boot.
    if member.phase != "claimed" or "-" in (member.spool_id or ""):
        return False
    try:
        with (Path(member.log or "").parent.parent / "spool" / member.token).open() as spool:
            fcntl.flock(spool, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        # It runs on another host. If that is silent, nothing would ever tell of the job's end.
        beat = connection.command("ZSCORE", keys.HEARTBEATS, member.host)
        return bool(beat and connection.now() - beat < DEFAULT_DEGRADED_AFTER_MS)
    return False
