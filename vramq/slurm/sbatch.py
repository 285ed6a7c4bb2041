"""Usage: sbatch [OPTIONS] [SCRIPT [ARGUMENTS]]

Queues a batch script in vramq. Options may also stand in #SBATCH lines at the top of the script.
Without SCRIPT or --wrap, the script is read from stdin.

  -J NAME  -p PARTITION  -t TIME  -N NODES  -n TASKS  -c CORES  --mem SIZE  --gres gpu[:MODEL]:N
  -o FILE  -e FILE  -a 0-15%4  -d afterok:ID  --signal [B:]USR1@90  --export ALL,A=1  --wait

For a share of a card, give --gres=gpu:1,gpumem:8G, or add a line like `#VRAMQ --vram=8G`.
"""

import functools
import json
import os
import sys

from vramq.broker.errors import InputError
from vramq.broker.model.jobs import JobRecord
from vramq.broker.text import printable
from vramq.commands.context import current_settings
from vramq.commands.flags import ask_for_json
from vramq.commands.output import note
from vramq.service import Service
from vramq.slurm import directives, job_flags, script_checks, submission
from vramq.slurm.directives import Script
from vramq.slurm.flags import Flags
from vramq.submission import sending
from vramq.submission.autostart import ensure_started
from vramq.submission.command_lines import portable
from vramq.views.submissions import NO_HOST_ONLINE
from vramq.views.why import preview

_LONGEST_NAME = 200


def main(words: list[str]) -> int:
    try:
        given, rest = job_flags.SBATCH.parse(words)
    except InputError:
        if "--json" in words:
            ask_for_json()
        raise
    if "json" in given:
        ask_for_json()
    script, name, command = _script(given, rest)
    flags = functools.reduce(
        job_flags.overridden, [script.flags, job_flags.from_environment("sbatch"), given]
    )
    if "wrap" in script.flags:
        raise InputError("--wrap cannot be a directive. Write the command in the script.")
    job_flags.check(flags)
    for warning in script_checks.check(script, flags):
        note(f"sbatch: warning: {warning}")
    flags["job-name"] = flags.get("job-name") or printable(name, _LONGEST_NAME)
    flags["output"] = flags.get("output") or f"slurm-{'%A_%a' if 'array' in flags else '%j'}.out"

    settings = current_settings()
    ensure_started(settings)
    service = Service.connect(settings)
    requests = submission.build(service, settings, flags, script, command)
    if "test-only" in flags:
        for line in preview(requests[:1], 1, service.preview(requests)):
            note(f"sbatch: {line}")
        return 0
    receipts, awaits_host = sending.submit(service, requests)
    if awaits_host:
        note(f"sbatch: {NO_HOST_ONLINE}")
    if "json" in given:
        print(json.dumps({"ids": [each.id for each in receipts]}))
    elif "parsable" in flags or "quiet" not in flags:
        print(f"{'' if 'parsable' in flags else 'Submitted batch job '}{receipts[0].id}")
    if "wait" not in flags:
        return 0
    sys.stdout.flush()
    return max(map(exit_status, service.wait([each.id for each in receipts], warn=note)))


def exit_status(job: JobRecord) -> int:
    """As in Slurm, a script that a signal has ended gives 1."""
    is_killed = job.attempts and job.attempts[-1].killed_by
    return 0 if job.state == "complete" else 1 if is_killed else job.exit_code or 1


def _script(given: Flags, rest: list[str]) -> tuple[Script, str, list[str]]:
    """Returns the script, the job's default name, and the command that vramq shows."""
    if "wrap" in given:
        if rest:
            raise InputError(
                "Script arguments not permitted with --wrap. Put quotes around all of it."
            )
        return wrapped(given["wrap"]), "wrap", ["sh", "-c", given["wrap"]]
    name = os.path.basename(rest[0]) if rest else "sbatch"
    # Scripts find their own folder by the Command= of `scontrol show job`.
    path = os.path.abspath(rest[0]) if rest else name
    return directives.read(rest[0] if rest else None), name, [path, *rest[1:]]


def wrapped(line: str) -> Script:
    """Returns a script that runs one line. `sh -c LINE` shows as its command, so it drops those."""
    # Only bash passes on exported functions, such as `module`.
    has_functions = any(name.startswith("BASH_FUNC_") for name in os.environ)
    shell = "/usr/bin/env bash" if has_functions else "/bin/sh"
    return Script(f"#!{shell}\nset --\n{portable(line)}\n", {}, {})
