"""Says why a job could not be changed, in the same words for commands and for Python."""

from vramq.broker.jobs import Refusal

_OBSTACLES: dict[Refusal, str] = {
    "warm": "a warm process",
    "dependency_expired": "dependent on a job that has expired",
    "flooded": "past the limit of 200 signals for one attempt",
    "past_limit": "already past that time limit",
}
_FIXES: dict[Refusal, str] = {
    "dependency_expired": "Whether that job completed is not known, so submit this one anew.",
    "flooded": "`vramq requeue` starts a new attempt.",
    "damaged": "`vramq doctor` says what went wrong.",
    "past_limit": "--time counts from the job's start, so give the whole limit.",
}
_FIXES_BY_OPERATION: dict[tuple[str, Refusal | None], str] = {
    ("cancel", None): "It had already ended.",
    ("cancel", "running"): "It had started meanwhile.",
    (
        "retry",
        None,
    ): "Only ended jobs can run again. Warm processes and interactive jobs never can.",
    ("requeue", None): "Once a job has ended, `vramq retry` runs it again.",
    ("requeue", "interactive"): "Such a job cannot run again, so start a new one.",
    ("requeue", "warm"): "Its pool starts a new process when one is needed.",
    ("signal", None): "Only a running job that is neither interactive nor warm takes signals.",
    ("hold", None): "Only a queued job can be held.",
    ("release", None): "`vramq retry` runs it again.",
    ("update", None): "`vramq retry` takes the same options, and runs it again.",
    ("update", "stopping"): "Wait until it has stopped.",
    ("update", "warm"): "Give the options to the function's next calls.",
    ("update", "running"): (
        "Only its --time, --deadline and --priority can change now. "
        "For other resources, cancel it and `vramq retry` it with them."
    ),
}


def describe(operation: str, job_id: int, refusal: Refusal) -> str:
    usual = _FIXES.get(refusal, _FIXES_BY_OPERATION[operation, None])
    fix = _FIXES_BY_OPERATION.get((operation, refusal), usual)
    return f"Job {job_id} is {_OBSTACLES.get(refusal, refusal)}, and was left as it is. {fix}"
