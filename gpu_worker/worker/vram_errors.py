"""Tells from the end of a job's output whether it died for lack of VRAM. It does no I/O."""

import re
from collections.abc import Iterator
from itertools import pairwise, takewhile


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
    rb"(?:cuda|hip)ErrorMemoryAllocation|_ALLOC(?:ATION)?_FAILED|CL_MEM_OBJECT_ALLOCATION_FAILURE",
    rb"Error Code 2: OutOfMemory|Failed to CUDA calloc",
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
    rb"No available memory for the cache blocks|no GPU memory for (?:the )?KV cache",
    rb"(?:increase|raise) \W*mem.fraction.static|out of memory\. Try to lower your batch size",
    # accelerate and Transformers give up after they have tried to make the job fit.
    rb"No executable batch size found|Make sure you have enough GPU RAM",
)
_NOT_VRAM = _any_of(
    rb"allocator (?:cpu|mklcpu|gpu_host|cuda_host)|CPUAllocator|device:CPU:\d+ by",
    rb"(?:host|pinned|shared|system|cpu) (?:memory|ram|buffer)|HostAlloc|MallocHost|CUDA_Host",
    rb"Cannot allocate memory\b(?! on)|No space left|Too many open",
    rb"HOST_ALLOCATION_FAILED|OOM.kill",
    # The allocators of TensorFlow and PyTorch warn, and then make do or raise an error.
    rb"this is not a failure|Garbage collection: deallocate|failed with OOM on device",
    # A traceback quotes source, which may itself speak of memory.
    rb"\A\W*(?:File \"|except |raise |if )",
)

_TRACEBACK = re.compile(rb"((?:Exception ignored [^\n]*\n)?Traceback \(most recent call last\))")
# These errors only say that another process failed, whose own error came earlier.
_CONSEQUENCE = _any_of(
    rb"ChildFailedError|CalledProcessError|ProcessExitedException|ActorDiedError|BrokenProcessPool",
    rb"See root cause above|Engine ?(?:core|process|Dead)\w* ?(?:\w+ )?(?:failed|Error)",
    rb"Connection (?:closed|reset) by peer|remote process exited|collective operation timeout",
    rb"scheduler died during|see the error messages above",
)
# These come just ahead of a traceback that follows from the one before it.
_CHAINED = _any_of(
    rb"During handling of the above|was the direct cause of the following|scheduler is dead"
)
# A job that says one of these has dealt with the errors before it.
_RECOVERY = _any_of(
    rb"\b(?:retrying|trying again) (?:with|without|on)\b|\btrying (?:a smaller|batch.size)",
    # An error's advice to do the same is no recovery.
    rb"(?<!try )(?<!consider )\b(?:halving|(?:reduc|decreas)ing (?:the )?batch.size (?:to|from))",
    rb"falling back to|attempting to recover|skipping (?:\w+ )?(?:batch|tactic)",
)

# A C library prints why it failed and returns only a status, so its binding raises one of these.
_OF_A_GPU_LIBRARY = _any_of(rb"\b(?:cu)?(?:dnn|blas|fft)|cusolver|cusparse|nccl|cuda ?error")
_VAGUE = _any_of(
    rb"\bfail(?:ed|ure)|(?:could ?n.t|can ?not|unable to) (?:load|create|build|init|deserial|run)",
    rb"NoneType|\bNULL\b|returned (?:None|-?\d)|(?:error|status) code|(?:unknown|internal) error",
    rb"(?:Assertion|Runtime|Value)Error\W*$|AttributeError: __enter__|bad_alloc",
)
_HAS_ITS_OWN_CAUSE = _any_of(
    rb"\b(?:Key|Index|Name|Import|Permission|Connection\w*|HTTP|FloatingPoint|\w+NotFound)Error",
    rb"\[Errno \d|illegal memory access|device-side assert|_BAD_PARAM|HOST_ALLOCATION_FAILED",
)
_COMPLAINT = _any_of(rb"error|fail|warn|could not|cannot|unable|NCCL|(?-i:\b[EW]\d*\b)|\A\W*\Z")
# PyTorch raises its message, so a job that printed it and went on had caught it.
_CAUGHT = _any_of(rb"out of memory\. Tried to allocate")
# XLA prints this and asks for less. It matters only if that leaves no room for a GPU library.
_ASKS_FOR_LESS = _any_of(rb"failed to allocate .* from device")

_LAST_WORDS = 8 << 10
_LONGEST_LINE = 2000
_LINES_OF_AN_ERROR = 5
# More ordinary lines than this between a library's message and an error mean that the job went on.
_MOST_LINES_BETWEEN = 3


def ran_out_of_vram(log_end: bytes) -> bool:
    """Judges only the last failure, since a job may run out, recover, and then fail otherwise."""
    first, *rest = _TRACEBACK.split(log_end)
    # Python prints what destructors raise on the way out, after the error that ended the job.
    tracebacks = zip(rest[::2], rest[1::2], strict=True)
    parts = [first, *(text for head, text in tracebacks if head.startswith(b"Traceback"))]
    several_failed = has_cause = False
    for before, traceback in reversed(list(pairwise(parts))):
        error = traceback.rpartition(b'  File "')[2]
        # Much output after an error means that the job went on, except for JAX's list of buffers.
        is_long = len(error) > _LAST_WORDS
        lists_buffers = is_long and b"RESOURCE_EXHAUSTED" in traceback
        if _ends_in_it(traceback if lists_buffers else traceback[-_LAST_WORDS:]):
            return True
        if is_long and not lists_buffers:
            return False
        if _is_explained_by(before[-_LAST_WORDS:], error):
            return True
        is_consequence = bool(_CONSEQUENCE.search(traceback))
        is_chained = bool(_CHAINED.search(before[-300:]))
        several_failed = several_failed or is_consequence
        if not (several_failed or is_chained):
            return False
        has_cause = has_cause or not (is_consequence or is_chained)
    # A process that died with no traceback is blamed only if no traceback gives another cause.
    return not has_cause and _ends_in_it(first[-_LAST_WORDS:])


def _ends_in_it(output: bytes) -> bool:
    return any(map(_says_so, _since_recovery(output)))


def _is_explained_by(output: bytes, error: bytes) -> bool:
    """Tells whether the error gives no cause, and a library ran out of VRAM just ahead of it."""
    # The error starts within its last frame, whose quoted source is indented.
    lines = [line[:_LONGEST_LINE] for line in error.splitlines()[1:] if b"    " not in line]
    message = lines[:_LINES_OF_AN_ERROR]
    of_a_gpu_library = any(map(_OF_A_GPU_LIBRARY.search, message))
    is_vague = of_a_gpu_library or any(map(_VAGUE.search, message))
    if not is_vague or any(map(_HAS_ITS_OWN_CAUSE.search, message)):
        return False
    lines_between = 0
    for line in _since_recovery(output):
        if _says_so(line) and not _CAUGHT.search(line):
            return of_a_gpu_library or not _ASKS_FOR_LESS.search(line)
        lines_between += not _COMPLAINT.search(line)
        if lines_between > _MOST_LINES_BETWEEN:
            break
    return False


def _since_recovery(output: bytes) -> Iterator[bytes]:
    """Returns the lines that follow the job's last recovery, starting with the last."""
    lines = (line[:_LONGEST_LINE] for line in reversed(output.splitlines()))
    return takewhile(lambda line: not _RECOVERY.search(line), lines)


def _says_so(line: bytes) -> bool:
    found = _OWN_WORDS.search(line) or (_NO_MEMORY.search(line) and _GPU.search(line))
    return bool(found) and not _NOT_VRAM.search(line)
