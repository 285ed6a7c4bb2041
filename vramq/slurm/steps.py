"""Runs a step, which is the tasks of one `srun` inside a job."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vramq.broker.errors import InputError
from vramq.broker.host import cuda, limits
from vramq.gpu_worker.job import tasks
from vramq.gpu_worker.job.broadcast import Broadcast
from vramq.gpu_worker.job.processes import exit_code
from vramq.gpu_worker.job.remote_tasks import RemoteProcess
from vramq.gpu_worker.job.tasks import Outputs, Process, Streams, Task
from vramq.gpu_worker.job.termination import ROLE_VARIABLE
from vramq.slurm import step_places, values
from vramq.slurm.allocation import Allocation, compressed, file_name
from vramq.slurm.flags import Flags, number, unsupported
from vramq.slurm.step_places import Place

# A task is told its cards by position, since only its own host knows their numbers.
_CARD_POSITIONS = "VRAMQ_CARD_POSITIONS"
_ONLY_FOR_JOBS = {"begin", "deadline", "dependency", "hold", "signal"}


def check(flags: Flags) -> None:
    if refused := min(flags.keys() & _ONLY_FOR_JOBS, default=None):
        raise unsupported(f"--{refused} for a step", "Give it to sbatch, or remove it.")


def run(allocation: Allocation, flags: Flags, command: list[str]) -> int:
    """Returns the highest exit code of the tasks."""
    check(flags)
    wait_s = number(flags, "wait", 0)
    limit_s = values.parse_limit(flags.get("time", "0"))
    step_file = os.open(allocation.step_file, os.O_RDWR | os.O_APPEND)
    os.write(step_file, b".")
    step = os.lseek(step_file, 0, os.SEEK_CUR) - 1
    places = step_places.choose(allocation, flags, step_file)
    kept, added = values.split_exports(flags.get("export", "ALL"), os.environ)
    cwd = os.path.abspath(flags.get("chdir", "."))
    planned = [
        (node, Task(command, kept | added | variables, cwd))
        for node, variables in _task_variables(allocation, flags, step, places)
    ]

    tasks.block_signals()
    is_appending = flags.get("open-mode", "append" * allocation.is_appending).lower() == "append"
    outputs = Outputs(os.open(allocation.log, os.O_WRONLY), append=is_appending)
    stdin, processes = Broadcast(sys.stdin.fileno()), []
    streams = [_streams(flags, task, outputs) for _, task in planned]
    chosen = flags.get("input", "")
    readers = [int(chosen)] if chosen.isdecimal() else range(len(planned))
    for rank, ((node, task), own) in enumerate(zip(planned, streams, strict=True)):
        is_copied = own.input == stdin.source and len(readers) > 1
        if rank not in readers:
            own = own._replace(input=subprocess.DEVNULL)
        elif is_copied:
            own = own._replace(input=stdin.copy())
        processes.append(_start(allocation, node, task, own))
        if is_copied:
            os.close(own.input)
    tasks.in_background(_pass_on_signals, processes, allocation.supervisor)
    if limit_s:
        tasks.in_background(_stop_after, limit_s, processes)
    ends_together = flags.get("kill-on-bad-exit", "0") != "0"
    statuses = tasks.wait_all(processes, stop_on_failure=ends_together, stop_after_s=wait_s)
    outputs.close()

    for rank in sorted(statuses):
        if (status := statuses[rank]) and "quiet" not in flags:
            how = f"Exited with exit code {status}" if status > 0 else signal.strsignal(-status)
            host = allocation.hosts[planned[rank][0]]
            tasks.write(sys.stderr.fileno(), f"srun: error: {host}: task {rank}: {how}\n".encode())
    return max(map(exit_code, statuses.values()))


def on_host(allocation: Allocation, task: Task) -> Task:
    """Completes a task's environment with what only its own host knows."""
    env = {**task.env, ROLE_VARIABLE: "tasks"}
    positions = env.pop(_CARD_POSITIONS).split()
    # The hosts of an exclusive job may differ in their number of cards.
    cards = ",".join(card for at, card in enumerate(allocation.cards) if str(at) in positions)
    env[cuda.VISIBLE_DEVICES] = cards
    if cards:
        env |= {"SLURM_STEP_GPUS": cards, "SLURM_JOB_GPUS": ",".join(allocation.cards)}
    return task._replace(env=env)


def open_streams(
    files: Mapping[str, Any], variables: Mapping[str, str], outputs: Outputs, usual: Streams
) -> Streams:
    """Opens what `files` names as input, output and error. The error follows the output."""
    paths = {
        name: os.devnull if files[name] == "none" else file_name(files[name], variables)
        for name in Streams._fields
        if files.get(name) not in (None, "all")
    }
    if "output" in paths:
        paths.setdefault("error", paths["output"])
    # These names would otherwise mean the streams of the process that copies to the file.
    own = {"/dev/stdout": usual.output, "/dev/stderr": usual.error}

    def opened(name: str, path: str) -> int:
        if name == "input":
            return os.open(path, os.O_RDONLY)
        return own.get(path) or outputs.to_file(path)

    return usual._replace(**{name: opened(name, path) for name, path in paths.items()})


def _task_variables(
    allocation: Allocation, flags: Flags, step: int, places: Sequence[Place]
) -> Iterator[tuple[int, dict[str, str]]]:
    counts = [len(place.cards_by_task) for place in places]
    of_step = {
        **dict.fromkeys(["SLURM_STEP_ID", "SLURM_STEPID"], step),
        **dict.fromkeys(["SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"], sum(counts)),
        **dict.fromkeys(["SLURM_NNODES", "SLURM_STEP_NUM_NODES"], len(places)),
        **dict.fromkeys(["SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"], compressed(counts)),
        "SLURM_STEP_NODELIST": ",".join(allocation.hosts[place.node] for place in places),
        "SLURM_LAUNCH_NODE_IPADDR": os.environ.get("MASTER_ADDR"),
        "SLURM_CPUS_PER_TASK": flags.get("cpus-per-task"),
        "SLURM_NTASKS_PER_NODE": flags.get("ntasks-per-node"),
        "SLURM_JOB_NAME": flags.get("job-name"),
    }
    for position, (node, cards_by_task) in enumerate(places):
        ranks = range(sum(counts[:position]), sum(counts[: position + 1]))
        for rank, cards in zip(ranks, cards_by_task, strict=True):
            found = of_step | {
                "SLURM_PROCID": rank,
                "SLURM_LOCALID": rank - ranks[0],
                "SLURM_GTIDS": ",".join(map(str, ranks)),
                "SLURM_NODEID": position,
                "SLURMD_NODENAME": allocation.hosts[node],
                _CARD_POSITIONS: " ".join(map(str, cards)),
            }
            # A script may have changed one of the job's variables, and its tasks then see that.
            of_job = {name: os.environ.get(name, v) for name, v in allocation.variables.items()}
            yield node, of_job | {name: str(v) for name, v in found.items() if v is not None}


def _streams(flags: Flags, task: Task, outputs: Outputs) -> Streams:
    rank, usual = int(task.env["SLURM_PROCID"]), Streams(input=sys.stdin.fileno())
    # A number names the one task that gets stdin.
    files = flags | ({"input": "all"} if flags.get("input", "").isdecimal() else {})
    try:
        streams = open_streams(files, task.env, outputs, usual)
    except OSError as error:
        raise InputError(f"Cannot open {error.filename}: {error.strerror}.") from None
    if "label" not in flags:
        return streams
    label = f"{rank:{len(str(int(task.env['SLURM_NTASKS']) - 1))}}: "
    output, error_output = (outputs.labelled(fd, label) for fd in (streams.output, streams.error))
    return streams._replace(output=output, error=error_output)


def _start(allocation: Allocation, node: int, task: Task, streams: Streams) -> Process:
    if node == allocation.node:
        return tasks.start(on_host(allocation, task), streams)
    host, port = allocation.addresses[node]
    task = task._replace(umask=_umask(), limits=limits.current())
    return RemoteProcess((host, port), Path(allocation.secret_file).read_text(), task, streams)


def _umask() -> int:
    return int(re.findall(r"Umask:\s*(\d+)", Path("/proc/self/status").read_text())[0], 8)


def _stop_after(limit_s: int, processes: Sequence[Process]) -> None:
    time.sleep(limit_s)
    tasks.write(sys.stderr.fileno(), b"srun: error: *** STEP CANCELLED DUE TO TIME LIMIT ***\n")
    tasks.stop(processes)


def _pass_on_signals(processes: Sequence[Process], supervisor: int) -> None:
    while True:
        received = signal.sigwaitinfo(tasks.BLOCKED)
        # The tasks have already had a signal that came from a terminal or from the supervisor.
        if (received.si_pid, received.si_signo) == (supervisor, signal.SIGTERM):
            tasks.is_stopping.set()
        elif received.si_pid not in (supervisor, 0):
            for process in processes:
                process.send_signal(received.si_signo)
