"""Gets a job for `salloc`, or for an `srun` that was typed outside of one, and runs that in it."""

import base64
import contextlib
import os
import re
import secrets
import select
import shlex
import signal
import sys
from collections.abc import Mapping

from vramq.broker.config.options import Options
from vramq.broker.config.settings import Settings
from vramq.broker.errors import InputError
from vramq.broker.host import cuda
from vramq.broker.text import printable
from vramq.broker.units import parse_duration
from vramq.commands.context import current_settings
from vramq.commands.output import note
from vramq.commands.run import is_here, run_job
from vramq.service import Service
from vramq.service.models import Selection
from vramq.slurm import job_folder, job_options, sbatch, submission, values
from vramq.slurm import layout as layouts
from vramq.slurm.allocation import Allocation
from vramq.slurm.flags import Flags, unsupported
from vramq.slurm.submission import Dependencies
from vramq.submission import sending
from vramq.submission.autostart import ensure_started

_OF_THE_STEP = (
    "input",
    "output",
    "error",
    "open-mode",
    "label",
    "kill-on-bad-exit",
    "quiet",
    "wait",
)
_LONGEST_NAME = 200
# As base64, this much fits in a script.
_LARGEST_INPUT = 2 << 20
# Too short gives up on a slow producer. Too long delays each srun that inherits an idle pipe.
_INPUT_PATIENCE_S = 1
_USE_A_FILE = "Put it in a file that the hosts can read, and name that with --input."
_RANK_PREFIX = re.compile(rb"(?m)^\[rank [0-9]+\] ")


def run(flags: Flags, command: list[str]) -> int:
    own = (f"--{name}={flags[name]}".removesuffix("=") for name in _OF_THE_STEP if name in flags)
    step = command if "pty" in flags else ["srun", *own, "--", *command]
    return allocate(flags, command, step, needs_terminal="pty" in flags)


def allocate(flags: Flags, command: list[str], step: list[str], *, needs_terminal: bool) -> int:
    """Runs `step` in a new job, which shows `command` as its own."""
    flags = {"job-name": printable(os.path.basename(command[0]), _LONGEST_NAME)} | flags
    settings = current_settings()
    ensure_started(settings)
    with contextlib.closing(Service.connect(settings)) as service:
        hosts = service.hosts()
        # The terminal can reach only this machine. If there are others, the job should be free.
        is_only_host = len(hosts) == 1 and is_here(hosts[0]) and "signal" not in flags
    if needs_terminal and len(layouts.of_job(flags).tasks) > 1:
        raise unsupported("A terminal on several nodes", "Ask for one node, or use sbatch.")
    if needs_terminal or is_only_host:
        return _in_terminal(settings, flags, command, step)
    return _as_batch_job(settings, flags, command, step)


def _in_terminal(settings: Settings, flags: Flags, command: list[str], step: list[str]) -> int:
    layout = layouts.of_job(flags)
    with contextlib.closing(Service.connect(settings)) as service:
        given = job_options.translate(service, flags, layout, {})
        given |= Dependencies(service, flags).options(None) | {"if_unmet": None}
    Options.parse(given)
    variables = job_options.variables(flags, layout, given)
    if "pty" in flags:
        variables.setdefault("SLURM_NTASKS", "1")

    def adapt(env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
        kept, added = values.split_exports(flags.get("export", "ALL"), env)
        folder = job_folder.temporary(env["VRAMQ_JOB_ID"], secrets.token_hex(16))
        variables["SLURM_TMPDIR"] = stack.enter_context(folder)
        limit_s = given["time"] and parse_duration(given["time"])
        known = {"layout": layout, "variables": variables, "time_s": limit_s}
        allocation = Allocation.create(known, env, os.getpid(), os.devnull)
        cards = {cuda.VISIBLE_DEVICES: env[cuda.VISIBLE_DEVICES]}
        return step, allocation.environment(kept | added | cards)

    with contextlib.ExitStack() as stack:
        return run_job(settings, command, given, adapt)


def _as_batch_job(settings: Settings, flags: Flags, command: list[str], step: list[str]) -> int:
    service = Service.connect(settings)
    of_job = {name: flags[name] for name in flags if name not in _OF_THE_STEP}
    of_job |= {"no-requeue": "", "kill-on-invalid-dep": "yes"}
    stdin = b"" if "input" in flags else _read_stdin()
    script = sbatch.wrapped(_with_stdin(f"exec {shlex.join(step)}", stdin))
    [receipt] = sending.submit(
        service, submission.build(service, settings, of_job, script, command)
    ).receipts
    is_gang = len(layouts.of_job(flags).tasks) > 1
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        for chunk in service.logs(receipt.id, follow=True, note=note):
            sys.stdout.buffer.write(_RANK_PREFIX.sub(b"", chunk) if is_gang else chunk)
            sys.stdout.buffer.flush()
    except (KeyboardInterrupt, BrokenPipeError):
        service.cancel(Selection([str(receipt.id)]))
        raise
    job = service.get(receipt.id)
    if not job.attempts or job.attempts[-1].cause != "exited":
        note(f"srun: {job.ending()}")
    if stdin is None and job.state == "failed":
        note(f"srun: The job had no stdin, since nothing had come yet. {_USE_A_FILE}")
    return 0 if job.state == "complete" else job.exit_code or 1


def _read_stdin() -> bytes | None:
    """Returns all of stdin, or None if it is a pipe that stays silent, as it does under ssh."""
    if not sys.stdin or sys.stdin.isatty():
        return b""
    if not select.select([sys.stdin], [], [], _INPUT_PATIENCE_S)[0]:
        return None
    try:
        data = sys.stdin.buffer.read(_LARGEST_INPUT + 1)
    except OSError:
        # nohup leaves a stdin that cannot be read.
        return b""
    if len(data) > _LARGEST_INPUT:
        raise InputError(f"Stdin is over 2 MiB, which is too much to send. {_USE_A_FILE}")
    return data


def _with_stdin(line: str, stdin: bytes | None) -> str:
    if stdin is None:
        # Reading this fails, so the command cannot take input that came too late for empty input.
        return f"{line} 0>/dev/null"
    if not stdin:
        return line
    return f"base64 -d <<'.' | {line}\n{base64.encodebytes(stdin).decode()}."
