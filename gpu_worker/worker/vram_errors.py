"""Tells from the end of a job's output whether it died for lack of VRAM. It does no I/O."""

import re


def _any_of(*patterns: bytes) -> re.Pattern[bytes]:
    return re.compile(b"|".join(patterns), re.IGNORECASE)


# Most libraries pass on the driver's words, in a line that also names the GPU or its software.
_NO_MEMORY = _any_of(
    rb"out[ _]?of[ _]?(?:\w+[ _])?memory",
    rb"\bOOM\b",
    rb"(?:failed|unable|not able) to allocate|(?:cannot|could not) (?:be )?allocate",
    rb"(?:insufficient|not enough) (?:\w+ ){0,2}memory",
    rb"malloc\w* (?:retry )?(?:failed|error)",
)
_GPU = _any_of(
    rb"cuda|\bcu(?:py|df|blas|dnn|fft|solver|sparse|MemAlloc)",
    rb"\b(?:gpu|vram|hip|rocm|nccl|rmm|xpu|vulkan|cl_|device(?: ordinal| memory| '))",
)
_OWN_WORDS = _any_of(
    # CUDA and its libraries have names for the error.
    rb"(?:cuda|hip)ErrorMemoryAllocation|_ALLOC_FAILED|CL_MEM_OBJECT_ALLOCATION_FAILURE",
    rb"OutOfDeviceMemory|OUT_OF_DEVICE_MEMORY|torch\.OutOfMemoryError",
    # These come from the device allocators of CuPy, XLA, TensorFlow and ONNX Runtime.
    rb"OutOfMemoryError: Out of memory allocating",
    rb"RESOURCE.EXHAUSTED: Out of memory(?! allocating)|Out of memory while trying to allocate",
    rb"OOM when allocating tensor|Dst tensor is not initialized",
    rb"Failed to allocate memory for requested buffer|Available memory of \d+ is smaller than",
    # TensorFlow raises this error for full disks and for too many open files as well.
    rb"ResourceExhaustedError(?!.*(?:No space left|Too many open|quota exceeded))",
    # vLLM and SGLang measure the room before they allocate, and name the setting that limits it.
    rb"less than desired GPU memory utilization|available KV cache memory \(|stored in KV cache",
    rb"No available memory for the cache blocks|increase --mem-fraction-static",
    # accelerate and Transformers give up after they have tried to make the job fit.
    rb"No executable batch size found|Make sure you have enough GPU RAM",
)
_NOT_VRAM = _any_of(
    rb"allocator (?:cpu|mklcpu|gpu_host|cuda_host)|CPUAllocator|device:CPU:\d+ by",
    rb"(?:host|pinned|shared|system|cpu) (?:memory|ram|buffer)|HostAlloc|MallocHost|CUDA_Host",
    rb"Cannot allocate memory\b(?! on)|No space left|Too many open",
    # A traceback quotes source, which may itself speak of memory.
    rb"\A\W*(?:File \"|except |raise |if )",
)

_TRACEBACK = re.compile(rb"((?:Exception ignored [^\n]*\n)?Traceback \(most recent call last\))")
# These errors only say that another process failed, whose own error came earlier.
_CONSEQUENCE = _any_of(
    rb"ChildFailedError|CalledProcessError|ProcessExitedException|ActorDiedError|BrokenProcessPool",
    rb"See root cause above|Engine ?(?:core|process|Dead)\w* ?(?:\w+ )?(?:failed|Error)",
    rb"Connection (?:closed|reset) by peer|remote process exited|collective operation timeout",
)
_CHAINED = re.compile(rb"During handling of the above|was the direct cause of the following")
_LAST_WORDS = 8 << 10
_LONGEST_LINE = 2000


def ran_out_of_vram(log_end: bytes) -> bool:
    """Judges only the last failure, since a job may run out, recover, and then fail otherwise."""
    first, *rest = _TRACEBACK.split(log_end)
    # Python prints what destructors raise on the way out, after the error that ended the job.
    tracebacks = zip(rest[::2], rest[1::2], strict=True)
    parts = [first, *(text for head, text in tracebacks if head.startswith(b"Traceback"))]
    is_consequence = False
    while parts:
        part = parts.pop()
        # Much output after an error means that the job went on, except for JAX's list of buffers.
        went_on = len(part) > _LAST_WORDS and not (parts and b"RESOURCE_EXHAUSTED" in part)
        if any(map(_says_so, (part[-_LAST_WORDS:] if went_on else part).splitlines())):
            return True
        is_consequence = is_consequence or bool(_CONSEQUENCE.search(part))
        if went_on or not (is_consequence or (parts and _CHAINED.search(parts[-1][-200:]))):
            return False
    return False


def _says_so(line: bytes) -> bool:
    line = line[:_LONGEST_LINE]
    found = _OWN_WORDS.search(line) or (_NO_MEMORY.search(line) and _GPU.search(line))
    return bool(found) and not _NOT_VRAM.search(line)
