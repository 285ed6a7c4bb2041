"""Usage: sstat -j IDS [OPTIONS]

Lists running jobs, with the fields of sacct. Those that vramq does not measure are blank.

  -o JobID,AveCPU,MaxRSS  -n  -p  -P
"""

from vramq.broker.errors import InputError
from vramq.commands.context import current_service
from vramq.slurm import accounting, jobs
from vramq.slurm.flags import Table
from vramq.slurm.rows import Listing

_FLAGS = Table.of("sstat")
_USUAL = "JobID,MaxVMSize,MaxRSS,AveRSS,AveCPU,NTasks,MaxDiskRead,MaxDiskWrite"


def main(words: list[str]) -> int:
    flags, rest = _FLAGS.parse(words, mixed=True)
    if "helpformat" in flags:
        print(*sorted(accounting.FIELDS), sep="\n")
        return 0
    if not (ids := jobs.split_ids([flags.get("jobs", ""), *rest])):
        raise InputError("No job is named. Give its id with -j.")
    flags.setdefault("format", flags.get("fields", _USUAL))
    service = current_service()
    rows = Listing(service).rows(jobs.named(service, jobs.as_meant_here(ids)), {"state": "R,CG"})
    accounting.print_table(flags, lambda fields: (accounting.of_step(row, fields) for row in rows))
    return 0
