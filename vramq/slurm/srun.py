"""Usage: srun [OPTIONS] COMMAND [ARGUMENTS]

Inside a job, starts COMMAND once for each task. Outside, first asks vramq for a job, with the
options of sbatch.

  -n TASKS  -N NODES  --gpus-per-task N  -o FILE  -e FILE  --label  --kill-on-bad-exit  --pty
"""

from vramq.broker.errors import InputError
from vramq.broker.text import printable
from vramq.slurm import job_flags, steps
from vramq.slurm.allocation import Allocation
from vramq.slurm.flags import unsupported


def main(words: list[str]) -> int:
    given, command = job_flags.SRUN.parse(words)
    allocation = Allocation.current()
    inherited = job_flags.from_environment("srun", allocation.variables if allocation else None)
    flags = job_flags.overridden(inherited, given)
    job_flags.check(flags)
    if not command:
        raise InputError("No command given to execute. Put one after the options.")
    own_id = allocation and allocation.variables["SLURM_JOB_ID"]
    if (id := flags.get("jobid", own_id)) != own_id:
        raise unsupported(
            "--jobid from outside that job", f"Use `vramq exec {printable(id or '')}`."
        )
    if allocation:
        return steps.run(allocation, flags, command)
    # A step needs no connection to the queue, and starts sooner without these imports.
    from vramq.slurm import srun_jobs

    return srun_jobs.run(flags, command)
