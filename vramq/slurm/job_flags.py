"""The flags of sbatch and srun: those that are followed, ignored, and refused."""

import os

from vramq.slurm.flags import Flags, Table, unsupported

_FOLLOWED = """
    b:begin= D:chdir= comment= C:constraint= c:cpus-per-task= cpus-per-gpu= deadline= d:dependency=
    m:distribution= e:error= x:exclude= exclusive? export= G:gpus= gpus-per-node= gpus-per-task=
    gpu-bind= gres= H:hold i:input= J:job-name= mail-type+ mail-user= mem= mem-per-cpu= mem-per-gpu=
    mincpus= nice? N:nodes= w:nodelist= n:ntasks= ntasks-per-gpu= ntasks-per-node= tasks-per-node=
    open-mode= o:output= p:partition= Q:quiet signal= test-only t:time= A:account= q:qos=
    O:overcommit force
"""
# These steer accounting, or the choice among equal resources, so a job's result is the same.
_IGNORED = """
    acctg-freq= M:clusters= cluster= contiguous S:core-spec= cores-per-socket= cpu-freq= delay-boot=
    B:extra-node-info= gpu-freq= gres-flags= hint= mcs-label= mem-bind= network= k:no-kill?
    ntasks-per-core= ntasks-per-socket= s:oversubscribe prefer= priority= profile=
    propagate? sockets-per-node= spread-job switches= thread-spec= threads-per-core= time-min= tmp=
    use-min-nodes wckey=
"""
_REFUSED = {
    "bb= bbf=": "Copy the data in the script.",
    "L:licenses=": "Remove it, or limit an array with %N.",
    "F:nodefile=": "Use --nodelist.",
    "gpus-per-socket= tres-per-task=": "Use --gpus-per-node or --gpus-per-task.",
    "reboot uid= gid=": "Remove it.",
    "reservation=": "Remove it. Your jobs use the cards that are reserved for you anyway.",
}
_REFUSED_BY_SBATCH = {"export-file=": "Use --export."}
_REFUSED_BY_SRUN = {
    "multi-prog": "Choose the program by $SLURM_PROCID in a script.",
    "prolog= epilog= task-prolog= task-epilog= bcast?": "Do that in the script.",
    "container=": "Give it to sbatch, which runs the whole script in the container.",
    "jobid=": "Run srun inside that job's script.",
    "x11? het-group= W:wait= I:immediate?": "Remove it.",
}

SBATCH = Table(
    *(_FOLLOWED, _IGNORED, *_REFUSED, *_REFUSED_BY_SBATCH),
    "a:array= container= json kill-on-invalid-dep= parsable requeue no-requeue W:wait wrap=",
    "get-user-env? ignore-pbs wait-all-nodes=",
)
SRUN = Table(
    *(_FOLLOWED, _IGNORED, *_REFUSED, *_REFUSED_BY_SRUN),
    "exact K:kill-on-bad-exit? l:label mpi= overlap pty r:relative=",
    "accel-bind= cpu-bind= cpu_bind= E:preserve-env quit-on-interrupt u:unbuffered whole",
)
# Of each of these sets, only the flag that is given last counts.
_RIVALS = ({"mem", "mem-per-cpu", "mem-per-gpu"}, {"requeue", "no-requeue"})
_GPU_FLAGS = {"gres", "gpus", "gpus-per-node"}
_VARIABLES = {"SBATCH_TIMELIMIT": "time", "SBATCH_ARRAY_INX": "array"} | {
    f"SBATCH_{name.upper().replace('-', '_')}": name
    for name in (
        *("account", "constraint", "error", "exclusive", "export", "gpus", "gpus-per-node"),
        *("gpus-per-task", "gres", "input", "job-name", "mem-per-cpu", "mem-per-gpu", "no-requeue"),
        *("open-mode", "output", "partition", "qos", "requeue", "reservation", "signal", "wait"),
    )
}


def merged(*layers: Flags) -> Flags:
    """Returns the flags of all layers. A later one wins."""
    found: Flags = {}
    for layer in layers:
        for given, value in layer.items():
            name = "ntasks-per-node" if given == "tasks-per-node" else given
            for rival in next((rivals for rivals in _RIVALS if name in rivals), ()):
                found.pop(rival, None)
            is_added = name == "mail-type" and name in found
            found[name] = f"{found[name]},{value}" if is_added else value
    return found


def overridden(directives: Flags, given: Flags) -> Flags:
    """Like `merged`, but a number of GPUs replaces the directives' in any spelling."""
    replaced = _GPU_FLAGS if _GPU_FLAGS & given.keys() else ()
    return merged({name: directives[name] for name in directives if name not in replaced}, given)


def from_environment() -> Flags:
    variables = _VARIABLES | {"SBATCH_MEM_PER_NODE": "mem"}
    return {name: os.environ[each] for each, name in variables.items() if os.environ.get(each)}


def check(flags: Flags, *, is_srun: bool) -> None:
    """Refuses the flags that would change a job's result, and that vramq cannot follow."""
    for entries, fix in (_REFUSED | (_REFUSED_BY_SRUN if is_srun else _REFUSED_BY_SBATCH)).items():
        for entry in entries.split():
            if (name := entry.rpartition(":")[2].rstrip("=?")) in flags:
                raise unsupported(f"--{name}", fix)
    allowed = {
        "mpi": ("none",),
        "gpu-bind": ("none", "closest"),
        "open-mode": ("append", "truncate"),
        "kill-on-invalid-dep": ("yes", "no"),
    }
    for name, choices in allowed.items():
        if flags.get(name, choices[0]).lower().removeprefix("verbose,") not in choices:
            raise unsupported(f"--{name}={flags[name]}", f"Use {' or '.join(choices)}.")
    if not flags.get("distribution", "block").startswith(("block", "*")):
        raise unsupported(f"--distribution={flags['distribution']}", "Use block.")
