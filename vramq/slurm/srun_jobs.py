"""Gets a job for an `srun` that was typed outside of one, and runs the step in it."""

import contextlib
import os
import re
import shlex
import signal
import sys
from collections.abc import Mapping

from vramq.broker.options import Options
from vramq.broker.settings import Settings
from vramq.broker.text import printable
from vramq.client.autostart import ensure_started
from vramq.commands import interactive
from vramq.commands.context import current_settings
from vramq.commands.output import note
from vramq.service import Service
from vramq.service.models import Selection
from vramq.slurm import exports, job_options, sbatch, submission
from vramq.slurm import layout as layouts
from vramq.slurm.allocation import Allocation
from vramq.slurm.dependencies import Dependencies
from vramq.slurm.flags import Flags, unsupported

_OF_THE_STEP = ("input", "output", "error", "open-mode", "label", "kill-on-bad-exit", "quiet")
_LONGEST_NAME = 200
_RANK_PREFIX = re.compile(rb"(?m)^\[rank [0-9]+\] ")


def run(flags: Flags, command: list[str]) -> int:
    if "test-only" in flags:
        raise unsupported("srun --test-only", "Use sbatch --test-only.")
    flags = {"job-name": printable(os.path.basename(command[0]), _LONGEST_NAME)} | flags
    own = (f"--{name}={flags[name]}".removesuffix("=") for name in _OF_THE_STEP if name in flags)
    step = ["srun", *own, "--", *command]
    settings = current_settings()
    ensure_started(settings)
    with contextlib.closing(Service.connect(settings)) as service:
        hosts = service.hosts()
        # The terminal can reach only this machine. If there are others, the job should be free.
        is_only_host = len(hosts) == 1 and interactive.is_here(hosts[0]) and "signal" not in flags
    if "pty" in flags or is_only_host:
        return _in_terminal(settings, flags, command, command if "pty" in flags else step)
    return _as_batch_job(settings, flags, command, step)


def _in_terminal(settings: Settings, flags: Flags, command: list[str], step: list[str]) -> int:
    layout = layouts.of_job(flags)
    if "pty" in flags and len(layout.tasks) > 1:
        raise unsupported("--pty on several nodes", "Ask for one node, or use sbatch.")
    with contextlib.closing(Service.connect(settings)) as service:
        given = job_options.translate(service, flags, layout, {})
        given |= Dependencies(service, flags).options(None) | {"if_unmet": None}
    Options.parse(given)
    variables = job_options.variables(flags, layout, given)
    if "pty" in flags:
        variables.setdefault("SLURM_NTASKS", "1")

    def adapt(env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
        kept, added = exports.split(flags.get("export", "ALL"), env)
        allocation = Allocation.create(
            {"layout": layout, "variables": variables}, env, os.getpid(), os.devnull
        )
        cards = {"CUDA_VISIBLE_DEVICES": env["CUDA_VISIBLE_DEVICES"]}
        return step, allocation.environment(kept | added | cards)

    return interactive.run(settings, command, given, adapt)


def _as_batch_job(settings: Settings, flags: Flags, command: list[str], step: list[str]) -> int:
    service = Service.connect(settings)
    of_job = {name: flags[name] for name in flags if name not in _OF_THE_STEP}
    of_job |= {"no-requeue": "", "kill-on-invalid-dep": "yes"}
    script = sbatch.wrapped(f"exec {shlex.join(step)}")
    [receipt] = service.submit(
        submission.build(service, settings, of_job, script, command)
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
    return sbatch.exit_status(job)
