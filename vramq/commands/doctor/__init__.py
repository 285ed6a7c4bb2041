"""The `doctor` command, which checks this host and the cluster."""

import getpass
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import click

from vramq.broker.config.settings import MACHINE_FILE, Settings, read_file
from vramq.broker.errors import Error
from vramq.broker.host import disk
from vramq.broker.model.hosts import Host
from vramq.broker.model.policy import Policy
from vramq.broker.text import count, printable, without_password
from vramq.broker.transport.api_connection import is_api_url
from vramq.broker.units import GIB, format_bytes, format_duration
from vramq.commands.context import current_settings
from vramq.commands.doctor import cards, trial_jobs
from vramq.commands.doctor.findings import Finding, Verdict
from vramq.commands.flags import json_option, url_option
from vramq.commands.output import print_json
from vramq.gpu_worker.agent import neighbours
from vramq.gpu_worker.agent.discovery import Discovery, discover
from vramq.gpu_worker.worker import supervisor_pool
from vramq.service import Service
from vramq.stack import install_check
from vramq.views.cluster_views import health

_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "fuse.sshfs")
_OLDEST_REDIS = 7
_YES = ("yes", "true", "on", "1")
_LIMITS = {"memory": "--mem", "cpu": "--cpus"}


@click.command()
@click.option("--gpu", is_flag=True, help="Try this host's real cards, and print a report.")
@json_option
@url_option
def doctor(gpu: bool, as_json: bool) -> int:
    """Check this host and the cluster, and name each fix. Exits with 1 on a problem.

    With --gpu, two small jobs show whether vramq pins, measures and limits jobs on your cards.

    \b
    Example:
      vramq doctor
    """
    findings = []
    for finding in (check_gpus if gpu else check_all)(current_settings()):
        findings.append(finding)
        if not as_json:
            print(f"{finding.verdict:8} {finding.check:10} {printable(finding.detail)}", flush=True)
    if as_json:
        print_json([finding._asdict() for finding in findings])
    return int(any(finding.verdict == "problem" for finding in findings))


def check_all(settings: Settings) -> Iterator[Finding]:
    if not settings.is_remote:
        yield from (check_driver(discover()), check_supervisor())
    yield from check_cluster(settings)
    if shared := settings.shared_home():
        yield from (check_install(), check_state(shared.path), check_process_list())
        yield from check_shared_memory()
    elif not settings.api_url():
        yield from (check_state(settings.home), check_logout())
        yield from check_shared_memory()


def check_gpus(settings: Settings) -> Iterator[Finding]:
    found = discover()
    if not found.cards:
        notes = "; ".join(found.notes()) or "the driver lists none"
        yield Finding("driver", "problem", f"There is no card to try: {notes}. See `nvidia-smi`.")
        return
    yield check_driver(found)
    yield from cards.check(found)
    yield from check_shared_memory()
    yield from trial_jobs.check(settings)


def check_driver(found: Discovery) -> Finding:
    notes = found.notes()
    if not notes:
        gpus = count(len(found.cards), "GPU")
        return Finding("driver", "ok", f"NVIDIA {found.driver.version}, with {gpus}.")
    fix = "Make `nvidia-smi` work (after a driver upgrade, reboot), or try --fake-gpus."
    if not (found.driver.problem or found.troubles):
        fix = (
            "To use such a card, give it MIG instances, or change its mode and restart the worker."
        )
    version = f"NVIDIA {found.driver.version}: " if found.driver.version else ""
    return Finding("driver", "warning", f"{version}{'; '.join(notes)}. {fix}")


def check_supervisor() -> Finding:
    if problem := supervisor_pool.self_test():
        fix = "Install vramq under another Python, and report this."
        return Finding(
            "jobs", "problem", f"No job can start under {sys.executable}: {problem}. {fix}"
        )
    return Finding("jobs", "ok", "A supervisor started a process, and recorded its end.")


def check_cluster(settings: Settings) -> Iterator[Finding]:
    try:
        service = Service.connect(settings)
        version = service.check_redis()
        warnings = service.setup_warnings()
        cluster = service.status()
        policy = service.policy()
    except Error as error:
        yield Finding("api" if settings.api_url() else "redis", "problem", str(error))
        return
    yield from _check_redis(version, warnings.redis, service.url)
    scheduler, hosts = cluster.scheduler_version, cluster.hosts
    if scheduler:
        yield Finding("scheduler", "ok", "A scheduler is leading.")
    else:
        yield Finding(
            "scheduler", "problem", "No scheduler runs. Run `vramq up` or `vramq scheduler`."
        )
    yield from (Finding("scheduler", "warning", text) for text in warnings.schedulers)
    yield from _check_workers(hosts)
    yield from _check_files(hosts)
    yield from _check_containers(hosts)
    yield from _check_cgroups(hosts)
    if settings.api_url():
        yield _check_policy(policy, settings)
    if not settings.is_remote and (rivals := neighbours.warning(service.store_id())):
        yield Finding("workers", "warning", rivals)
    yield from (Finding("queue", "warning", error) for error in cluster.internal_errors)

    ours = metadata.version("vramq")
    versions = {h.name: h.inventory.metadata.get("vramq") for h in hosts if h.status != "offline"}
    versions["the scheduler"] = scheduler or ours
    others = [f"{name} runs {version}" for name, version in versions.items() if version != ours]
    if others:
        fix = "On each host, run `vramq down`, upgrade, and run `vramq up`. Running jobs go on."
        yield Finding("versions", "warning", f"This is {ours}, but {', '.join(others)}. {fix}")
    else:
        yield Finding("versions", "ok", f"vramq {ours} everywhere.")


def _check_redis(version: str, warnings: list[str], url: str) -> Iterator[Finding]:
    if int(version.partition(".")[0]) < _OLDEST_REDIS:
        warnings.append(f"Redis {version} is untested. Use {_OLDEST_REDIS} or later, or Valkey.")
    yield from (Finding("redis", "warning", warning) for warning in warnings)
    if not warnings:
        yield Finding(
            "redis",
            "ok",
            f"{version} {'behind' if is_api_url(url) else 'at'} {without_password(url)}.",
        )


def _check_workers(hosts: list[Host]) -> Iterator[Finding]:
    active = 0
    for host in hosts:
        status, reason = health(host)
        active += host.status == "active"
        if status in ("degraded", "offline"):
            fix = "See its worker's log, or start it again with `vramq up` or `vramq worker`."
            fix = "See `vramq gpus`." if host.status == "active" else fix
            yield Finding("workers", "warning", f"{host.name} is {status}: {reason}. {fix}")
        elif reason:
            yield Finding(
                "workers", "warning", f"{host.name}: {reason}. `vramq resume` undoes that."
            )
    if active:
        yield Finding("workers", "ok", f"{count(active, 'host')} active.")
    else:
        yield Finding("workers", "problem", "No host is active. Run `vramq up` or `vramq worker`.")


def _check_files(hosts: list[Host]) -> Iterator[Finding]:
    """Names those who have the most on each host whose files take much of their room."""
    for host in hosts:
        if host.status != "offline" and (files := host.files).by_owner:
            owners = ", ".join(
                f"{name} has {format_bytes(n)}" for name, n in files.by_owner.items()
            )
            use = f"{format_bytes(files.used)} of a log_budget of {format_bytes(files.budget)}"
            verdict: Verdict = (
                "warning" if files.used > files.budget or host.reading.problem else "ok"
            )
            text = f"Jobs' files on {host.name} take {use}: {owners}. `vramq rm` removes some."
            yield Finding("files", verdict, text)


def _check_containers(hosts: list[Host]) -> Iterator[Finding]:
    online = [host for host in hosts if host.status != "offline"]
    if without := [host.name for host in online if not host.inventory.apptainer]:
        yield Finding(
            "containers",
            "ok",
            f"Jobs with --image keep off {printable(', '.join(without), 200)}. To take them, put "
            "`apptainer` on the daemons' PATH, from your distribution or by `conda install -c "
            "conda-forge apptainer`, and restart vramq.",
        )
    elif online:
        yield Finding("containers", "ok", "Every host has Apptainer, for --image.")


def _check_policy(policy: Policy, settings: Settings) -> Finding:
    written = read_file(MACHINE_FILE).keys() if os.geteuid() == 0 else set()
    if stale := [
        name
        for name, value in settings.policy()
        if name in written and value != getattr(policy, name)
    ]:
        fix = (
            "On the first host, `systemctl restart vramq` or `vramq up --shared` applies its file."
        )
        return Finding(
            "policy", "warning", f"`{stale[0]}` in {MACHINE_FILE} is not in force. {fix}"
        )
    parts = [f"Admins: {', '.join(['root', *filter(None, policy.admins.split(','))])}"]
    for name, value in policy:
        is_shown = name.startswith(("max_", "default_", "owner_caps", "idle_", "colleagues_"))
        if is_shown and value != Policy.model_fields[name].default:
            is_duration = name.endswith(("time", "limit"))
            parts.append(f"{name} is {format_duration(value) if is_duration else value}")
    return Finding("policy", "ok", "; ".join(parts) + ".")


def _check_cgroups(hosts: list[Host]) -> Iterator[Finding]:
    """Says what the hosts of a shared queue enforce. A personal host enforces none of it."""
    by_abilities: dict[str, list[str]] = {}
    for host in hosts:
        if host.status != "offline" and "enforced" in host.inventory.metadata:
            by_abilities.setdefault(host.inventory.metadata["enforced"], []).append(host.name)
    for abilities, names in by_abilities.items():
        where, has = printable(", ".join(names), 200), abilities.split()
        cards = "A job can open cards that it did not book; see device_filter."
        if "devices" in has:
            cards = "A job can open only its own cards."
        missing = [flag for name, flag in _LIMITS.items() if name not in has]
        if missing:
            fix = "That needs systemd with cgroup v2, and vramq's units."
            text = f"Not enforced on {where}: {' and '.join(missing)}. {fix} {cards}"
            yield Finding("cgroups", "warning", text)
        else:
            yield Finding("cgroups", "ok", f"--mem and --cpus are enforced on {where}. {cards}")


def check_install() -> Finding:
    if problem := install_check.problem():
        # An ordinary user may run a copy of their own, which only talks to the API.
        return Finding("install", "problem" if os.geteuid() == 0 else "warning", problem)
    return Finding("install", "ok", "Only root can change this installation of vramq.")


def check_process_list(mounts: Path = Path("/proc/self/mounts")) -> Finding:
    if re.search(r"(?m)^\S+ /proc .*hidepid=", mounts.read_text(errors="replace")):
        fix = "Keep the daemons' account in the group of its gid= option, or jobs are not measured."
        return Finding("processes", "ok", f"/proc hides other people's processes. {fix}")
    fix = "Keep secrets out of arguments, or mount /proc with hidepid."
    return Finding("processes", "ok", f"`ps` shows running jobs' arguments to every user. {fix}")


def check_state(home: Path, mounts: Path = Path("/proc/self/mounts")) -> Finding:
    if disk.is_full(home):
        return Finding("state", "problem", f"The disk under {home} is full. Free some space.")
    kind = ""
    depth = 0
    for line in mounts.read_text(errors="replace").splitlines():
        _, escaped, file_system, *_ = line.split()
        point = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped))
        if home.is_relative_to(point) and len(point.parts) >= depth:
            kind, depth = file_system, len(point.parts)
    fix = "Set VRAMQ_HOME to a folder on a local disk."
    if kind.startswith(_NETWORK_FILE_SYSTEMS):
        risk = "where synced writes are slow and an outage can take its locks"
        return Finding("state", "warning", f"{home} is on {kind}, {risk}. {fix}")
    if kind == "tmpfs":
        return Finding("state", "warning", f"{home} is in memory, and a reboot empties it. {fix}")
    return Finding("state", "ok", f"{home}, on {kind}.")


def check_logout(root: Path = Path("/")) -> Finding:
    user = getpass.getuser()
    logind = _logind_settings(root)
    only, spared = logind.get("KillOnlyUsers", ""), logind.get("KillExcludeUsers")
    if spared is not None and user in spared.split():
        kills = False
    elif only:
        kills = user in only.split()
    else:
        kills = logind.get("KillUserProcesses", "no").lower() in _YES
        kills = kills and not (spared is None and user == "root")
    if not kills:
        return Finding("logout", "ok", "Logging out does not end jobs.")
    return Finding(
        "logout",
        "warning",
        "systemd-logind ends a login's processes at logout, and with them any jobs of a vramq "
        "started there. Run it by `vramq service --install`, after `loginctl enable-linger`.",
    )


def check_shared_memory(root: Path = Path("/")) -> Iterator[Finding]:
    """Warns of what breaks NCCL and data loaders, which both work through /dev/shm."""
    folder = root / "dev/shm"
    if folder.is_dir() and (size_mb := shutil.disk_usage(folder).total >> 20) < GIB:
        fix = "Give it at least 1 GiB, in Docker with --shm-size."
        yield Finding("shm", "warning", f"/dev/shm has only {size_mb} MiB. {fix}")
    has_logind = (root / "run/systemd/seats").exists()
    if has_logind and _logind_settings(root).get("RemoveIPC", "yes").lower() in _YES:
        yield Finding(
            "shm",
            "warning",
            "systemd-logind empties a user's part of /dev/shm at their last logout, which crashes "
            "their running trainers. Set RemoveIPC=no in /etc/systemd/logind.conf.",
        )


def _logind_settings(root: Path) -> dict[str, str]:
    """Returns logind's settings. Its files override the default that logind reports."""
    settings = {}
    if root == Path("/") and shutil.which("busctl"):
        address = ["org.freedesktop.login1", "/org/freedesktop/login1"]
        ask = ["busctl", "--timeout=2", "get-property", *address, "org.freedesktop.login1.Manager"]
        answer = subprocess.run([*ask, "KillUserProcesses"], capture_output=True, text=True)
        settings["KillUserProcesses"] = answer.stdout.removeprefix("b ").strip()
    folders = [root / name / "systemd" for name in ("usr/lib", "run", "etc")]
    drop_ins = {path.name: path for f in folders for path in f.glob("logind.conf.d/*.conf")}
    for path in [*(f / "logind.conf" for f in folders), *(drop_ins[n] for n in sorted(drop_ins))]:
        if path.is_file():
            text = path.read_text(errors="replace")
            settings |= dict(re.findall(r"(?m)^\s*(\w+)[ \t]*=[ \t]*(.*?)\s*$", text))
    return settings
