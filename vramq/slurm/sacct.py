"""Usage: sacct [OPTIONS]

Lists vramq's jobs, ended ones too. The default is your own jobs since midnight.

  -j IDS  -u USERS  -a  --name NAMES  -s STATES  -S START  -E END  -X  -n  -p  -P  -b  -l
  -o JobID,State%20,ExitCode

`sacct --helpformat` lists the fields.
"""

import math
import os
from collections.abc import Iterator
from datetime import datetime

from vramq.commands.context import current_service
from vramq.service import Service
from vramq.service.models import JobFilter
from vramq.slurm import accounting, jobs
from vramq.slurm.accounting import Field
from vramq.slurm.flags import Flags, Table
from vramq.slurm.rows import Listing, folded, vramq_states
from vramq.slurm.values import parse_time

_FLAGS = Table.of("sacct")
_USUAL = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_FORMATS = {
    "brief": "JobID,State,ExitCode",
    "long": """JobID,JobIDRaw,JobName,Partition,MaxVMSize,MaxVMSizeNode,MaxVMSizeTask,AveVMSize,
        MaxRSS,MaxRSSNode,MaxRSSTask,AveRSS,MaxPages,MaxPagesNode,MaxPagesTask,AvePages,MinCPU,
        MinCPUNode,MinCPUTask,AveCPU,NTasks,AllocCPUS,Elapsed,State,ExitCode,AveCPUFreq,
        ReqCPUFreqMin,ReqCPUFreqMax,ReqCPUFreqGov,ReqMem,ConsumedEnergy,MaxDiskRead,MaxDiskReadNode,
        MaxDiskReadTask,AveDiskRead,MaxDiskWrite,MaxDiskWriteNode,MaxDiskWriteTask,AveDiskWrite,
        ReqTRES,AllocTRES,TRESUsageInAve,TRESUsageInMax,TRESUsageInMaxNode,TRESUsageInMaxTask,
        TRESUsageInMin,TRESUsageInMinNode,TRESUsageInMinTask,TRESUsageInTot,TRESUsageOutMax,
        TRESUsageOutMaxNode,TRESUsageOutMaxTask,TRESUsageOutAve,TRESUsageOutTot""",
}


def main(words: list[str]) -> int:
    aliases = {"fields": "format", "uid": "user", "accounts": "account"}
    flags = {aliases.get(name, name): value for name, value in _FLAGS.parse_all(words).items()}
    if "helpformat" in flags:
        print(*sorted(accounting.FIELDS), sep="\n")
        return 0
    usual = os.environ.get("SACCT_FORMAT") or _USUAL
    flags.setdefault("format", next((_FORMATS[name] for name in _FORMATS if name in flags), usual))

    def lines(fields: list[Field]) -> Iterator[list[object]]:
        service = current_service()
        found = _find(service, flags)
        rows = Listing(service).rows(found.jobs, flags)
        rows = rows if "array" in flags else [*folded(rows, found.folded)]
        for row in sorted(rows, key=lambda row: (row.array_id, row.is_folded, row.index or 0)):
            yield [field.value(row) for field in fields]
            if row.members and "allocations" not in flags:
                yield accounting.of_step(row, fields)

    accounting.print_table(flags, lines)
    return 0


def _find(service: Service, flags: Flags) -> jobs.Found:
    now = datetime.now()
    start = parse_time("starttime", flags.get("starttime", "today"), now, is_ahead=False)
    if "jobs" in flags:
        ids = jobs.split_ids([flags["jobs"]])
        found = jobs.find(service, ids, must_exist=False, fold="array" not in flags)
    else:
        is_mine = flags.keys().isdisjoint({"allusers", "user"})
        wanted = JobFilter(vramq_states(flags), mine=is_mine, since=start.astimezone())
        found = jobs.matching(service, wanted, flags)
    records = found.jobs
    if "starttime" in flags:
        records = [
            job for job in records if (job.finished_at or math.inf) >= 1000 * start.timestamp()
        ]
    # This machine's clock may be behind the broker's, so `now` sets no limit.
    if flags.get("endtime", "now") != "now":
        end = parse_time("endtime", flags["endtime"], now, is_ahead=False)
        records = [job for job in records if job.submitted_at <= 1000 * end.timestamp()]
    return found._replace(jobs=records)
