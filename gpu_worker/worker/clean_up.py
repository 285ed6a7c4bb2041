"""Ends the processes of a lost member, with the rights that this takes."""

import contextlib
import functools
import json
import tempfile
from collections.abc import Mapping
from multiprocessing.connection import wait
from typing import Any

from vramq.gpu_worker.job import leftovers, processes
from vramq.gpu_worker.job.launch import Launch
from vramq.gpu_worker.worker.context import WorkerContext

_POLL_S = 0.2
# Ending a lost member's processes may take this long beyond their grace time.
_MARGIN_S = 60


def end_leftovers(context: WorkerContext, token: str, marks: Mapping[str, Any]) -> bool:
    """Returns False if it must be tried again."""
    workspace = context.workspace
    if workspace.is_shared:
        return _end_as_owner(context, token, marks)

    write_to_log = functools.partial(workspace.add_to_log, token)
    return leftovers.end(token, marks, context.closing, write_to_log)


def _end_as_owner(context: WorkerContext, token: str, marks: Mapping[str, Any]) -> bool:
    if "owner" not in marks or marks["pid_space"] != processes.pid_space():
        return True
    launch = Launch(
        command=context.programs.command(leftovers.__name__),
        env={leftovers.MEMBER_VARIABLE: json.dumps([token, marks])},
        log=context.workspace.log(token),
        time_s=marks.get("grace_s", 0) + _MARGIN_S,
        owner=marks["owner"],
        allows_expired=True,
    )
    with tempfile.TemporaryFile("a+b", dir=context.workspace.path) as marks_of_clean_up:
        supervisor = context.supervisors.hand_over(launch, marks_of_clean_up.fileno())
    try:
        while not wait([supervisor.socket], _POLL_S):
            if context.closing.is_set():
                return False
        with contextlib.suppress(ConnectionError):
            # The command cannot start while the owner's account cannot be looked up.
            return bool(supervisor.socket.recv(1)) and not leftovers.noted_in(marks)
        return False
    finally:
        context.supervisors.dismiss(supervisor)
