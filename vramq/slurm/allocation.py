"""What a running job has been given, and the SLURM_ variables that tell its script so.

The launcher passes the allocation to the job's `srun` commands in a variable.
"""

import contextlib
import itertools
import json
import os
import pwd
import re
import sys
import tempfile
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from vramq.broker.host import cuda
from vramq.slurm import folder
from vramq.slurm.layout import Layout

VARIABLE = "VRAMQ_ALLOCATION"
# vramq sets these for a gang or for torchrun. Under Slurm, a script would take them for its own.
_OF_RANKS = re.compile(r"(LOCAL_|NODE_)?RANK|WORLD_SIZE|PET_(?!MASTER_PORT).*")
_UNLIMITED_S = 365 * 86400
_NO_ARRAY_TASK = str(2**32 - 2)


class Allocation(NamedTuple):
    layout: Layout
    hosts: list[str]
    node: int
    """The position of this host in `hosts`."""
    cards: list[str]
    variables: dict[str, str]
    supervisor: int
    """The pid of the process that signals each of this host's processes when the job stops."""
    step_file: str
    """Its size counts the steps, and its locks mark the cores and cards that steps hold."""
    log: str
    is_appending: bool = False
    addresses: list[tuple[str, int]] = []
    secret_file: str = ""
    """Scripts often print their environment, so the gang's secret must not be in it."""

    @classmethod
    def create(
        cls, settings: Mapping[str, Any], env: Mapping[str, str], supervisor: int, log: str
    ) -> "Allocation":
        """`env` has the variables that vramq gave the job. This process must outlive the steps."""
        layout, hosts = Layout(*settings["layout"]), env["VRAMQ_HOSTS"].split(",")
        node = int(env.get("VRAMQ_RANK", 0))
        cards = [*filter(None, env[cuda.VISIBLE_DEVICES].split(","))]
        if layout.is_exclusive:
            cores = max(layout.cpus, len(os.sched_getaffinity(0)))
            layout = layout._replace(gpus=len(cards), cpus=cores)
        variables = settings["variables"] | _variables(env, layout, hosts, node, cards)
        now, limit_s = int(time.time()), int(settings.get("time_s") or _UNLIMITED_S)
        variables |= {"SLURM_JOB_START_TIME": str(now), "SLURM_JOB_END_TIME": str(now + limit_s)}
        step_file = private_file()
        is_appending = settings.get("is_appending", False)
        return cls(layout, hosts, node, cards, variables, supervisor, step_file, log, is_appending)

    @classmethod
    def current(cls) -> "Allocation | None":
        # A script unsets SLURM_JOB_ID to make srun ask for a new job.
        if VARIABLE not in os.environ or "SLURM_JOB_ID" not in os.environ:
            return None
        layout, *rest = json.loads(os.environ[VARIABLE])
        return cls(Layout(*layout), *rest)

    def environment(self, env: Mapping[str, str]) -> dict[str, str]:
        """Returns the environment of the job's script."""
        found = {name: value for name, value in env.items() if not _OF_RANKS.fullmatch(name)}
        try:
            ours = str(folder.create())
            others = (each for each in env.get("PATH", os.defpath).split(":") if each != ours)
            found["PATH"] = ":".join([ours, *others])
        except OSError as error:
            print(f"vramq cannot give this job srun and its like: {error}", file=sys.stderr)
        # Lightning would otherwise look up the host's name, which the admin may have chosen freely.
        found.setdefault("MASTER_ADDR", "127.0.0.1")
        return found | self.variables | {VARIABLE: json.dumps(self)}


def private_file(text: str = "") -> str:
    """Returns the path of a file that only this account can open, until this process ends."""
    fd, path = tempfile.mkstemp()
    os.unlink(path)
    os.write(fd, text.encode())
    return f"/proc/{os.getpid()}/fd/{fd}"


def _variables(
    env: Mapping[str, str], layout: Layout, hosts: list[str], node: int, cards: list[str]
) -> dict[str, str]:
    restarts = int(env["VRAMQ_ATTEMPT"]) - 1
    found = {
        **dict.fromkeys(["SLURM_JOB_ID", "SLURM_JOBID"], env["VRAMQ_JOB_ID"]),
        **dict.fromkeys(["SLURM_JOB_NODELIST", "SLURM_NODELIST"], ",".join(hosts)),
        **dict.fromkeys(["SLURM_JOB_NUM_NODES", "SLURM_NNODES"], len(hosts)),
        **dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS"], 0),
        "SLURM_NODEID": node,
        "SLURMD_NODENAME": hosts[node],
        "SLURM_CLUSTER_NAME": "vramq",
        "SLURM_JOB_UID": os.getuid(),
        "SLURM_JOB_USER": _user(),
        "SLURM_CPUS_ON_NODE": layout.cpus,
        "SLURM_JOB_CPUS_PER_NODE": compressed([layout.cpus] * len(hosts)),
        "SLURM_TASKS_PER_NODE": compressed(layout.tasks),
        "SLURM_GPUS_ON_NODE": len(cards) or None,
        "SLURM_JOB_GPUS": ",".join(cards) or None,
        "SLURM_RESTART_COUNT": restarts or None,
        "SLURM_ARRAY_JOB_ID": env.get("VRAMQ_FIRST_ID"),
        "SLURM_ARRAY_TASK_ID": env.get("VRAMQ_ARRAY_INDEX"),
    }
    return {name: str(value) for name, value in found.items() if value is not None}


def _user() -> str:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_name
    return str(os.getuid())


def compressed(numbers: list[int]) -> str:
    """Writes [2, 2, 1] as `2(x2),1`."""
    runs = ((number, len([*run])) for number, run in itertools.groupby(numbers))
    return ",".join(f"{number}(x{times})" if times > 1 else str(number) for number, times in runs)


def file_name(pattern: str, variables: Mapping[str, str]) -> str:
    """Fills a pattern like `%x-%j.out` from the SLURM_ variables of a script or a task."""
    if "\\" in pattern:
        return pattern.replace("\\", "")
    job, step = variables["SLURM_JOB_ID"], variables.get("SLURM_STEP_ID")
    parts = {
        "%": "%",
        "j": job,
        "J": f"{job}.{step}" if step else job,
        "s": step or "batch",
        "A": variables.get("SLURM_ARRAY_JOB_ID", job),
        "a": variables.get("SLURM_ARRAY_TASK_ID", _NO_ARRAY_TASK),
        "x": variables["SLURM_JOB_NAME"],
        "u": variables["SLURM_JOB_USER"],
        "N": variables.get("SLURMD_NODENAME", "%N"),
        "n": variables.get("SLURM_NODEID", "0"),
        "t": variables.get("SLURM_PROCID", "0"),
    }

    def fill(match: re.Match[str]) -> str:
        text = parts.get(match[2], match[0])
        return text.zfill(min(int(match[1] or 0), 10)) if match[2] in "jJAasnt" else text

    return re.sub(r"%([0-9]{0,9})(.)", fill, pattern)
