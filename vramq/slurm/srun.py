"""Usage: srun [OPTIONS] COMMAND [ARGUMENTS]

Inside a job, starts COMMAND once for each task. Outside, first asks vramq for a job, with the
options of sbatch.

  -n TASKS  -N NODES  --gpus-per-task N  -o FILE  -e FILE  --label  --kill-on-bad-exit  --pty
"""

from vramq.broker.errors import InputError
from vramq.slurm import job_flags, steps
from vramq.slurm.allocation import Allocation


def main(words: list[str]) -> int:
    given, command = job_flags.SRUN.parse(words)
    flags = job_flags.merged(given)
    job_flags.check(flags, is_srun=True)
    if not command:
        raise InputError("No command given to execute. Put one after the options.")
    if allocation := Allocation.current():
        return steps.run(allocation, flags, command)
    # A step needs no connection to the queue, and starts sooner without these imports.
    from vramq.slurm import srun_jobs

    return srun_jobs.run(flags, command)
