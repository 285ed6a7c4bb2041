"""Runs one process the way that jobs are run, for `doctor`."""

import contextlib
import os
import tempfile

from broker import limits
from gpu_worker import outcomes, spool
from gpu_worker.supervisor import Order
from gpu_worker.supervisor_pool import SupervisorError, SupervisorPool

_TIME_LIMIT_S = 60


def problem() -> str | None:
    """What went wrong, or None."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(SupervisorPool()) as supervisors,
        spool.SpoolFile(f"{folder}/spool") as file,
    ):
        order = Order(
            command=["sh", "-c", "exit 0"],
            env={"PATH": os.defpath},
            cwd=folder,
            umask=0o077,
            log=f"{folder}/log",
            time_s=_TIME_LIMIT_S,
            grace_s=0,
            prepare=None,
            gang=False,
            port_is_given=False,
            caller=None,
            limits=limits.current(),
        )
        try:
            supervisors.take_back(supervisors.hand_over(order, file.fd))
        except SupervisorError as error:
            return str(error).rpartition("\n")[2] or "its supervisor was killed"
        return outcomes.from_exit_mark(spool.peek(f"{folder}/spool")["exit"], "this host").reason
