"""Usage: seff ID

Says how much of its cores and VRAM a job has used.
"""

from vramq.broker.errors import InputError
from vramq.broker.text import printable
from vramq.broker.units import format_size
from vramq.commands.context import current_service
from vramq.slurm import jobs
from vramq.slurm.flags import Table
from vramq.slurm.rows import Listing, Row, group_of
from vramq.slurm.values import format_duration


def main(words: list[str]) -> int:
    _, ids = Table().parse(words)
    if len(ids) != 1:
        raise InputError("Give the id of one job.")
    service = current_service()
    # An array's own id means its first task here, as it does in that task.
    records = service.find([int(ids[0])]) if ids[0].isdecimal() and jobs.is_id(ids[0]) else []
    row, *_ = Listing(service).rows(records or jobs.named(service, ids, must_exist=True), {})
    for name, value in _describe(row).items():
        if value is not None:
            print(printable(f"{name}: {value}"))
    return 0


def _describe(row: Row) -> dict[str, object]:
    job, peak_mb = row.job, row.job.info().peak_vram_mb
    found: dict[str, object] = {
        "Job ID": job.id,
        "Array Job ID": row.id if row.indices else None,
        "Cluster": "vramq",
        "User/Group": f"{row.owner}/{group_of(row.owner)[0]}",
        "State": f"{row.state} (exit code {job.exit_code or 0})" if job.ended else row.state,
        "Nodes": row.nodes,
        "Cores per node": row.cpus // row.nodes,
    }
    if not row.members:
        return found
    booked_s = row.cpus * row.elapsed_s
    share = row.cpu_s / booked_s if booked_s else 0
    return found | {
        "CPU Utilized": format_duration(row.cpu_s),
        "CPU Efficiency": f"{share:.2%} of {format_duration(booked_s)} core-walltime",
        "Job Wall-clock time": format_duration(row.elapsed_s),
        "VRAM Utilized": format_size(peak_mb) if peak_mb else None,
    }
