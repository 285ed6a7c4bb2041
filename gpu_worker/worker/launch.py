"""Turns a claim into a `Launch` for a supervisor: the command, and the job's environment."""

import json
import os
import random
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from vramq.broker import notices
from vramq.broker.hosts import Card
from vramq.broker.specs import Call, Launcher
from vramq.broker.store.members import Claim
from vramq.gpu_worker.job import launcher, stand_in, warm_process
from vramq.gpu_worker.job.supervisor import Launch
from vramq.gpu_worker.worker import launchers, variables
from vramq.gpu_worker.worker.context import WorkerContext
from vramq.gpu_worker.worker.programs import Programs
from vramq.gpu_worker.workspace import Workspace

_BASIC_VARIABLES = ("HOME", "LANG", "LOGNAME", "PATH", "SHELL", "USER")
# These lie below the ports that Linux gives to outgoing connections, and torchrun's 29400 and
# 29500.
_PORTS = range(20000, 29000)


def free_port() -> int:
    while True:
        port = random.choice(_PORTS)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


def prepare(
    claim: Claim,
    cards: Sequence[Card],
    workspace: Workspace,
    programs: Programs,
    by_uuid: bool = False,
) -> Launch:
    """Builds the launch. `cards` are the booked cards, with the indices they have in this boot."""
    spec = claim.spec
    token = claim.member.token
    command = spec.command
    if spec.call:
        Path(workspace.scratch(token, "call")).write_text(spec.call.dumps())
        runner = "pickle_runner.py" if spec.call.pickled else "runner.py"
        files = (workspace.scratch(token, kind) for kind in call_files(spec.call))
        command = [*command, programs.path(runner), *files]
    elif spec.caller:
        command = [sys.executable, "-I", "-S", programs.path("stand_in.py"), spec.caller.socket]
    else:
        command = launchers.with_rendezvous(command, claim)
    notice = notices.parse(spec.signal) if spec.signal else None
    return Launch(
        command=command,
        env=_environment(claim, cards, workspace) | variables.pinning(cards, by_uuid),
        # The caller's folder need not be open to the worker's account.
        cwd="/" if spec.caller else spec.cwd,
        umask=spec.umask,
        log=workspace.log(token),
        time_s=spec.time_s,
        grace_s=spec.grace_s,
        prepare=spec.prepare,
        gang=claim.world_size > 1,
        port_is_given="MASTER_PORT" in spec.env,
        caller=spec.caller.pid if spec.caller else None,
        limits=spec.limits,
        max_log_bytes=workspace.max_log_bytes,
        notice=notice and (notice.signal.value, notice.lead_s),
        notice_to=spec.signal_to,
        has_launcher=False,
        keeps_work=bool(spec.resumable) or spec.on_timeout == "requeue",
    )


def place_script(context: WorkerContext, claim: Claim, launch: Launch) -> None:
    """Writes the copy of the job's script, and makes that the command's first word."""
    text = json.loads(context.store.jobs.blob(claim.script or "") or '""')
    path = Path(context.workspace.scratch(claim.member.token, "script"))
    path.touch(0o700)
    path.write_bytes(text.encode(errors="surrogateescape"))
    launch["command"] = [str(path), *launch["command"][1:]]


def add_launcher(claim: Claim, launch: Launch) -> None:
    """Puts the job's launcher before its command, if it has one or its options call for ours."""
    spec = claim.spec
    ours = spec.model_dump(include={"tasks", "output", "error"}, exclude_none=True)
    chosen = spec.launcher or (Launcher(module=launcher.__name__, settings=ours) if ours else None)
    if chosen:
        launch["command"] = [*launcher.command_for(chosen.module), *launch["command"]]
        launch["env"] = launch["env"] | {launcher.SETTINGS_VARIABLE: json.dumps(chosen.settings)}
        launch["has_launcher"] = True


def call_files(call: Call) -> list[str]:
    """Returns the kinds of the scratch files that a call's runner takes, in their order."""
    return ["call", "result", "arguments", "pickle"] if call.pickled else ["call", "result"]


def needs_uuids(context: WorkerContext, cards: Sequence[Card]) -> bool:
    """Tells whether an index might lead CUDA to another card than the one that was booked."""
    if not cards or cards[0].simulated:
        return False
    # Behind the device filter, CUDA may number only the cards that it can open.
    if context.device_filter and context.workspace.is_shared:
        return True
    doubtful = context.store.hosts.reading(context.host_id.name).first_doubtful
    return variables.may_be_misnumbered(cards, doubtful)


def warm_command(context: WorkerContext, claim: Claim, command: list[str], url: str) -> list[str]:
    """Returns the command of a warm process, which takes its calls from `url`."""
    assert claim.spec.warm
    token = claim.member.token
    config = warm_process.WarmProcessConfig(
        url=url, host_id=context.host_id, token=token, command=command, warm=claim.spec.warm
    )
    return config.command_for(context.workspace.scratch(token, "resident"))


def rendezvous(port: object) -> dict[str, str]:
    # torchrun reads the defaults of its options from PET_ variables.
    return {"MASTER_PORT": str(port), "PET_MASTER_PORT": str(port)}


def _environment(claim: Claim, cards: Sequence[Card], workspace: Workspace) -> dict[str, str]:
    member = claim.member
    if claim.environment is None:
        inherited = {name: os.environ[name] for name in _BASIC_VARIABLES if name in os.environ}
    else:
        inherited = variables.inheritable(claim.environment, claim.spec.env)
    overridable = rendezvous(claim.spec.env.get("MASTER_PORT", member.port))
    overridable |= _gang_variables(claim)
    overridable |= {"PWD": claim.spec.cwd, "PET_NPROC_PER_NODE": str(len(cards) or 1)}
    if claim.spec.caller:
        overridable[stand_in.SECRET_VARIABLE] = claim.spec.caller.secret
    vram_mb = member.bookings[0].vram_mb if cards else 0
    fixed = {
        "VRAMQ_JOB_ID": str(claim.job),
        "VRAMQ_ATTEMPT": str(claim.attempt),
        "VRAMQ_HOSTS": ",".join(claim.hosts),
        **({"VRAMQ_FIRST_ID": claim.first_id} if claim.first_id else {}),
        "VRAMQ_SIGNAL": (claim.spec.signal or "TERM").partition("@")[0],
        "VRAMQ_VRAM_MB": str(vram_mb),
        **variables.fractions(vram_mb, cards[0] if cards else None),
        "VRAMQ_PROGRESS": workspace.scratch(member.token, "progress"),
        "VRAMQ_REPORT": workspace.scratch(member.token, "report"),
        variables.TOKEN_VARIABLE: member.token,
    }
    # Python would otherwise hold back its output, since it writes to a pipe.
    defaults = {"PYTHONUNBUFFERED": "1"}
    given = inherited | claim.spec.env
    caps = variables.thread_caps(claim.spec.threads, given)
    if cards and (vram_mb < cards[0].capacity_mb or claim.spec.spare_vram):
        is_strict = claim.is_enforced or claim.spec.retry_oom
        caps |= variables.vram_caps(vram_mb, cards[0], given, is_strict)
    if caps:
        defaults |= caps | {variables.CAPS_VARIABLE: json.dumps(caps)}
    return {**defaults, **inherited, **overridable, **claim.spec.env, **fixed}


def _gang_variables(claim: Claim) -> dict[str, str]:
    member = claim.member
    if member.master_address is None:
        return {}
    values = {
        **dict.fromkeys(["MASTER_ADDR", "PET_MASTER_ADDR"], member.master_address),
        **dict.fromkeys(["VRAMQ_RANK", "PET_NODE_RANK", "NODE_RANK"], member.rank),
        **dict.fromkeys(["VRAMQ_WORLD_SIZE", "PET_NNODES"], claim.world_size),
    }
    if len(member.bookings) <= 1:
        # With these, torch.distributed needs no torchrun.
        values |= {"RANK": member.rank, "WORLD_SIZE": claim.world_size, "LOCAL_RANK": 0}
    if member.layers:
        names = ("VRAMQ_LAYER_START", "VRAMQ_LAYER_END", "VRAMQ_N_LAYERS")
        values |= zip(names, (*member.layers, claim.layers or 0), strict=True)
    return {name: str(value) for name, value in values.items()}
