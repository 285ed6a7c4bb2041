"""The launcher of a batch script. It runs on each host of the job, as its owner.

On the first host it starts the script. On the others it only starts the tasks that `srun` sends.
It and all that it imports use only the standard library.
"""

import os
import re
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vramq.broker.host import cuda
from vramq.gpu_worker.job import launcher, tasks
from vramq.gpu_worker.job.remote_tasks import Gang
from vramq.gpu_worker.job.termination import ROLE_VARIABLE
from vramq.slurm import job_folder, steps
from vramq.slurm.allocation import Allocation, private_file

_OF_THE_SCRIPT = {ROLE_VARIABLE: "script", "ENVIRONMENT": "BATCH"}
_OF_THE_HOST = ("VRAMQ_", "SLURM_TMPDIR")
_LOGIN_SHELL = re.compile(rb"#!.*bash .*(-\w*l|--login)")


def main(command: list[str]) -> None:
    settings = launcher.take_settings()
    secret = settings["secret"] or secrets.token_hex(16)
    with job_folder.temporary(os.environ["VRAMQ_JOB_ID"], secret) as folder:
        settings["variables"]["SLURM_TMPDIR"] = folder
        status = _run(settings, command)
    tasks.exit_like(status)


def _run(settings: Mapping[str, Any], command: list[str]) -> int:
    allocation = Allocation.create(settings, os.environ, os.getppid(), f"/proc/{os.getpid()}/fd/1")
    gang = None
    if len(allocation.hosts) > 1:
        try:
            gang = Gang(settings["secret"])
        except (OSError, EOFError) as error:
            sys.exit(f"The job's hosts cannot reach each other: {error}. Check their `address`.")
        allocation = allocation._replace(
            addresses=gang.addresses, secret_file=private_file(settings["secret"])
        )
    env = allocation.environment(os.environ)
    tasks.block_signals()
    if gang:
        own = {name: value for name, value in env.items() if name.startswith(_OF_THE_HOST)}
        gang.serve(lambda task: steps.on_host(allocation, task._replace(env={**task.env, **own})))
    if gang and allocation.node:
        gang.await_end()
        return 0

    streams = _streams(settings, allocation)
    if not allocation.cards:
        del env[cuda.VISIBLE_DEVICES]
    if _LOGIN_SHELL.match(Path(command[0]).read_bytes()):
        env |= _through_login(env)
    script = tasks.start(tasks.Task(command, env | _OF_THE_SCRIPT), streams)
    if isinstance(script, subprocess.Popen):
        _watch(script, allocation, streams.error)
    return script.wait()


def _streams(settings: Mapping[str, Any], allocation: Allocation) -> tasks.Streams:
    outputs = tasks.Outputs(sys.stdout.fileno(), append=allocation.is_appending)
    try:
        return steps.open_streams(settings, allocation.variables, outputs, tasks.Streams())
    except OSError as error:
        sys.exit(f"vramq cannot open {error.filename}: {error.strerror}. Name another file.")


def _through_login(env: Mapping[str, str]) -> dict[str, str]:
    """Returns variables that put our commands on PATH again, since /etc/profile may reset it."""
    return {
        "BASH_ENV": str(Path(__file__).with_name("bash_env.sh")),
        "VRAMQ_SLURM_PATH": env.get("PATH", "").partition(":")[0],
        "VRAMQ_SLURM_BASH_ENV": env.get("BASH_ENV", ""),
    }


def _watch(script: "subprocess.Popen[bytes]", allocation: Allocation, error: int) -> None:
    """Waits for the script. If the job is stopped meanwhile, says so in Slurm's words."""
    while script.poll() is None or signal.SIGTERM in signal.sigpending():
        received = signal.sigwaitinfo([signal.SIGTERM, signal.SIGCHLD])
        if (received.si_signo, received.si_pid) == (signal.SIGTERM, allocation.supervisor):
            job, host = allocation.variables["SLURM_JOB_ID"], allocation.hosts[0]
            why = " DUE TO TIME LIMIT" if signal.SIGXCPU in signal.sigpending() else ""
            when = time.strftime("%Y-%m-%dT%H:%M:%S")
            line = f"slurmstepd: error: *** JOB {job} ON {host} CANCELLED AT {when}{why} ***\n"
            tasks.write(error, line.encode())
            return


if __name__ == "__main__":
    main(sys.argv[1:])
