"""Chooses which of the submitter's variables a job inherits, and sets limits for frameworks."""

import contextlib
import json
import re
from collections.abc import Mapping

from vramq.broker.hosts import Card

TOKEN_VARIABLE = "VRAMQ_TOKEN"
# This variable lists the caps that vramq set, so that a job submitted from a job does not inherit
# them.
CAPS_VARIABLE = "VRAMQ_CAPS"

# These variables describe a vramq job to itself.
_OF_OUR_JOB = re.compile(
    r"VRAMQ_(ARRAY_INDEX|PARAM_.*|ROOT|SNAPSHOT|SCRIPT|BASH_ENV|RANK|WORLD_SIZE|LAYER_.*|N_LAYERS)"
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


def inheritable(submitters: Mapping[str, str]) -> dict[str, str]:
    """Returns the submitter's variables, except those that describe the submitter's allocation."""
    dropped = set(filter(_OF_OTHER_LAUNCHERS.fullmatch, submitters))
    if TOKEN_VARIABLE in submitters:
        dropped |= {TOKEN_VARIABLE, *filter(_OF_OUR_JOB.fullmatch, submitters), *_caps(submitters)}
    if any(map(_IN_AN_ALLOCATION.fullmatch, submitters)) or {"RANK", "WORLD_SIZE"} <= {*submitters}:
        dropped.update(filter(_OF_A_RANK.fullmatch, submitters))
    return {name: value for name, value in submitters.items() if name not in dropped}


def thread_caps(threads: int | None, given: Mapping[str, str]) -> dict[str, str]:
    """Returns thread limits. Without them, OpenMP and BLAS start a thread for each of the cores."""
    # The other libraries follow OMP_NUM_THREADS unless their own variable is set.
    if threads is None or "OMP_NUM_THREADS" in given:
        return {}
    return {name: str(threads) for name in _THREAD_VARIABLES if name not in given}


def vram_caps(vram_mb: int, card: Card, given: Mapping[str, str]) -> dict[str, str]:
    """Returns VRAM limits. Without them, JAX takes 75% of a card, and TensorFlow nearly all."""
    pool_mb = vram_mb - min(_CONTEXT_MB, vram_mb // 4)
    caps = {
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "CUPY_GPU_MEMORY_LIMIT": str(pool_mb << 20),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    # JAX has two names for this setting, and refuses to start if both are set.
    if "XLA_CLIENT_MEM_FRACTION" not in given:
        caps["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{pool_mb / card.capacity_mb:.4f}"
    return {name: value for name, value in caps.items() if name not in given}


def _caps(submitters: Mapping[str, str]) -> set[str]:
    """Returns the names of the caps that vramq set for the submitting job and it did not change."""
    with contextlib.suppress(KeyError, ValueError, AttributeError, RecursionError):
        caps = json.loads(submitters[CAPS_VARIABLE]).items()
        return {CAPS_VARIABLE, *(name for name, value in caps if submitters.get(name) == value)}
    return {CAPS_VARIABLE}
