"""Turns a claim into a `Launch` for a supervisor."""

import contextlib
import json
import os
import random
import socket
from collections.abc import Sequence
from pathlib import Path

from vramq.broker.config import validation
from vramq.broker.errors import Error
from vramq.broker.host import accounts, cuda, disk
from vramq.broker.model.hosts import Card
from vramq.broker.model.specs import Launcher
from vramq.broker.store.members import Claim
from vramq.broker.text import quoted
from vramq.gpu_worker import warm_process
from vramq.gpu_worker.job import container, exec_socket, launcher, placeholder, starter, uploads
from vramq.gpu_worker.job.launch import Launch
from vramq.gpu_worker.worker import upload_folders, variables
from vramq.gpu_worker.worker.context import WorkerContext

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


def build(
    context: WorkerContext, claim: Claim, cards: Sequence[Card], upload: str | None = None
) -> Launch:
    """Builds the launch. `cards` are the booked cards, with the indices they have in this boot.

    `upload` is the path of the zip file of its folder.

    In shared mode the worker must open nothing that the owner names. So it only writes scratch
    files, and whatever reads the owner's own files runs as the owner, in the starter.
    """
    spec, workspace = claim.spec, context.workspace
    notice = validation.parse_notice(spec.signal) if spec.signal else None
    # --prepare may be what makes the program, and a snapshot may hold it.
    needs_folder = spec.had_program_folder and not (spec.prepare or spec.caller or claim.snapshot)
    pinning = variables.pinning(cards, by_uuid=_needs_uuids(context, cards))
    launch = Launch(
        command=_command(context, claim),
        env=variables.of_job(claim, cards, workspace, context.programs.shim_folder()) | pinning,
        log=workspace.log(claim.member.token),
        # The caller's folder need not be open to the worker's account.
        cwd="/" if spec.caller and spec.caller.pid else spec.cwd,
        program_folder=os.path.dirname(spec.command[0]) if needs_folder else None,
        umask=spec.umask,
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
        keeps_work=bool(spec.resumable) or spec.on_timeout == "requeue",
    )
    if workspace.is_shared:
        launch = _as_owner(context, claim, cards, launch)
    wrapper = _container(context, claim, cards, launch) if spec.image else []
    launch = launch._replace(
        # The placeholder stays outside the container, and starts its caller's command inside.
        command=[*launch.command, *wrapper] if spec.caller else launch.command,
        wrapper=() if spec.caller else wrapper,
        exec_socket=workspace.scratch(claim.member.token, "exec"),
        exec_command=context.programs.command(exec_socket.__name__, *wrapper),
    )
    launch = _with_code(context, claim, launch)
    launch = _with_launcher(context, claim, _preceded(launch, launch.wrapper))
    return _with_upload(context, claim, launch, upload) if upload else launch


def _preceded(launch: Launch, words: Sequence[str]) -> Launch:
    """Puts the words before the command and before --prepare."""
    if not words:
        return launch
    prepare = launch.prepare and [*words, *launch.prepare]
    return launch._replace(command=[*words, *launch.command], prepare=prepare, wrapper=())


def _container(
    context: WorkerContext, claim: Claim, cards: Sequence[Card], launch: Launch
) -> list[str]:
    """Returns the words that make a command run in the job's container."""
    inherited = claim.environment or os.environ
    # The image's PATH must hold, and the shim is put before the image's own PYTHONPATH.
    ours = {name for name, value in launch.env.items() if value != inherited.get(name)}
    ours = ours - {"PATH", "PYTHONPATH", "SHELL"} | {cuda.VISIBLE_DEVICES, *claim.spec.env}
    settings = container.Container(
        apptainer=context.inventory.apptainer or "apptainer",
        image=claim.spec.image or "",
        has_cards=any(not card.simulated for card in cards),
        folders=[str(context.workspace.path / "scratch"), str(context.programs.root)],
        variables=sorted(ours),
        shim=context.programs.shim_folder(),
        queue=context.workspace.path.name,
        submission=int(claim.first_id or claim.job),
    )
    return context.programs.command(container.__name__, json.dumps(settings))


def _with_upload(context: WorkerContext, claim: Claim, launch: Launch, upload: str) -> Launch:
    """Has the job run in a folder of its own, into which its first attempt unpacks the upload."""
    folder = upload_folders.make(context.workspace, claim)
    env = launch.env | {uploads.ZIP_VARIABLE: upload, "PWD": f"{folder}/{uploads.WORK}"}
    if claim.environment is None and "PATH" not in claim.spec.env:
        # uv, pixi and pipx install themselves here, and no login has put that on the PATH.
        own = (f"{env.get('HOME', '')}/{name}/bin" for name in (".local", ".pixi", ".cargo"))
        env["PATH"] = os.pathsep.join([*own, env.get("PATH", os.defpath)])
    launch = launch._replace(cwd="/", env=env, files=[*launch.files, f"{folder}/"])
    enter = context.programs.command(uploads.__name__, "enter", folder, claim.spec.cwd)
    return _preceded(launch, enter)


def _command(context: WorkerContext, claim: Claim) -> list[str]:
    """Returns the job's command, and writes the scratch files that it reads."""
    spec, token = claim.spec, claim.member.token
    if spec.caller:
        action = "call" if spec.caller.pid else "await"
        return context.programs.command(placeholder.__name__, action, spec.caller.socket)
    if claim.script:
        text = json.loads(context.store.jobs.blob(claim.script) or '""')
        script = context.workspace.scratch(token, "script")
        Path(script).touch(0o700)
        disk.write_scratch(script, text.encode(errors="surrogateescape"))
        return [script, *spec.command[1:]]
    if not spec.call:
        return _with_rendezvous(spec.command, claim)
    call_file = context.workspace.scratch(token, "call")
    disk.write_scratch(call_file, spec.call.dumps().encode())
    command = [*spec.command, context.programs.path("runner.py"), call_file]
    if not spec.warm:
        return command
    # A process that runs as its owner must not get the address of Redis.
    is_shared = context.workspace.is_shared
    url = context.workspace.home.api_url if is_shared else context.store.connection.url
    config = warm_process.WarmProcessConfig(
        url=url, host_id=context.host_id, token=token, command=command, warm=spec.warm
    )
    return config.command_for(context.workspace.scratch(token, "warm"))


def _as_owner(
    context: WorkerContext, claim: Claim, cards: Sequence[Card], launch: Launch
) -> Launch:
    """Adds what a root supervisor needs to start the job under its owner's account."""
    spec, owner = claim.spec, _account_of(claim)
    identity = {"HOME": owner.pw_dir, "USER": owner.pw_name, "LOGNAME": owner.pw_name}
    if "SHELL" not in (claim.environment or {}):
        identity["SHELL"] = owner.pw_shell
    needed = {
        ("progress", "report"): True,
        ("call", "result"): spec.call,
        ("arguments", "pickle"): spec.call and spec.call.pickled,
        ("script",): claim.script,
        ("warm",): spec.warm,
        ("start", "changes"): claim.snapshot or claim.sources,
    }
    kinds = [kind for some, is_needed in needed.items() if is_needed for kind in some]
    return launch._replace(
        env=launch.env | {name: value for name, value in identity.items() if name not in spec.env},
        caller=launch.caller if launch.caller and _is_process_of(owner, launch.caller) else None,
        owner=owner.pw_name,
        uid=claim.uid,
        files=[context.workspace.scratch(claim.member.token, kind) for kind in kinds],
        mem_mb=claim.member.mem_mb,
        # A job without --cpus may have a core booked, but it did not ask to be held to that.
        millicores=claim.member.millicores if spec.threads else 0,
        minors=[_minor_number(card) for card in cards] if context.device_filter else None,
    )


def _with_code(context: WorkerContext, claim: Claim, launch: Launch) -> Launch:
    """Has the job run its snapshot, or else note which of its code has changed."""
    if not (claim.snapshot or claim.sources):
        return launch
    workspace, token, blob = context.workspace, claim.member.token, context.store.jobs.blob
    copies = f"{_account_of(claim).pw_dir}/.cache/vramq" if workspace.is_shared else workspace.path
    start = starter.Start(
        launch=launch._asdict(),
        root=claim.spec.root or "",
        snapshot=blob(claim.snapshot) if claim.snapshot and workspace.is_shared else None,
        copy=claim.snapshot and f"{copies}/snapshots/{claim.snapshot}",
        shim=context.programs.shim_folder(),
        digests=None if claim.snapshot else blob(claim.sources or ""),
        changes_file=workspace.scratch(token, "changes"),
    )
    if not workspace.is_shared:
        if claim.snapshot:
            workspace.note_owner(claim.snapshot, claim.owner)
        # A process for each job would have to read and check the whole snapshot each time.
        return starter.with_code(start, lambda: blob(claim.snapshot or ""))
    start_file = workspace.scratch(token, "start")
    disk.write_scratch(start_file, json.dumps(start).encode())
    program = context.programs.command(starter.__name__, start_file)
    prepare = [*program, "prepare"] if launch.prepare else None
    return launch._replace(command=[*program, "command"], prepare=prepare, wrapper=())


def _with_launcher(context: WorkerContext, claim: Claim, launch: Launch) -> Launch:
    """Puts the job's launcher before its command, if it has one or its options call for ours."""
    spec = claim.spec
    ours = spec.model_dump(include={"tasks", "output", "error"}, exclude_none=True)
    chosen = spec.launcher or (Launcher(module=launcher.__name__, settings=ours) if ours else None)
    if not chosen:
        return launch
    settings = chosen.settings | {"time_s": spec.time_s}
    return launch._replace(
        command=context.programs.command(chosen.module, *launch.command),
        env=launch.env | {launcher.SETTINGS_VARIABLE: json.dumps(settings)},
        has_launcher=True,
    )


def _needs_uuids(context: WorkerContext, cards: Sequence[Card]) -> bool:
    """Tells whether an index might lead CUDA to another card than the one that was booked."""
    if not cards or cards[0].simulated:
        return False
    # Behind the device filter, CUDA may number only the cards that it can open.
    if context.device_filter and context.workspace.is_shared:
        return True
    doubtful = context.store.hosts.reading(context.host_id.name).first_doubtful
    return variables.may_be_misnumbered(cards, doubtful)


def _account_of(claim: Claim) -> accounts.Account:
    owner = accounts.find(claim.owner)
    if owner is None:
        # The step is tried again, and the monitor then refuses the job.
        raise Error(f"The account {quoted(claim.owner)} has just gone.")
    return owner


def _is_process_of(owner: accounts.Account, pid: int) -> bool:
    """Checks a pid that the owner named, since its descendants' VRAM will count as the job's."""
    with contextlib.suppress(OSError):
        return os.stat(f"/proc/{pid}").st_uid == owner.pw_uid
    return False


def _minor_number(card: Card) -> int:
    if card.minor is None:
        raise LookupError(f"NVML names no device file for gpu{card.index}. Turn device_filter off")
    return card.minor


def _with_rendezvous(command: Sequence[str], claim: Claim) -> list[str]:
    """Adds options to a `deepspeed` or `accelerate launch` command, and returns others as they are.

    They go before the user's own options, which therefore win.
    """
    program = os.path.basename(command[0])
    if program == "deepspeed":
        return _in_shell('exec "$0" --master_port "$MASTER_PORT" "$@"', command)
    if program == "accelerate" and command[1:2] == ["launch"]:
        return _in_shell(f'shift; exec "$0" launch {_accelerate_options(claim)} "$@"', command)
    return [*command]


def _accelerate_options(claim: Claim) -> str:
    options = '--main_process_port "$MASTER_PORT"'
    if claim.member.master_address is None:
        return options
    processes = claim.world_size * (len(claim.member.bookings) or 1)
    return (
        f'{options} --main_process_ip "$MASTER_ADDR" --machine_rank {claim.member.rank} '
        f"--num_machines {claim.world_size} --num_processes {processes}"
    )


def _in_shell(script: str, command: Sequence[str]) -> list[str]:
    # A shell fills in the variables, since a gang's port is known only just before the start.
    return ["/bin/sh", "-c", script, *command]
