"""Usage: scancel [OPTIONS] [IDS]

Cancels vramq's jobs, or sends them a signal.

  -u USER  --me  -n NAME  -p PARTITION  -t STATE  -w HOSTS  -Q
  -s SIGNAL  signals the tasks; with -b the script, and with -f both.
"""

from vramq.broker.config.validation import Recipient
from vramq.broker.errors import Error, InputError
from vramq.broker.model.states import LIVE_STATES
from vramq.commands.context import current_service
from vramq.service import changes
from vramq.service.models import JobFilter
from vramq.slurm import jobs
from vramq.slurm.flags import Table, unsupported
from vramq.slurm.rows import Listing

_FLAGS = Table.of("scancel")
_FILTERS = {"account", "me", "name", "nodelist", "partition", "qos", "state", "user"}


def main(words: list[str]) -> int:
    flags, rest = _FLAGS.parse(words, mixed=True)
    if "jobname" in flags:
        flags["name"] = flags["jobname"]
    ids = jobs.split_ids(rest)
    # An empty variable in `scancel -n "$NAME"` must not mean every job.
    if not ids and not any(flags[name].strip(", ") or name == "me" for name in _FILTERS & {*flags}):
        raise InputError("No job identification provided. Give ids, or a filter like --me.")
    if any("." in id for id in ids):
        raise unsupported("Cancelling one step", "End its srun, or cancel the job.")

    service = current_service()
    if ids:
        records = jobs.named(service, jobs.as_meant_here(ids))
    else:
        records = service.list_jobs(JobFilter(LIVE_STATES, mine="user" not in flags)).jobs
    live = [row.job for row in Listing(service).rows(records, flags) if not row.job.ended]
    signal = flags.get("signal", "KILL")
    if signal.upper().removeprefix("SIG") in ("KILL", "9"):
        if live:
            service.cancel(jobs.selection(live))
        return 0

    running = [job for job in live if job.state != "queued"]
    if not running:
        raise Error("None of those jobs is running, so no signal was sent. See `squeue`.")
    to: Recipient = "both" if "full" in flags else "script" if "batch" in flags else "tasks"
    for id, refusal in service.signal(jobs.selection(running), signal, to).refused.items():
        raise Error(changes.describe_refusal("signal", id, refusal))
    return 0
