"""Every flag of Slurm's commands, and what vramq does with it.

`flags.Table` explains how a flag is written. `make docs` writes docs/slurm-flags.md from this.
"""

from typing import Literal, NamedTuple


class Group(NamedTuple):
    commands: str
    verdict: Literal["followed", "harmless", "refused"]
    flags: str
    fix: str = ""


def _followed(commands: str, flags: str) -> Group:
    return Group(commands, "followed", flags)


def _harmless(commands: str, flags: str) -> Group:
    """These steer accounting, or the choice among equal resources, so the result is the same."""
    return Group(commands, "harmless", flags)


def _refused(commands: str, flags: str, fix: str = "Remove it.") -> Group:
    return Group(commands, "refused", flags, fix)


_JOBS = "sbatch srun salloc"
_LISTINGS = "squeue sacct sinfo"

GROUPS = (
    _followed(
        _JOBS,
        """A:account= b:begin= D:chdir= comment= C:constraint= c:cpus-per-task= cpus-per-gpu=
        deadline= d:dependency= m:distribution= x:exclude= exclusive? force G:gpus= gpus-per-node=
        gpus-per-task= gpu-bind= gres= H:hold J:job-name= mail-type+ mail-user= mem= mem-per-cpu=
        mem-per-gpu= mincpus= nice? N:nodes= w:nodelist= n:ntasks= ntasks-per-gpu= ntasks-per-node=
        tasks-per-node= O:overcommit p:partition= q:qos= Q:quiet signal= t:time=""",
    ),
    _followed("sbatch srun", "e:error= export= i:input= open-mode= o:output="),
    _followed(
        "sbatch",
        """a:array= container= ignore-pbs json kill-on-invalid-dep= parsable requeue no-requeue
        test-only W:wait wrap=""",
    ),
    _followed(
        "srun", "exact jobid= K:kill-on-bad-exit? l:label mpi= overlap pty r:relative= W:wait="
    ),
    _harmless(
        _JOBS,
        """acctg-freq= M:clusters= cluster= cluster-constraint= contiguous S:core-spec=
        cores-per-socket= cpu-freq= delay-boot= extra= B:extra-node-info= gpu-freq= gres-flags=
        hint= mcs-label= mem-bind= network= k:no-kill? ntasks-per-core= ntasks-per-socket=
        s:oversubscribe power= prefer= priority= profile= sockets-per-node= spread-job switches=
        thread-spec= threads-per-core= time-min= tmp= use-min-nodes wckey=""",
    ),
    _harmless("sbatch srun", "propagate?"),
    _harmless("sbatch salloc", "get-user-env? wait-all-nodes="),
    _harmless("salloc", "bell no-bell K:kill-command?"),
    _harmless(
        "srun",
        """accel-bind= bcast-exclude= compress? cpu-bind= cpu_bind= X:disable-status msg-timeout=
        E:preserve-env quit-on-interrupt send-libs? slurmd-debug= T:threads= u:unbuffered whole""",
    ),
    _refused(_JOBS, "bb= bbf=", "Copy the data in the script."),
    _refused(_JOBS, "L:licenses=", "Remove it, or limit an array with %N."),
    _refused(_JOBS, "F:nodefile=", "Use --nodelist."),
    _refused(_JOBS, "gpus-per-socket= tres-per-task=", "Use --gpus-per-node or --gpus-per-task."),
    _refused(_JOBS, "reboot uid= gid="),
    _refused(_JOBS, "reservation=", "Remove it. Your jobs use your reserved cards anyway."),
    _refused("sbatch", "batch=", "Use --constraint."),
    _refused("sbatch", "export-file=", "Use --export."),
    _refused("srun salloc", "container=", "Give it to sbatch, or use `vramq run --image`."),
    _refused("srun salloc", "I:immediate? x11?"),
    _refused("srun", "test-only", "Use sbatch --test-only."),
    _refused("srun", "multi-prog", "Choose the program by $SLURM_PROCID in a script."),
    _refused("srun", "prolog= epilog= task-prolog= task-epilog= bcast?", "Do that in the script."),
    _refused("srun", "resv-ports?", "Use $MASTER_PORT."),
    _refused("srun", "het-group= Z:no-allocate"),
    _refused("salloc", "no-shell", "Submit `sleep infinity`, and enter that with `vramq exec`."),
    _followed(
        "squeue",
        """A:account= r:array o:format= O:Format= j:jobs+ job+ l:long me n:name= w:nodelist=
        h:noheader p:partition= q:qos= S:sort= start t:states= state= u:user= users=""",
    ),
    _harmless("squeue", "a:all array-unique hide P:priority sibling"),
    _refused("squeue", "s:steps? L:licenses= R:reservation="),
    _followed(
        "sacct",
        """A:accounts= X:allocations a:allusers array b:brief delimiter= E:endtime= o:format+
        fields+ e:helpformat j:jobs+ l:long name= N:nodelist= n:noheader p:parsable P:parsable2
        r:partition= q:qos= S:starttime= s:state= u:user= uid=""",
    ),
    _harmless("sacct", "L:allclusters D:duplicates T:truncate units= use-local-uid whole-hetjob?"),
    _refused(
        "sacct",
        """x:associations= C:constraints= F:flags= g:gid= group= I:ncpus= i:nnodes= R:reason=
        K:timelimit-max= k:timelimit-min= W:wckeys=""",
        "Print that field with --format, and filter the lines.",
    ),
    _refused("sacct", "B:batch-script c:completion env-vars f:file="),
    _followed(
        "sinfo",
        """d:dead o:format= O:Format= R:list-reasons l:long N:Node n:nodes= h:noheader p:partition=
        r:responding S:sort= t:states= s:summarize""",
    ),
    _harmless("sinfo", "a:all e:exact hide"),
    _refused("sinfo", "T:reservation", "Use `vramq reservations`."),
    _harmless(_LISTINGS, "M:clusters= federation local noconvert"),
    _refused(_LISTINGS, "json yaml", "Use `vramq ls --json` or `vramq workers --json`."),
    _refused("squeue sinfo", "i:iterate=", "Use `watch`, or `vramq top`."),
    _followed("sstat", "o:format+ fields+ e:helpformat j:jobs+ n:noheader p:parsable P:parsable2"),
    _harmless("sstat", "a:allsteps noconvert"),
    _refused("sstat", "i:pidformat"),
    _followed(
        "scancel",
        """A:account= b:batch f:full jobname= me n:name= w:nodelist= p:partition= q:qos= s:signal=
        t:state= u:user=""",
    ),
    _harmless("scancel", "M:clusters= ctld H:hurry Q:quiet sibling="),
    _refused("scancel", "i:interactive R:reservation= wckey="),
    _followed("scontrol", "o:oneliner"),
    _harmless("scontrol", "a:all M:clusters= d:details federation hide local Q:quiet"),
)
