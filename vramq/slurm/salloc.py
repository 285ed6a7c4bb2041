"""Usage: salloc [OPTIONS] [COMMAND [ARGUMENTS]]

Asks vramq for a job, with the options of sbatch, and runs COMMAND or your shell in it.
There, srun starts tasks.
"""

import os

from vramq.slurm import job_flags, srun_jobs


def main(words: list[str]) -> int:
    given, command = job_flags.SALLOC.parse(words)
    flags = job_flags.overridden(job_flags.from_environment("salloc"), given)
    job_flags.check(flags)
    if command:
        return srun_jobs.allocate(flags, command, command, needs_terminal=False)
    shell = [os.environ.get("SHELL") or "sh"]
    return srun_jobs.allocate(
        {"job-name": "interactive"} | flags, shell, shell, needs_terminal=True
    )
