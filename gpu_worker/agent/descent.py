"""Traces processes to the members that they descend from."""

import os
from collections.abc import Mapping

from vramq.gpu_worker.agent.vram import OUTSIDER
from vramq.gpu_worker.job.processes import Process, describe_process, process_table

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")


def owner_of(
    pid: int, supervisors: Mapping[int, str], table: Mapping[int, Process] | None = None
) -> str | None:
    """Returns the token of the supervisor above a pid, or OUTSIDER, or None for an unseen pid."""
    look_up = describe_process if table is None else table.get
    ancestor = pid
    while ancestor not in supervisors:
        process = look_up(ancestor)
        if process is None:
            break
        ancestor = process.parent
    return None if ancestor == pid else supervisors.get(ancestor, OUTSIDER)


def cpu_seconds(supervisors: Mapping[int, str]) -> dict[str, float]:
    table = process_table()
    seconds = dict.fromkeys(supervisors.values(), 0.0)
    for pid, process in table.items():
        if token := owner_of(pid, supervisors, table):
            seconds[token] += process.cpu_ticks / _TICKS_PER_S
    return seconds
