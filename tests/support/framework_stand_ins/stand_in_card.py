"""This process's card on the CUDA stand-in.

This folder stands in for PyTorch, JAX and CuPy, as far as the programs in tests/jobs/gpu use them.
"""

import ctypes
import functools
import os
from pathlib import Path

FOLDER = Path(os.environ["NVML_STAND_IN"])
VISIBLE = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
_CONTEXT_MB = 600

current = 0
pool_mb = 0


@functools.cache
def _cuda():
    # The stand-in works on the first visible card.
    os.environ["CUDA_VISIBLE_DEVICES"] = VISIBLE[current]
    cuda = ctypes.CDLL(str(FOLDER / "libcuda.so.1"))
    cuda.first_visible_uuid.restype = ctypes.c_char_p
    assert cuda.cuInit(0) == 0
    set_busy(0)
    return cuda


def uuid():
    return _cuda().first_visible_uuid().decode()


def total_mb():
    return _cuda().first_visible_total_mb()


def slowdown():
    return max(1, _cuda().first_visible_load() / 100)


def set_busy(percent):
    (draft := FOLDER / "busy" / f"draft-{os.getpid()}").write_text(str(round(percent)))
    draft.rename(FOLDER / "busy" / str(os.getpid()))


def grow(more_mb, limit_mb):
    """Tells whether the framework's pool could grow by so much."""
    global pool_mb
    held = ctypes.c_size_t((_CONTEXT_MB + pool_mb + more_mb) << 20)
    if pool_mb + more_mb > limit_mb or _cuda().cuMemAlloc_v2(None, held):
        return False
    pool_mb += more_mb
    return True
