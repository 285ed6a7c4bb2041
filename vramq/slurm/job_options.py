"""Translates the flags of sbatch and srun into vramq's options."""

import contextlib
import os
import re
import socket
from datetime import datetime, timedelta
from typing import Any

from vramq.broker.config import notify_addresses, validation
from vramq.broker.errors import InputError, suggestion
from vramq.broker.model.policy import Policy
from vramq.broker.text import quoted
from vramq.broker.units import parse_duration
from vramq.service import Service
from vramq.slurm import constraints, values
from vramq.slurm import layout as layouts
from vramq.slurm.flags import Flags, invalid, listed, unsupported
from vramq.slurm.jobs import LABEL
from vramq.slurm.layout import Layout
from vramq.slurm.rows import partitions
from vramq.submission import job_requests

_CPU_FLAGS = ("cpus-per-task", "cpus-per-gpu", "mincpus")
_TASK_FLAGS = ("ntasks", "ntasks-per-node", "ntasks-per-gpu")
_ENDINGS = {"END", "FAIL", "ALL", "TIME_LIMIT"}


def translate(
    service: Service, flags: Flags, layout: Layout, own: dict[str, object]
) -> dict[str, Any]:
    """Returns the options of the job. `own` holds those of its #VRAMQ lines."""
    policy = service.policy()
    partition = _partition(policy, flags)
    is_sized = not (layout.gpus and flags.keys().isdisjoint(_CPU_FLAGS))
    memory_mb = layouts.memory_mb(flags, layout)
    limit_s = values.parse_limit(flags.get("time", "0"))
    labels = {name: flags.get(name) for name in ("account", "qos", "comment")} | {
        "partition": partition,
        "tasks": str(sum(layout.tasks)),
        "requeue": "no" if "no-requeue" in flags else None,
    }
    options = {
        "name": flags["job-name"],
        "gpus": layout.gpus,
        "nodes": len(layout.tasks),
        "exclusive": layout.is_exclusive,
        "vram": f"{values.parse_memory('gres', flags['gpumem'])}M" if "gpumem" in flags else None,
        "cpus": layout.cpus if is_sized else None,
        "mem": f"{memory_mb}M" if memory_mb else None,
        "time": limit_s and timedelta(seconds=limit_s),
        "begin": _time(flags, "begin"),
        "deadline": _time(flags, "deadline"),
        "cwd": os.path.abspath(os.path.expanduser(flags["chdir"])) if "chdir" in flags else None,
        "image": flags.get("container"),
        "hold": "hold" in flags,
        "force": "force" in flags,
        "on_lost": "fail" if "no-requeue" in flags else "requeue" if "requeue" in flags else None,
        "if_unmet": None if flags.get("kill-on-invalid-dep", "").lower() == "yes" else "hold",
        "priority": 2 if _is_nice(flags) else None,
        "notify": _mail(service, policy, flags),
        "label": {LABEL + name: value for name, value in labels.items() if value},
        **_places(service, flags, layout),
        **own,
    }
    if policy.presets:
        options = job_requests.with_preset(policy, partition, options)
    if "time" in flags and not limit_s:
        options["time"] = None
    return options | {"signal": _signal(flags, options["time"])}


def variables(flags: Flags, layout: Layout, options: dict[str, Any]) -> dict[str, str]:
    """Returns the SLURM_ variables that are known at submission."""
    has_tasks = not flags.keys().isdisjoint(_TASK_FLAGS)
    found = {
        "SLURM_JOB_NAME": flags["job-name"],
        "SLURM_JOB_PARTITION": options["label"][f"{LABEL}partition"],
        "SLURM_JOB_ACCOUNT": flags.get("account"),
        "SLURM_JOB_QOS": flags.get("qos"),
        "SLURM_JOB_DEPENDENCY": flags.get("dependency"),
        "SLURM_SUBMIT_DIR": os.getcwd(),
        "SLURM_SUBMIT_HOST": socket.gethostname(),
        **dict.fromkeys(["SLURM_NTASKS", "SLURM_NPROCS"], sum(layout.tasks) if has_tasks else None),
    }
    for name in (*_CPU_FLAGS[:2], *_TASK_FLAGS[1:], "gpus", "gpus-per-node", "gpus-per-task"):
        found[f"SLURM_{name.upper().replace('-', '_')}"] = flags.get(name)
    for name, unit in (("mem", "NODE"), ("mem-per-cpu", "CPU"), ("mem-per-gpu", "GPU")):
        if name in flags:
            found[f"SLURM_MEM_PER_{unit}"] = values.parse_memory(name, flags[name])
    return {name: str(value) for name, value in found.items() if value is not None}


def signal_recipient(flags: Flags) -> validation.Recipient:
    return "script" if re.match(r"(?i)R?B", flags.get("signal", "")) else "tasks"


def _signal(flags: Flags, limit: object) -> str | None:
    if "signal" not in flags:
        return None
    match = re.fullmatch(r"(?i)(?:[RB]{1,2}:)?(\w+)(?:@([0-9]{1,5}))?", flags["signal"])
    if not match:
        raise invalid("signal", flags["signal"], "Write it like USR1@90 or B:USR1@90.")
    lead_s = max(1.0, int(match[2] or 60))
    # Slurm takes a notice that is longer than the job, and gives it some time after the start.
    if limit and lead_s >= (limit_s := parse_duration(limit)):
        lead_s = limit_s / 2
    return f"{match[1]}@{lead_s}s"


def _partition(policy: Policy, flags: Flags) -> str:
    known = partitions(policy)
    named = listed(flags, "partition") or known
    if policy.presets and (unknown := min(set(named).difference(known), default=None)):
        fix = suggestion(unknown, known)
        raise InputError(f"invalid partition specified: {quoted(unknown)}. {fix}")
    return named[0]


def _places(service: Service, flags: Flags, layout: Layout) -> dict[str, Any]:
    wanted, excluded = (values.parse_hosts(flags.get(name, "")) for name in ("nodelist", "exclude"))
    if wanted and len(wanted) < len(layout.tasks):
        raise unsupported("A --nodelist with fewer hosts than --nodes", "Name them all.")
    if len(wanted) > 1 or excluded:
        known = {host.name for host in service.hosts()}
        if unknown := min(set(wanted) - known, default=None):
            raise InputError(f"No host is named {quoted(unknown)}. {suggestion(unknown, known)}")
        excluded = [name for name in known if name in excluded or name not in (wanted or known)]

    constraint = constraints.translate(
        flags.get("constraint", ""),
        layouts.gpu_model(flags),
        bool(layout.gpus),
        lambda: [host.inventory for host in service.hosts()],
    )
    return {
        "host": wanted[0] if len(wanted) == 1 else None,
        "exclude": sorted(constraint.excluded.union(excluded)) or None,
        "gpu_type": constraint.gpu_type,
        "require": constraint.require or None,
    }


def _time(flags: Flags, name: str) -> timedelta | None:
    """Returns a delay, so that the submitter's clock need not agree with the broker's."""
    if name not in flags:
        return None
    now = datetime.now()
    when = values.parse_time(name, flags[name], now, is_ahead=True)
    return timedelta(seconds=when.timestamp() - now.timestamp() if when > now else 0)


def _is_nice(flags: Flags) -> bool:
    text = flags.get("nice", "0") or "100"
    if not re.fullmatch(r"-?[0-9]{1,10}", text):
        raise invalid("nice", text, "Give a whole number.")
    return int(text) > 0


def _mail(service: Service, policy: Policy, flags: Flags) -> str | None:
    """Returns the address to tell of the job's end. Mail that cannot be sent stops no job."""
    if policy.sends_mail and _ENDINGS.intersection(map(str.upper, listed(flags, "mail-type"))):
        with contextlib.suppress(InputError):
            url = notify_addresses.parse(f"mailto:{flags.get('mail-user', '').partition(',')[0]}")
            is_shared = service.caller().is_verified
            if not notify_addresses.why_refused(url, policy.notify_hosts, is_shared=is_shared):
                return url
    return None
