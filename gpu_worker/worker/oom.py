"""Tells from the end of a failed job's log whether it ran out of VRAM."""

import re

WINDOW = 128 << 10

_TEXTS = re.compile(
    b"|".join(
        [
            rb"CUDA out of memory|CUDA error: out of memory",  # PyTorch
            rb"RESOURCE_EXHAUSTED: Out of memory",  # JAX
            rb"OOM when allocating tensor",  # TensorFlow
            # TensorFlow raises this error for full disks and for too many open files as well.
            rb"ResourceExhaustedError(?!.*(?:No space left|Too many open|quota exceeded))",
            rb"Out of memory allocating",  # CuPy
            rb"CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|CUBLAS_STATUS_ALLOC_FAILED",
        ]
    )
)
_TRACEBACK = re.compile(rb"((?:Exception ignored [^\n]*\n)?Traceback \(most recent call last\))")
_LAUNCHERS = re.compile(rb"ChildFailedError|CalledProcessError|ProcessExitedException")
_CHAINED = re.compile(rb"During handling of the above|was the direct cause of the following")
_LAST_WORDS = 8 << 10


def ran_out(log_end: bytes) -> bool:
    """Judges only the last failure, since a job may run out, recover, and then fail otherwise."""
    first, *rest = _TRACEBACK.split(log_end)
    # Python prints what destructors raise on the way out, after the error that ended the job.
    tracebacks = zip(rest[::2], rest[1::2], strict=True)
    parts = [first, *(text for head, text in tracebacks if head.startswith(b"Traceback"))]
    launched = False
    while parts:
        part = parts.pop()
        # Much output after an error means that the job went on, except for JAX's list of buffers.
        went_on = len(part) > _LAST_WORDS and not (parts and b"RESOURCE_EXHAUSTED" in part)
        if _TEXTS.search(part[-_LAST_WORDS:] if went_on else part):
            return True
        # A launcher's error follows those of its children, and any of them may be the cause.
        launched = launched or bool(_LAUNCHERS.search(part))
        if went_on or not (launched or (parts and _CHAINED.search(parts[-1][-200:]))):
            return False
    return False
