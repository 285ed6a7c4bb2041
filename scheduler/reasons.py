"""The reasons why a job waits, as typed values. vramq/views/reasons.py puts them into words."""

from typing import Any, Literal

from pydantic import (
    ModelWrapValidatorHandler,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from vramq.broker.model.hosts import Outsider, OwnerReservation, Status
from vramq.broker.model.specs import Model


class Reason(Model):
    """In JSON, `kind` holds the name of the subclass."""

    @model_serializer(mode="wrap")
    def _with_kind(self, _: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {"kind": type(self).__name__, **dict(self)}

    @model_validator(mode="wrap")
    @classmethod
    def _by_kind(cls, fields: Any, validate: ModelWrapValidatorHandler[Any]) -> Any:
        if cls is Reason and isinstance(fields, dict):
            kinds = {each.__name__: each for each in cls.__subclasses__()}
            return kinds[fields["kind"]].model_validate(fields)
        return validate(fields)


# These reasons are about the job and the queue.


class PlanningFailed(Reason):
    error: str


class NoHosts(Reason):
    pass


class NeverFits(Reason):
    refusal: str
    """The message with which `submit` would refuse the job now."""


class Unreachable(Reason):
    hosts: list[str]
    """The hosts that just failed to reach the job's folder or account."""


class Unmeasured(Reason):
    pass


class Behind(Reason):
    """Other jobs come first."""

    more_urgent: int
    ranked_higher: int
    alike: int
    is_rough: bool = False


class BehindLikeJob(Reason):
    job: int


class NextToStart(Reason):
    pass


class RoomTaken(Reason):
    """There is room now, but jobs ahead of this one will take it."""


class MovedUpForDeadline(Reason):
    pass


class MissesDeadline(Reason):
    late_s: float


class DeadlineComesFirst(Reason):
    pass


class OverCap(Reason):
    owner: str
    excess: str
    """A phrase that compares what the owner would hold with the cap."""


class CapReserved(Reason):
    owner: str
    job: int


class InQuickLane(Reason):
    pass


class LimitsOverrun(Reason):
    owner: str
    times: float


class RanBefore(Reason):
    ran_s: float
    left_s: float


class Preempts(Reason):
    jobs: list[int]


class PreemptsLater(Reason):
    """These resumable jobs will yield to it once they have had their turns."""

    jobs: list[int]


class RoomReserved(Reason):
    hosts: list[str]


class TooLittleRoomForShards(Reason):
    pass


# These reasons are about one host.


class HasRoom(Reason):
    host: str


class ReservedForOther(Reason):
    host: str
    job: int
    left_s: float


class ReservedForOwner(Reason):
    host: str
    gpus: list[int]
    reservation: OwnerReservation


class HostNotActive(Reason):
    host: str
    status: Status
    cause: str | None


class HostDrained(Reason):
    host: str
    cause: str


class RamFull(Reason):
    host: str
    percent: float


class JobCapReached(Reason):
    host: str
    max_jobs: int


class HostNotShared(Reason):
    host: str
    jobs: list[int]
    is_theirs: bool
    """Whether a job there has --exclusive, and not the one that waits."""


class PortBooked(Reason):
    host: str
    port: int
    job: int | None
    """None if a job got it as its MASTER_PORT."""


class TooFewCores(Reason):
    host: str
    free: float
    needed: float


class TooLittleRam(Reason):
    host: str
    free_mb: int
    needed_mb: int


class TooFewCards(Reason):
    host: str
    free: int
    needed: int


# These reasons are about one card.


class CardOutOfService(Reason):
    host: str
    index: int
    cause: str


class CardAvoided(Reason):
    host: str
    index: int
    has_sibling: bool
    """True if the card is avoided for the request's `one_per_card`, and not after a failure."""


class CardFull(Reason):
    host: str
    index: int
    exclusive: bool
    free_mb: int
    booked_mb: int
    jobs: list[int]
    excess_mb: int
    outside_mb: int
    outsiders: list[Outsider]
    ram_mb: int = 0
    """What --mem takes of unified memory."""


Objection = Literal["reserved", "watched", "urgent", "late", "late_itself", "slower"]


class Unshared(Reason):
    """The card has room for the job's VRAM, but the job should not share it."""

    host: str
    index: int
    objection: Objection
    jobs: list[int]
    """The jobs on the card that the objection is about."""
    load_percent: int
    own_percent: int | None
