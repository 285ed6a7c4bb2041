"""What callers send to the service, and what they get back. All of it can travel as JSON."""

import getpass
import os
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Literal, NamedTuple

from vramq.broker.config.options import CHANGEABLE_OPTIONS, Options
from vramq.broker.errors import InputError, suggestion
from vramq.broker.model.attempts import Observation
from vramq.broker.model.cluster_state import Level
from vramq.broker.model.constants import Visibility
from vramq.broker.model.hosts import Host, Inventory, OwnerReservation
from vramq.broker.model.jobs import JobRecord, Owner, Refusal, Sweep
from vramq.broker.model.reports import Counts
from vramq.broker.model.specs import Dependencies, GivenSpec, Spec
from vramq.broker.model.states import STATES, State
from vramq.broker.model.usage import Holding
from vramq.broker.store.access import ApiToken
from vramq.broker.store.outbox import Delivery
from vramq.broker.store.submissions import Receipt
from vramq.broker.store.waits import Deadlock
from vramq.broker.text import printable
from vramq.scheduler.explanations import Explanation, QueueEntry

LARGEST_SCRIPT = 4 << 20
MOST_CURVES = 200
MOST_JOBS = 1_000_000

UsageBy = Literal["owner", "host", "model", "month"]
PastTime = datetime | timedelta
"""A time, or an age."""


class Principal(NamedTuple):
    """The caller on whose behalf the service acts."""

    name: str
    is_admin: bool = False
    """An admin may change any job without naming its owner."""
    member_token: str | None = None
    """This is set if the caller is itself a running job."""
    uid: int | None = None
    """In shared mode, the uid that the kernel or a token has vouched for."""
    sees: Visibility = "nothing"
    """What the policy lets an ordinary user see of other people's jobs."""

    @property
    def is_verified(self) -> bool:
        return self.uid is not None

    @property
    def is_restricted(self) -> bool:
        """Tells whether the caller is an ordinary user of a shared queue."""
        return self.is_verified and not self.is_admin

    def is_owner(self, owner: Owner) -> bool:
        """Tells whether the caller is that owner, and not a later account of the same name."""
        return owner.name == self.name and (owner.uid == self.uid or None in (owner.uid, self.uid))

    def may_use(self, owner: Owner) -> bool:
        """Tells whether the caller may read and change what belongs to that owner."""
        return self.is_owner(owner) or not self.is_restricted

    def may_see(self, owner: Owner, part: Visibility) -> bool:
        """Tells whether the caller may see that part of what belongs to that owner."""
        return self.may_use(owner) or self.sees in (part, "logs")

    def may_name(self, owner: str) -> bool:
        """Tells whether the caller may act under that name, as with --owner."""
        return owner == self.name or not self.is_restricted

    @classmethod
    def current(cls) -> "Principal":
        """Returns the user of this process. The name prevents mistakes, but is not verified."""
        try:
            name = printable(getpass.getuser())
        except (KeyError, OSError):
            name = str(os.getuid())
        return cls(name, member_token=os.environ.get("VRAMQ_TOKEN"))


class JobRequest(NamedTuple):
    """A job to submit, with everything that must be read on the caller's machine."""

    spec: GivenSpec
    options: Options
    environment: str | None
    """The caller's environment as JSON, or None under --no-env."""
    snapshot: str | None = None
    """A zip file of the code, in base64."""
    sources: str | None = None
    """The digest of each file of code, as JSON."""
    params: Mapping[str, str] | None = None
    origin: str = ""
    """The line or item that the job came from, which errors name."""
    payloads: Sequence[str] = ()
    """For an Executor's call, the shared Payload and the call's own, as JSON."""
    script: str | None = None
    """A script as a JSON string. The job runs a copy of it in place of the command's first word."""
    upload: str | None = None
    """Under --upload, the Payload of its folder as JSON, once that has been sent."""


class WarmRequest(NamedTuple):
    """The job of a warm function's processes. Calls with equal requests share those processes."""

    job: JobRequest
    idle_s: float
    call_time_s: float | None


class Submission(NamedTuple):
    receipts: list[Receipt]
    awaits_host: bool
    """True if no host that could run one of the jobs is online."""


class Staged(NamedTuple):
    chunks: int
    """How many chunks the parts so far make."""
    awaits_host: bool


class Selection(NamedTuple):
    """Jobs as a user names them."""

    ids: Sequence[str] = ()
    """Each is written like `7`, `3,5-8` or `last`."""
    group: str | None = None
    owner: str | None = None
    """The owner of the jobs, if that is not the caller."""
    is_all: bool = False
    """Whether it means all of the owner's jobs that have not ended."""
    states: Sequence[State] = STATES
    """The jobs in other states are left out."""


class Update(NamedTuple):
    """New values for some of a job's options."""

    options: Options
    names: Sequence[str]
    """The options that change."""

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Update":
        # Each job's own group is checked when the change is made.
        options = Options.parse({**given, "group": "any"})
        update = cls(options, [name for name in given if given[name] is not None])
        update.values()
        return update

    def values(self) -> dict[str, Any]:
        for name in self.names:
            if name not in CHANGEABLE_OPTIONS:
                raise InputError(f"{name} cannot change. {suggestion(name, CHANGEABLE_OPTIONS)}")
        values = {name: getattr(self.options, name) for name in self.names}
        return {name: value for name, value in values.items() if value is not None}


class Changes(NamedTuple):
    """What an operation such as `cancel` did to each job."""

    changed: list[int]
    refused: dict[int, Refusal]
    skipped: Sequence[int] = ()
    """These jobs were named, but were already as the caller wanted them."""


class Dependents(NamedTuple):
    """The jobs that could no longer run if some others were cancelled."""

    cancelled: list[int]
    held: list[int]


class JobFilter(NamedTuple):
    states: Sequence[State] = STATES
    owner: str | None = None
    group: str | None = None
    name: str | None = None
    """A part of the name, or a pattern with * and ? for the whole name."""
    recent_only: bool = False
    """If set, the listing has only the running jobs, the first queued ones, and the last to end."""
    fold_sweeps: bool = False
    """If set, each sweep is listed as a whole, without its jobs."""
    mine: bool = False
    """If set, the owner is the caller."""
    since: PastTime | None = None
    """If set, the jobs that had ended by then are left out."""
    until: PastTime | None = None
    """If set, the jobs that were submitted after then are left out."""
    stalled: bool = False
    """If set, a listing has only the stalled jobs."""
    indices: Sequence[int] | None = None
    """If set, a listing of a group has only the jobs with these values of {index}."""
    fold_waiting: bool = False
    """If set, a listing has one job for those of an array that have never started."""


class Listing(NamedTuple):
    now: int
    jobs: list[JobRecord]
    sweeps: list[Sweep]
    at_risk: list[JobRecord]
    """The jobs that are expected to miss their deadlines, including those in the sweeps."""
    not_shown: int
    internal_errors: list[str]
    folded: dict[int, dict[int, int]] = {}
    """For each job that stands for others, the index of each of them by its id."""


class SearchPage(NamedTuple):
    now: int
    jobs: list[JobRecord]
    before: int | None
    """The `before` of the next page, if there is one."""
    total: int | None
    """The number of jobs on all pages, if that is known without reading them."""


class JobDetails(NamedTuple):
    now: int
    job: JobRecord
    spec: Spec | None
    """The job's spec, or None if it cannot be read."""
    dependencies: Dependencies
    at_risk: bool
    observation: Observation | None
    busy_percent: int | None
    vram_history: list[tuple[int, int]]
    delivery: Delivery | None = None
    """What has become of the message of its --notify."""


class Forecast(NamedTuple):
    """What the planner expects for a job that waits for room."""

    now: float
    explanation: Explanation
    has_scheduler: bool


class Wait(NamedTuple):
    now: float
    until: float


class WaitReport(NamedTuple):
    """Why a job waits. Only the fields that apply to the job are set."""

    job: JobRecord
    forecast: Forecast | None = None
    awaited: Sequence[int] = ()
    """The dependencies that have not ended yet."""
    group_slots: int | None = None
    deadlock: Deadlock | None = None
    wait: Wait | None = None
    """Until when a job that has a --begin time is expected to wait."""
    is_too_late: bool = False
    """Whether such a job is expected to pass its deadline first."""

    @property
    def estimated_start(self) -> float | None:
        """Returns None if no start is foreseen, as when no scheduler runs."""
        if self.forecast and self.forecast.has_scheduler and self.forecast.explanation.start:
            return self.forecast.explanation.start.at
        return self.wait.until if self.wait else None


class ClusterStatus(NamedTuple):
    now: int
    hosts: list[Host]
    counts: dict[State, int]
    scheduler_version: str | None
    """The version of the leading scheduler, or None if no scheduler leads."""
    internal_errors: list[str]
    deadline_hit_rate: float | None


class Overview(NamedTuple):
    status: ClusterStatus
    active: list[JobRecord]
    ready: list[tuple[JobRecord, QueueEntry]]
    """The head of the queue, in the planner's order."""
    blocked: list[JobRecord]
    """Some of the queued jobs that wait for something other than room."""
    ready_count: int
    own: list[tuple[JobRecord, QueueEntry]]
    """The caller's own first jobs in the queue."""
    skip: int = 0
    """How many queued jobs are on earlier pages."""
    unordered: Sequence[JobRecord] = ()
    """The rest of the page. After the jobs whose order is known come all others, by id."""
    own_unordered: Sequence[JobRecord] = ()


class ExpectedStart(NamedTuple):
    job: JobRecord
    at: int
    run_s: float | None
    cards: dict[str, int]
    """The MiB that it would book, by the card's UUID."""


class Timeline(NamedTuple):
    since: int
    now: int
    hosts: list[Host]
    holdings: list[Holding]
    starts: list[ExpectedStart]
    foreseen_until: int | None = None
    """If set, more jobs may start from then on, and the forecast does not reach them."""
    has_scheduler: bool = True


class Metrics(NamedTuple):
    levels: dict[int, Level]
    status: ClusterStatus
    counters: Counts


class SetupWarnings(NamedTuple):
    redis: list[str]
    schedulers: list[str]


class LogPart(NamedTuple):
    text: str
    """A piece of a job's output. Bytes that are not UTF-8 are held as surrogates."""
    member: str
    next_offset: int
    """A reader that was cut off goes on from this offset in that member's log."""


class LogWindow(NamedTuple):
    """The bytes between two offsets of a log, held as in a LogPart."""

    text: str
    start: int
    end: int
    size: int
    is_stored_end: bool = False
    """If set, the host does not serve the log, and the text is the end that the store has."""


class Upload(NamedTuple):
    host: str
    """The host that keeps the payload."""
    offset: int
    """How many of its bytes that host has."""


class ResultPart(NamedTuple):
    size: int
    """The size of the whole result, which is 0 if the job left none."""
    data: str
    """A chunk of it, in base64."""


class Location(NamedTuple):
    """Where a running job can be reached."""

    host: Inventory
    account: str | None
    """The account that the job runs as."""
    exec_socket: str
    port: int | None


class NewToken(NamedTuple):
    token: ApiToken
    text: str
    """What the user logs in with. It is shown only this once."""


class Reserved(NamedTuple):
    reservation: OwnerReservation
    host: str
    gpus: list[int]
    in_the_way: list[int]
    """The jobs of other owners that are on the cards, and may still be when it begins."""
