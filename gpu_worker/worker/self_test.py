"""Runs one process the way that jobs are run, for `doctor`."""

import contextlib
import os
import tempfile
from pathlib import Path

from vramq.broker import limits
from vramq.gpu_worker import spool
from vramq.gpu_worker.job.supervisor import Launch
from vramq.gpu_worker.worker import outcomes
from vramq.gpu_worker.worker.programs import Programs
from vramq.gpu_worker.worker.supervisor_pool import SupervisorError, SupervisorPool

_TIME_LIMIT_S = 60


def problem() -> str | None:
    """Runs the test. Returns what went wrong, or None if it passed."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(SupervisorPool(Programs(Path(folder)))) as supervisors,
        spool.SpoolFile(f"{folder}/spool") as file,
    ):
        launch = Launch(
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
            max_log_bytes=None,
            notice=None,
            notice_to=None,
            has_launcher=False,
            keeps_work=False,
        )
        try:
            supervisors.take_back(supervisors.hand_over(launch, file.fd))
        except SupervisorError as error:
            return str(error).rpartition("\n")[2] or "its supervisor was killed"
        return outcomes.from_exit_mark(spool.peek(f"{folder}/spool")["exit"], "this host").reason
