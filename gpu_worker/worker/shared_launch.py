"""Completes a launch in shared mode, where the worker must open nothing that the owner names.

The worker only writes scratch files, which the root supervisor gives to the owner. Whatever reads
the owner's own files runs as the owner, in gpu_worker/job/starter.py.
"""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from vramq.broker import accounts
from vramq.broker.hosts import Card
from vramq.broker.jobs import Outcome
from vramq.broker.store.members import Claim
from vramq.broker.text import printable, quoted
from vramq.gpu_worker import spool
from vramq.gpu_worker.job import starter
from vramq.gpu_worker.job.root_supervisor import SharedLaunch
from vramq.gpu_worker.job.supervisor import Launch
from vramq.gpu_worker.worker import launch, leftovers
from vramq.gpu_worker.worker.context import WorkerContext
from vramq.gpu_worker.workspace import read_end

_POLL_S = 0.2
# Ending a lost member's processes may take this long beyond their grace time.
_CLEAN_UP_MARGIN_S = 60


def refusal(claim: Claim) -> Outcome | None:
    """Returns the member's outcome if this host runs no job as its owner."""
    problem = accounts.why_not_owner(claim.owner, claim.spec.uid, os.getuid())
    if problem is None:
        return None
    reason = (
        f"{claim.member.host} cannot run it as {quoted(claim.owner)}: {problem}. "
        "Its owner needs a personal account with the same uid on every host"
    )
    return Outcome(cause="unstartable", exit_code=126, reason=reason)


def prepare(
    context: WorkerContext, claim: Claim, cards: Sequence[Card], base: Launch
) -> SharedLaunch:
    spec, workspace, token = claim.spec, context.workspace, claim.member.token
    owner = accounts.find(claim.owner)
    assert owner
    identity = {"HOME": owner.pw_dir, "USER": owner.pw_name, "LOGNAME": owner.pw_name}
    if claim.environment is None:
        identity["SHELL"] = owner.pw_shell
    base["env"] |= {name: value for name, value in identity.items() if name not in spec.env}
    if base["caller"] and not _is_process_of(owner, base["caller"]):
        base["caller"] = None

    kinds = ["progress", "report"]
    if spec.call:
        kinds += launch.call_files(spec.call)
    if claim.script:
        kinds.append("script")
    if spec.warm:
        base["command"] = launch.warm_command(
            context, claim, base["command"], workspace.home.api_url
        )
        kinds.append("resident")
    if claim.snapshot or claim.sources:
        base = _through_starter(context, claim, base, owner)
        kinds += ["start", "changes"]
    return SharedLaunch(
        **base,
        owner=owner.pw_name,
        uid=spec.uid,
        files=[workspace.scratch(token, kind) for kind in kinds],
        mem_mb=claim.member.mem_mb,
        # A job without --cpus may have a core booked, but it did not ask to be held to that.
        millicores=claim.member.millicores if spec.threads else 0,
        minors=[_minor_number(card) for card in cards] if context.device_filter else None,
    )


def changed_code(context: WorkerContext, token: str) -> str | None:
    """Returns the changed files that the starter found."""
    names = read_end(context.workspace.scratch(token, "changes"), starter.LONGEST_CHANGES)
    return printable(names.decode(errors="replace"), 200) or None


def end_leftovers(context: WorkerContext, token: str, marks: Mapping[str, Any]) -> bool:
    """Ends a lost member's processes, by a command that runs as their owner.

    Returns False if that must be tried again.
    """
    if "owner" not in marks or marks["pid_space"] != spool.pid_space():
        return True
    clean_up = SharedLaunch(
        command=[sys.executable, "-I", "-m", leftovers.__name__],
        env={leftovers.MEMBER_VARIABLE: json.dumps([token, marks])},
        cwd="/",
        umask=0o077,
        log=context.workspace.log(token),
        time_s=marks.get("grace_s", 0) + _CLEAN_UP_MARGIN_S,
        grace_s=0,
        prepare=None,
        gang=False,
        port_is_given=False,
        caller=None,
        limits=None,
        max_log_bytes=None,
        notice=None,
        notice_to=None,
        has_launcher=False,
        keeps_work=False,
        owner=marks["owner"],
        uid=None,
        files=[],
        mem_mb=0,
        millicores=0,
        minors=None,
    )
    with tempfile.TemporaryFile("a+b", dir=context.workspace.path) as marks_of_clean_up:
        supervisor = context.supervisors.hand_over(clean_up, marks_of_clean_up.fileno())
    try:
        while not wait([supervisor.socket], _POLL_S):
            if context.closing.is_set():
                return False
        with contextlib.suppress(ConnectionError):
            return bool(supervisor.socket.recv(1))
        return False
    finally:
        context.supervisors.dismiss(supervisor)


def _through_starter(
    context: WorkerContext, claim: Claim, base: Launch, owner: accounts.Account
) -> Launch:
    token, jobs = claim.member.token, context.store.jobs
    start = starter.Start(
        launch=base,
        root=claim.spec.root or "",
        snapshot=jobs.blob(claim.snapshot) if claim.snapshot else None,
        copy=claim.snapshot and f"{owner.pw_dir}/.cache/vramq/snapshots/{claim.snapshot}",
        shim=context.programs.shim_folder(),
        digests=None if claim.snapshot else jobs.blob(claim.sources or ""),
        changes_file=context.workspace.scratch(token, "changes"),
    )
    path = context.workspace.scratch(token, "start")
    Path(path).write_text(json.dumps(start))
    program = [sys.executable, "-I", "-X", "utf8", "-m", starter.__name__, path]
    prepare = [*program, "prepare"] if base["prepare"] else None
    return base | {"command": [*program, "command"], "prepare": prepare}


def _is_process_of(owner: accounts.Account, pid: int) -> bool:
    """Checks a pid that the owner named, since its descendants' VRAM will count as the job's."""
    with contextlib.suppress(OSError):
        return os.stat(f"/proc/{pid}").st_uid == owner.pw_uid
    return False


def _minor_number(card: Card) -> int:
    if card.minor is None:
        raise LookupError(f"NVML names no device file for gpu{card.index}. Turn device_filter off")
    return card.minor
