"""Tells from the end of a failed job's log whether it ran out of VRAM."""

import re

WINDOW = 128 << 10

_TEXTS = re.compile(
    b"|".join(
        [
            rb"CUDA out of memory|CUDA error: out of memory",  # PyTorch
            rb"RESOURCE_EXHAUSTED: Out of memory",  # JAX
            rb"ResourceExhaustedError|OOM when allocating tensor",  # TensorFlow
            rb"Out of memory allocating",  # CuPy
            rb"CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|CUBLAS_STATUS_ALLOC_FAILED",
        ]
    )
)
_TRACEBACK = b"Traceback (most recent call last)"
_LAUNCHERS = re.compile(rb"ChildFailedError|CalledProcessError|ProcessExitedException")
_CHAINED = re.compile(rb"During handling of the above|was the direct cause of the following")
_LAST_WORDS = 8 << 10


def ran_out(log_end: bytes) -> bool:
    """Only the last failure counts: a job may run out, recover, and then fail of something else."""
    parts = log_end.split(_TRACEBACK)
    parts[0] = parts[0][-_LAST_WORDS:]
    while parts:
        part = parts.pop()
        if _TEXTS.search(part):
            return True
        # A launcher reports its child's failure, and a chained exception its cause, just above.
        if not (_LAUNCHERS.search(part) or (parts and _CHAINED.search(parts[-1][-200:]))):
            return False
    return False
