"""Runs a command that has --tasks, --output or --error.

Like torchrun, a launcher starts a job's command. The supervisor runs it in the command's place, as
the job's owner. A job's spec may name another, as those of batch scripts do.
"""

import json
import os
import sys
from typing import Any

from vramq.gpu_worker.job import tasks
from vramq.gpu_worker.job.termination import ROLE_VARIABLE

SETTINGS_VARIABLE = "VRAMQ_LAUNCHER"


def take_settings() -> Any:
    return json.loads(os.environ.pop(SETTINGS_VARIABLE))


def main(command: list[str]) -> None:
    settings = take_settings()
    tasks.block_signals()
    number = settings.get("tasks", 1)
    first_rank = number * int(os.environ.get("VRAMQ_RANK", 0))
    outputs = tasks.Outputs(sys.stdout.fileno(), append=True)

    def stream(pattern: str | None, rank: int) -> int:
        if pattern is None:
            return sys.stdout.fileno()
        path = pattern.replace("{id}", os.environ["VRAMQ_JOB_ID"]).replace("{rank}", str(rank))
        try:
            return outputs.to_file(path)
        except OSError as error:
            sys.exit(f"vramq cannot write {path}: {error.strerror}. Give another --output.")

    output, error = settings.get("output"), settings.get("error", settings.get("output"))
    streams = [
        tasks.Streams(output=stream(output, rank), error=stream(error, rank))
        for rank in range(first_rank, first_rank + number)
    ]
    processes = []
    for local_rank, own_streams in enumerate(streams):
        ranks = _rank_variables(first_rank, local_rank, number) if "tasks" in settings else {}
        env = {**os.environ, **ranks, ROLE_VARIABLE: "tasks"}
        processes.append(tasks.start(tasks.Task(command, env), own_streams))
    statuses = tasks.wait_all(processes, stop_on_failure=True)
    tasks.exit_like(next(filter(None, statuses.values()), 0))


def _rank_variables(first_rank: int, local_rank: int, number: int) -> dict[str, str]:
    values = {
        "RANK": first_rank + local_rank,
        "WORLD_SIZE": number * int(os.environ.get("VRAMQ_WORLD_SIZE", 1)),
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": number,
        "MASTER_ADDR": os.environ.get("MASTER_ADDR", "127.0.0.1"),
    }
    return {name: str(value) for name, value in values.items()}


if __name__ == "__main__":
    main(sys.argv[1:])
