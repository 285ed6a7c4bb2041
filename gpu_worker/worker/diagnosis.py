"""Looks for the cause behind a member's failure, in its log and in what the agent saw."""

import re
import time

from vramq.broker.errors import Error
from vramq.broker.model.jobs import Member, Outcome
from vramq.broker.store.members import Report
from vramq.gpu_worker.worker import outcomes
from vramq.gpu_worker.worker.context import WorkerContext
from vramq.gpu_worker.workspace import job_id_of, read_end

_MEASURE_TIMEOUT_S = 10
_POLL_S = 0.1
WINDOW = 128 << 10


def exception(result: bytes, log: str) -> str:
    """Returns the exception from a call's result file, or else from the command's log."""
    if result:
        return result[:1000].decode(errors="replace")
    line = outcomes.last_exception(read_end(log, WINDOW))
    return f"exited with code 1: {line}" if line else ""


def refine(context: WorkerContext, token: str, outcome: Outcome, stop: str | None) -> Outcome:
    """Returns the outcome with its deeper cause. `stop` is why the member was told to stop."""
    store = context.store
    stopped_for = stop if outcome.cause == "stopped" else None
    if stopped_for == "stalled":
        return outcomes.stalled(outcome)
    if stopped_for == "wrong_card":
        return outcomes.on_wrong_card(outcome)
    member = _measured_member(context, token, patient=outcome.cause == "exited")
    if member is None or not member.bookings:
        return outcome
    output = read_end(context.workspace.log(token), WINDOW) if outcome.cause == "exited" else b""
    if not member.simulated and outcomes.died_without_fabric(output):
        return outcomes.without_fabric(outcome, member)
    if member.stop == "bad_gpu":
        return outcomes.on_bad_gpu(outcome, member)
    if not ran_out_of_vram(output) and stopped_for != "over_booking":
        return outcome
    job = store.jobs.get(job_id_of(token))
    hosts = [host for host, status in store.hosts.inventories() if status != "offline"]
    spec = store.jobs.spec(job.id)
    return outcomes.out_of_vram(outcome, job, member, bool(spec and spec.retry_oom), hosts)


def _measured_member(context: WorkerContext, token: str, *, patient: bool) -> Member | None:
    """Returns the store's record. If `patient`, first waits for the cards to be measured."""
    # A card may have failed or filled up just before the member exited.
    give_up = time.monotonic() + (_MEASURE_TIMEOUT_S if patient else 0)
    while True:
        member = context.store.members.report(context.host_id, token, Report())
        if not member or not member.bookings or member.simulated or member.measured_after_exit:
            return member
        if time.monotonic() >= give_up:
            return member
        if context.closing.wait(_POLL_S):
            raise Error("The worker is stopping.")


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
