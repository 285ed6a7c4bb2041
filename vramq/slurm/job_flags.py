"""Gathers the flags of sbatch, srun and salloc from directives, variables and the command line."""

import os
from collections.abc import Mapping

from vramq.slurm.flags import Flags, Table, from_variables, unsupported

SBATCH, SRUN, SALLOC = map(Table.of, ["sbatch", "srun", "salloc"])
# Of each of these sets, only the flag that is given last counts.
_RIVALS = ({"mem", "mem-per-cpu", "mem-per-gpu"}, {"requeue", "no-requeue"})
_GPU_FLAGS = {"gres", "gpus", "gpus-per-node"}
_OF_EVERY_JOB = """account constraint cpus-per-gpu exclusive gpu-bind gpus gpus-per-node
    gpus-per-task gres mem-per-cpu mem-per-gpu overcommit partition qos reservation signal"""


def _variables(prefix: str, flags: str, **others: str) -> dict[str, str]:
    names = f"{_OF_EVERY_JOB} {flags}".split()
    found = {name.upper().replace("-", "_"): name for name in names}
    found |= {"MEM_PER_NODE": "mem", "TIMELIMIT": "time"} | others
    return {f"{prefix}_{variable}": name for variable, name in found.items()}


VARIABLES = {
    "sbatch": _variables(
        "SBATCH",
        """batch container distribution error export ignore-pbs input job-name no-requeue open-mode
        output requeue wait""",
        ARRAY_INX="array",
    ),
    "salloc": _variables("SALLOC", "container immediate"),
    "srun": _variables(
        "SLURM",
        """bcast distribution epilog exact immediate ntasks-per-gpu ntasks-per-node open-mode
        overlap prolog task-epilog task-prolog wait""",
        NPROCS="ntasks",
        NTASKS="ntasks",
        NNODES="nodes",
        JOB_NUM_NODES="nodes",
        EXPORT_ENV="export",
        KILL_BAD_EXIT="kill-on-bad-exit",
        LABELIO="label",
        MPI_TYPE="mpi",
        REMOTE_CWD="chdir",
        WORKING_DIR="chdir",
        STDERRMODE="error",
        STDINMODE="input",
        STDOUTMODE="output",
        STEP_GRES="gres",
    )
    | {"SRUN_CPUS_PER_TASK": "cpus-per-task", "SRUN_EXPORT_ENV": "export"},
}
"""The flag that each variable stands for, by command. A later variable wins."""

_MPI_FIX = (
    "There is no PMI, so each task would run as a single rank. Start an MPI program with "
    "`mpirun -n $SLURM_NTASKS` in place of srun. For any other program, remove --mpi."
)


def merged(*layers: Flags) -> Flags:
    """Returns the flags of all layers. A later one wins."""
    found: Flags = {}
    for layer in layers:
        for given, value in _with_gpumem_apart(layer).items():
            name = "ntasks-per-node" if given == "tasks-per-node" else given
            for rival in next((rivals for rivals in _RIVALS if name in rivals), ()):
                found.pop(rival, None)
            is_added = name == "mail-type" and name in found
            found[name] = f"{found[name]},{value}" if is_added else value
    return found


def _with_gpumem_apart(flags: Flags) -> Flags:
    """Makes `gpumem` a flag of its own, since it adds to a number of GPUs and replaces none."""
    items = flags.get("gres", "").split(",")
    sizes = [item for item in items if item.removeprefix("gres:").startswith("gpumem:")]
    if not sizes:
        return flags
    others = ",".join(item for item in items if item not in sizes)
    found = {name: value for name, value in flags.items() if name != "gres"}
    return found | {"gpumem": sizes[-1].rpartition(":")[2]} | ({"gres": others} if others else {})


def overridden(directives: Flags, given: Flags) -> Flags:
    """Like `merged`, but a number of GPUs replaces the directives' in any spelling."""
    replaced = _GPU_FLAGS if _GPU_FLAGS & merged(given).keys() else ()
    return merged({name: directives[name] for name in directives if name not in replaced}, given)


def from_environment(command: str, of_the_job: Mapping[str, str] | None = None) -> Flags:
    """A variable that still is as the job got it only describes the job, and gives no flag."""
    changed = dict(os.environ.items() - (of_the_job or {}).items())
    found = from_variables(VARIABLES[command], changed)
    Table.of(command).check(found)
    return found


def check(flags: Flags) -> None:
    """Refuses the values that vramq cannot follow."""
    if flags.get("mpi", "none").lower() != "none":
        raise unsupported(f"--mpi={flags['mpi']}", _MPI_FIX)
    allowed = {
        "gpu-bind": ("none", "closest", "single", "per_task"),
        "open-mode": ("append", "truncate"),
        "kill-on-invalid-dep": ("yes", "no"),
    }
    for name, choices in allowed.items():
        value = flags.get(name, choices[0]).lower().removeprefix("verbose,")
        if value.partition(":")[0] not in choices:
            raise unsupported(f"--{name}={flags[name]}", f"Use {' or '.join(choices)}.")
    if not flags.get("distribution", "block").startswith(("block", "*")):
        raise unsupported(f"--distribution={flags['distribution']}", "Use block.")
    if flags.get("exclusive", "").lower() in ("user", "mcs"):
        raise unsupported(f"--exclusive={flags['exclusive']}", "Use --exclusive, or remove it.")
