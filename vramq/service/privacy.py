"""Takes out of an answer what its reader may not see in shared mode.

Other people see a job's id, owner, state, resources and times, and what the setting colleagues_see
adds. The fields are listed here by name, so a new field is private until it is added.
An answer of a type that is not listed here is refused.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

from vramq.broker.errors import AccessError
from vramq.broker.model.attempts import Attempt, Member, Observation
from vramq.broker.model.constants import Visibility
from vramq.broker.model.hosts import Host, OwnerReservation
from vramq.broker.model.jobs import JobRecord, Owner, Sweep
from vramq.broker.model.placements import Placement
from vramq.broker.model.policy import Policy
from vramq.broker.model.reports import Trial
from vramq.broker.model.specs import Dependencies, Request, Shape, Spec
from vramq.broker.model.usage import Holding, Usage
from vramq.broker.store.access import ApiToken
from vramq.broker.store.outbox import Delivery
from vramq.broker.store.submissions import Receipt
from vramq.broker.store.waits import Deadlock
from vramq.broker.text import quoted
from vramq.scheduler.explanations import Explanation, QueueEntry
from vramq.scheduler.forecast import Start
from vramq.scheduler.reasons import Reason
from vramq.service import models
from vramq.service.models import ClusterStatus, JobDetails, Listing, Principal, WaitReport

T = TypeVar("T")

PRIVATE = "(private)"
_OF_A_JOB = {
    *(
        "id",
        "owner",
        "uid",
        "priority",
        "state",
        "cancelled_by",
        "bound_by",
        "held",
        "unmet",
        "preemptible",
        "throttled",
        "restored",
        "pruned",
    ),
    *("submitted_at", "begin_at", "deadline", "finished_at", "exit_code", "max_running", "gate"),
    *("progress", "progress_at", "first_progress", "first_progress_at"),
}
_OF_AN_ATTEMPT = {
    "number",
    "placed_at",
    "started_at",
    "finished_at",
    "cause",
    "exit_code",
    "killed_by",
    "uncounted_ms",
}
_OF_A_MEMBER = {
    *("host", "queue", "bookings", "millicores", "mem_mb", "simulated", "rank", "layers", "phase"),
    *("exit_code", "cpu_s", "peak_vram_mb", "peak_is_partial", "over", "stalled"),
    *("abandoned", "is_cut_off", "busy_percent", "busy_basis", "usual_busy_percent", "slowed_s"),
    *("card_model", "card_mb", "idle", "is_log_cut", "booked_port"),
}
_OF_A_REQUEST = {
    *("gpus", "vram_mb", "auto", "millicores", "mem_mb", "gpu_type", "host", "time_s", "nodes"),
    *("shard_layers", "model_size_mb", "require", "exclude", "resumable", "requeues"),
    *("port", "has_image"),
}
_NAMES = {"name", "group", "labels", "first_id"}
_WITH_LOGS = _NAMES | {"params", "figures", "progress_message", "reason", "changed_code"}
_OF_A_SPEC = {
    "command",
    "call",
    "image",
    "prepare",
    "cwd",
    "tasks",
    "output",
    "error",
    "umask",
    "grace_s",
}
SHOWN_WHOLE: tuple[type[Any], ...] = (
    *(str, int, float, type(None)),
    # These hold nothing private.
    *(Holding, Observation, OwnerReservation, Policy, Reason, Deadlock, Usage),
    # These go only to the person whose they are, or are replaced in `_visible`.
    *(ApiToken, Principal, Receipt, Trial, Spec, Dependencies, Delivery, Request, Placement),
    models.Location,
)
SHOWN_BY_FIELD: tuple[type[Any], ...] = (
    *(
        models.Changes,
        models.ClusterStatus,
        models.ExpectedStart,
        models.Forecast,
        models.JobDetails,
    ),
    *(models.Listing, models.NewToken, models.Overview, models.Reserved, models.SearchPage),
    *(models.SetupWarnings, models.Staged, models.Submission, models.Timeline, models.Upload),
    *(models.Wait, models.WaitReport, Explanation, QueueEntry, Start, Sweep),
)
_PRIVATE_SPEC = Spec(command=[PRIVATE], cwd="", umask=0, grace_s=0)


def check_may_use(principal: Principal, job: JobRecord) -> None:
    if not principal.may_use(job.owned_by):
        earlier = "an earlier account named " if job.owner == principal.name else ""
        raise AccessError(
            f"Job {job.id} belongs to {earlier}{quoted(job.owner)}. "
            "Only its owner and the admins may read or change it."
        )


def check_may_read_log(principal: Principal, job: JobRecord) -> None:
    if not principal.may_see(job.owned_by, "logs"):
        check_may_use(principal, job)


def check_may_see_groups(principal: Principal, owner: str, part: Visibility = "names") -> None:
    if not (principal.may_name(owner) or principal.may_see(Owner(owner), part)):
        raise AccessError(f"The groups of {quoted(owner)} are private. Leave out --owner.")


def visible(principal: Principal, answer: T) -> T:
    """Returns the answer as the principal may see it."""
    seen: T = _visible(principal, answer) if principal.is_restricted else answer
    return seen


def _visible(principal: Principal, answer: Any) -> Any:
    match answer:
        case JobRecord():
            return answer if principal.may_use(answer.owned_by) else _public_job(principal, answer)
        case Host():
            running = (each._replace(token="", one_per_card=None) for each in answer.running)
            return replace(answer, running=tuple(running))
        case JobDetails() if not principal.may_use(answer.job.owned_by):
            answer = answer._replace(
                spec=_public_spec(principal, answer.spec),
                dependencies=Dependencies(),
                delivery=None,
            )
        case WaitReport() if not principal.may_use(answer.job.owned_by):
            answer = _public_report(answer)
        case ClusterStatus() | Listing():
            # An internal error may quote a damaged record.
            answer = answer._replace(internal_errors=[])
        case Iterator():
            return (_visible(principal, item) for item in answer)
    if isinstance(answer, SHOWN_WHOLE):
        return answer
    if isinstance(answer, SHOWN_BY_FIELD):
        return answer._make(_visible(principal, item) for item in answer)
    if type(answer) is dict:
        return {key: _visible(principal, item) for key, item in answer.items()}
    if type(answer) in (list, tuple):
        return type(answer)(_visible(principal, item) for item in answer)
    raise TypeError(f"privacy.py does not say who may see a {type(answer).__name__}.")


def _public_job(principal: Principal, job: JobRecord) -> JobRecord:
    stand_ins: dict[str, Any] = {
        "name": PRIVATE,
        "reason": "its dependencies can no longer be met" if job.unmet else None,
        "params": None if job.params is None else {},
    }
    shown = {"nothing": set(), "names": _NAMES, "logs": _WITH_LOGS}[principal.sees]
    return JobRecord(
        **stand_ins | _fields(job, _OF_A_JOB | shown),
        shape=Shape(owner=job.owner, kind="", request=_public_request(job.shape.request)),
        damage=job.damage and "its record is damaged",
        attempts=[_public_attempt(each, principal.sees == "logs") for each in job.attempts],
    )


def _public_attempt(attempt: Attempt, with_logs: bool) -> Attempt:
    members = [
        # A log's path holds the member's token.
        Member(**_fields(each, _OF_A_MEMBER), log=each.log and PRIVATE if with_logs else None)
        for each in attempt.members
    ]
    return Attempt(
        **_fields(attempt, _OF_AN_ATTEMPT),
        members=members,
        # The real one may name the job's model.
        rationale="the scheduler",
        reason=attempt.reason if with_logs else attempt.reason and "did not complete",
    )


def _public_spec(principal: Principal, spec: Spec | None) -> Spec:
    return Spec(**_fields(spec, _OF_A_SPEC)) if spec and principal.sees == "logs" else _PRIVATE_SPEC


def _public_request(request: Request) -> Request:
    return Request(**_fields(request, _OF_A_REQUEST))


def _public_report(report: WaitReport) -> WaitReport:
    if report.forecast is None:
        return report
    found = report.forecast.explanation
    start = found.start
    if start:
        start = start._replace(placement=start.placement.model_copy(update={"rationale": ""}))
    found = found._replace(request=_public_request(found.request), start=start)
    return report._replace(forecast=report.forecast._replace(explanation=found))


def _fields(model: object, names: set[str]) -> dict[str, Any]:
    return {name: getattr(model, name) for name in names}
