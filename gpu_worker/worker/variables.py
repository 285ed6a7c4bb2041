"""Makes a job's environment: what it inherits, its cards and ranks, and limits for frameworks."""

import contextlib
import json
import os
import re
from collections.abc import Mapping, Sequence

from vramq.broker.host import cuda
from vramq.broker.model import fit
from vramq.broker.model.hosts import Card
from vramq.broker.store.members import Claim
from vramq.gpu_worker.job import placeholder, processes, starter
from vramq.gpu_worker.job.processes import TOKEN_VARIABLE
from vramq.gpu_worker.workspace import Workspace

# This variable lists the caps that vramq set, so that a job submitted from a job does not inherit
# them.
CAPS_VARIABLE = "VRAMQ_CAPS"
# The entrypoint of vramq's image sets this for a worker that is its container's main process.
CONTAINER_VARIABLE = "VRAMQ_OWNS_CONTAINER"

# These variables describe a vramq job to itself.
_OF_OUR_JOB = re.compile(
    r"VRAMQ_(ARRAY_INDEX|PARAM_.*|ROOT|SNAPSHOT|SCRIPT|BASH_ENV|RANK|WORLD_SIZE|LAYER_.*|N_LAYERS)"
    r"|VRAMQ_(FIRST_ID|PORT|ROLE|LAUNCHER|ALLOCATION)"
    r"|PET_(NNODES|NODE_RANK|MASTER_ADDR)"
)
# With these variables, torchrun, MPI and other schedulers tell a process about its allocation.
_OF_OTHER_LAUNCHERS = re.compile(
    r"TORCHELASTIC_.*|SLURM_(?!CONF$).*|SLURMD_.*|SRUN_.*|SUBMITIT_.*|PBS_.*"
    r"|LSB_(?!RELEASE$).*|PMIX?_(?!MCA_).*|OMPI_(COMM_WORLD|UNIVERSE)_.*|MV2_COMM_WORLD_.*|MPI_LOCAL.*"
)
_IN_AN_ALLOCATION = re.compile(
    rf"{TOKEN_VARIABLE}|TORCHELASTIC_.*|SLURM_(JOB_?ID|PROCID)|(PBS|LSB)_JOBID"
    r"|(PMIX?|OMPI_COMM_WORLD)_RANK"
)
# People use these names too (RANK for LoRA, say), so they are dropped only inside an allocation.
_OF_A_RANK = re.compile(
    r"((LOCAL|GROUP|ROLE|NODE|CROSS)_)?(RANK|WORLD_SIZE)|(LOCAL|CROSS)_SIZE|ROLE_NAME"
    r"|MASTER_(ADDR|PORT)|GPU_DEVICE_ORDINAL"
)
_THREAD_VARIABLES = [f"{name}_NUM_THREADS" for name in ("OMP", "MKL", "OPENBLAS", "NUMEXPR")]
# A CUDA context takes at most this much of a booking, outside any framework's pool.
_CONTEXT_MB = 640
# JAX has two names for this setting, and refuses to start if both are set. Every version reads the
# first.
_JAX_FRACTIONS = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
_TORCH_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_TORCH_OPTION = "per_process_memory_fraction"
# The shim passes this on to PyTorch.
_TORCH_FRACTION = "VRAMQ_TORCH_FRACTION"
_BASIC_VARIABLES = ("HOME", "LANG", "LOGNAME", "PATH", "SHELL", "USER")
# These are vramq's settings, and the passwords that a container gets if it is given all of `.env`.
_OF_THE_DAEMONS = re.compile(r"(?i:VRAMQ_.*)|(REDIS|FLOWER)_PASSWORD|REDISCLI_AUTH")
# Celery later adds variables of its own, and removes some of the user's.
_STARTED_WITH = dict(os.environ)


def inheritable(submitters: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
    """Returns the submitter's variables, except those that describe the submitter's allocation.

    `own` holds the variables of --env.
    """
    dropped = set(filter(_OF_OTHER_LAUNCHERS.fullmatch, submitters))
    if TOKEN_VARIABLE in submitters:
        dropped |= {TOKEN_VARIABLE, *filter(_OF_OUR_JOB.fullmatch, submitters), *_caps(submitters)}
    if any(map(_IN_AN_ALLOCATION.fullmatch, submitters)) or {"RANK", "WORLD_SIZE"} <= {*submitters}:
        dropped.update(filter(_OF_A_RANK.fullmatch, submitters))
    if not own.keys().isdisjoint(_JAX_FRACTIONS):
        dropped.update(_JAX_FRACTIONS)
    return {name: value for name, value in submitters.items() if name not in dropped}


def _of_host() -> dict[str, str]:
    """Returns what a job inherits under --no-env. In a container, that includes the image's."""
    if CONTAINER_VARIABLE not in os.environ:
        return {name: os.environ[name] for name in _BASIC_VARIABLES if name in os.environ}
    return {name: v for name, v in _STARTED_WITH.items() if not _OF_THE_DAEMONS.fullmatch(name)}


def may_be_misnumbered(cards: Sequence[Card], first_doubtful: int | None) -> bool:
    return first_doubtful is not None and any(card.index > first_doubtful for card in cards)


def pinning(cards: Sequence[Card], by_uuid: bool) -> dict[str, str]:
    # Indices are preferred, since DeepSpeed's launcher and older vLLM crash on UUIDs.
    names = (card.uuid if by_uuid or card.is_mig else str(card.index) for card in cards)
    return {cuda.VISIBLE_DEVICES: ",".join(names), cuda.DEVICE_ORDER: "PCI_BUS_ID"}


def fractions(vram_mb: int, card: Card | None) -> dict[str, str]:
    """Returns a booking as shares of its card, with and without the CUDA context."""
    whole = allocator = 0.0
    if card:
        # vLLM starts only if its share is free, beside its own context and any desktop.
        most_mb = _pool_mb(card.capacity_mb - min(fit.DESKTOP_MB, card.capacity_mb // 8))
        whole = _share(min(vram_mb, most_mb), card)
        allocator = _share(min(_pool_mb(vram_mb), most_mb), card)
    return {"VRAMQ_VRAM_FRACTION": f"{whole:g}", "VRAMQ_ALLOCATOR_FRACTION": f"{allocator:g}"}


def thread_caps(threads: int | None, given: Mapping[str, str]) -> dict[str, str]:
    """Returns thread limits. Without them, OpenMP and BLAS start a thread for each of the cores."""
    # The other libraries follow OMP_NUM_THREADS unless their own variable is set.
    if threads is None or "OMP_NUM_THREADS" in given:
        return {}
    return {name: str(threads) for name in _THREAD_VARIABLES if name not in given}


def vram_caps(vram_mb: int, card: Card, given: Mapping[str, str]) -> dict[str, str]:
    """Returns VRAM limits, apart from those that the user has given.

    Without them, JAX takes 75% of a card, TensorFlow nearly all, and PyTorch keeps what it frees.
    """
    pool_mb = _pool_mb(vram_mb)
    share = f"{_share(pool_mb, card):.4f}"
    caps = {
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "CUPY_GPU_MEMORY_LIMIT": str(pool_mb << 20),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        _JAX_FRACTIONS[0]: share,
    }
    if vram_mb < card.capacity_mb:
        # The shim serves every release, but is lost when a script overwrites PYTHONPATH. From 2.10
        # on, PyTorch then still reads its own variable. Older releases would refuse this option in
        # PYTORCH_CUDA_ALLOC_CONF, but their CUDA allocator does not read PYTORCH_ALLOC_CONF.
        caps |= {_TORCH_FRACTION: share, _TORCH_SETTINGS[0]: f"{_TORCH_OPTION}:{share}"}
    return _not_given(caps, given)


def _not_given(caps: Mapping[str, str], given: Mapping[str, str]) -> dict[str, str]:
    taken = set(given)
    if not taken.isdisjoint(_JAX_FRACTIONS):
        taken.update(_JAX_FRACTIONS)
    settings = "".join(given.get(name, "") for name in _TORCH_SETTINGS)
    if _TORCH_FRACTION in given or _TORCH_OPTION in settings:
        taken.update([_TORCH_FRACTION, *_TORCH_SETTINGS])
    return {name: value for name, value in caps.items() if name not in taken}


def for_terminal(own: Mapping[str, str], of_job: Mapping[str, str]) -> dict[str, str]:
    """Adds an interactive job's variables to the caller's own, which its host has not seen."""
    caps = json.loads(of_job.get(CAPS_VARIABLE, "{}"))
    wanted = _not_given(caps, own)
    added = {name: value for name, value in of_job.items() if name in wanted or name not in caps}
    if _TORCH_FRACTION in caps and own.get("PYTHONPATH") and os.pathsep not in added["PYTHONPATH"]:
        added["PYTHONPATH"] = starter.with_shim(added["PYTHONPATH"], own["PYTHONPATH"])
    return {**own, **added}


def _pool_mb(vram_mb: int) -> int:
    return vram_mb - min(_CONTEXT_MB, vram_mb // 4)


def _share(size_mb: int, card: Card) -> float:
    """Returns a size as a share of the total that CUDA reports, rounded down to four places."""
    return max(1, size_mb * 10000 // (card.cuda_total_mb or card.capacity_mb)) / 10000


def _caps(submitters: Mapping[str, str]) -> set[str]:
    """Returns the names of the caps that vramq set for the submitting job and it did not change."""
    with contextlib.suppress(KeyError, ValueError, AttributeError, RecursionError):
        caps = json.loads(submitters[CAPS_VARIABLE]).items()
        return {CAPS_VARIABLE, *(name for name, value in caps if submitters.get(name) == value)}
    return {CAPS_VARIABLE}


def rendezvous(port: object) -> dict[str, str]:
    # torchrun reads the defaults of its options from PET_ variables.
    return {"MASTER_PORT": str(port), "PET_MASTER_PORT": str(port)}


def of_job(claim: Claim, cards: Sequence[Card], workspace: Workspace, shim: str) -> dict[str, str]:
    member = claim.member
    if claim.environment is None:
        inherited = _of_host()
    else:
        inherited = inheritable(claim.environment, claim.spec.env)
    overridable = rendezvous(claim.spec.env.get("MASTER_PORT", member.port))
    overridable |= _gang_variables(claim)
    overridable |= {"PWD": claim.spec.cwd, "PET_NPROC_PER_NODE": str(len(cards) or 1)}
    if claim.spec.caller:
        overridable[placeholder.SECRET_VARIABLE] = claim.spec.caller.secret
    vram_mb = member.bookings[0].vram_mb if cards else 0
    fixed = {
        "VRAMQ_JOB_ID": str(claim.job),
        "VRAMQ_ATTEMPT": str(claim.attempt),
        "VRAMQ_HOSTS": ",".join(claim.hosts),
        **({"VRAMQ_FIRST_ID": claim.first_id} if claim.first_id else {}),
        **({"VRAMQ_PORT": str(member.booked_port)} if member.booked_port else {}),
        "VRAMQ_SIGNAL": (claim.spec.signal or "TERM").partition("@")[0],
        "VRAMQ_VRAM_MB": str(vram_mb),
        **fractions(vram_mb, cards[0] if cards else None),
        "VRAMQ_PROGRESS": workspace.scratch(member.token, "progress"),
        "VRAMQ_REPORT": workspace.scratch(member.token, "report"),
        processes.TOKEN_VARIABLE: member.token,
    }
    # Python would otherwise hold back its output, since it writes to a pipe.
    defaults = {"PYTHONUNBUFFERED": "1"}
    given = inherited | claim.spec.env
    caps = thread_caps(claim.spec.threads, given)
    if cards and (vram_mb < cards[0].capacity_mb or claim.spec.spare_vram):
        caps |= vram_caps(vram_mb, cards[0], given)
    if _TORCH_FRACTION in caps | given:
        fixed["PYTHONPATH"] = starter.with_shim(shim, given.get("PYTHONPATH", ""))
    if caps:
        defaults |= caps | {CAPS_VARIABLE: json.dumps(caps)}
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
