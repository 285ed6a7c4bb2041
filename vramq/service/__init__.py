"""The only path from the commands, the Python client and the web pages to the store.

The service applies the rules that every caller must follow, such as who may change a job. It takes
and returns the values in models.py, and prints nothing. Each method that is marked as an operation
is also a route of the HTTP API, and its docstring is that route's description.
"""

import itertools
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from vramq.broker.config.settings import Settings
from vramq.broker.config.validation import Recipient
from vramq.broker.errors import AccessError, InputError, OutageError
from vramq.broker.model.curves import Curves
from vramq.broker.model.jobs import JobRecord
from vramq.broker.model.reports import Trial
from vramq.broker.model.specs import Payload
from vramq.broker.model.states import State
from vramq.broker.model.usage import Usage
from vramq.broker.store import Store, open_store
from vramq.broker.store.submissions import Receipt
from vramq.service import (
    call_data,
    changes,
    log_reader,
    logins,
    privacy,
    queries,
    reaching,
    selection,
    submission,
    waits,
)
from vramq.service.cluster_operations import ClusterOperations
from vramq.service.models import (
    Changes,
    Dependents,
    Forecast,
    JobDetails,
    JobFilter,
    JobRequest,
    Listing,
    Location,
    LogPart,
    LogWindow,
    PastTime,
    Principal,
    ResultPart,
    SearchPage,
    Selection,
    Staged,
    Submission,
    Update,
    Upload,
    UsageBy,
    Wait,
    WaitReport,
)
from vramq.service.operations import Operation, operation
from vramq.service.usage import report_usage
from vramq.service.waits import DeadlockWatch, Pulse, Warn
from vramq.service.warm_calls import WarmCalls
from vramq.service.warm_operations import WarmOperations

_RETRY_S = 0.2
_WARNING_INTERVAL_S = 3600


class Service(ClusterOperations, WarmOperations):
    """The operations on jobs and hosts. A service connects on first use; threads may share it."""

    def __init__(self, store: Store, principal: Principal, pulse: Pulse = lambda: None) -> None:
        self.principal = principal
        self.url = store.connection.url
        self._store = store
        self._pulse = pulse
        self._deadlocks = DeadlockWatch(store, principal.member_token)
        self._calls = WarmCalls(store, principal, self._deadlocks)

    @staticmethod
    def connect(settings: Settings, principal: Principal | None = None) -> "Service":
        """Returns a service that works through the API if the settings lead to one."""
        if url := settings.api_url():
            from vramq.service.remote import RemoteService

            return RemoteService(url, settings)
        return Service(open_store(settings), principal or Principal.current())

    def close(self) -> None:
        self._store.close()

    def perform(self, operation: Operation, *args: Any, **kwargs: Any) -> Any:
        """Runs an operation if the caller may, and returns as much as the caller may see."""
        if self.principal.is_restricted and operation.access == "admin":
            raise AccessError("Only an admin of this queue may do that. `vramq doctor` names them.")
        if self.principal.is_restricted and operation.access != "anyone":
            job = self._store.jobs.get(operation.arguments(*args, **kwargs)["job_id"])
            is_log = operation.access == "reader"
            (privacy.check_may_read_log if is_log else privacy.check_may_use)(self.principal, job)
            return operation.method(self, *args, **kwargs)
        return privacy.visible(self.principal, operation.method(self, *args, **kwargs))

    def logged_in(self, token: str) -> "Service":
        """Returns a service for the holder of an API token. Raises LoginError if there is none."""
        principal = logins.by_token(self._store, token, is_shared=self._store.mode.is_shared())
        return Service(self._store, principal)

    # Submitting jobs

    @operation("anyone", is_large=True)
    def submit(
        self, requests: Sequence[JobRequest], request_id: str | None = None, chunks: int = 0
    ) -> Submission:
        """Commits a submission, which is these jobs or so many staged chunks, whole or not at all.

        A repeat under the same id queues nothing more. `admit` gives the receipts of staged jobs.
        """
        return submission.submit(self._store, self.principal, requests, request_id, chunks)

    @operation("anyone", is_large=True)
    def stage(self, request_id: str, requests: Sequence[JobRequest], chunks: int) -> Staged:
        """Takes a part of a large submission, after the chunks that the earlier parts made."""
        submission_id = submission.id_of(self.principal, request_id)
        return submission.stage(self._store, self.principal, submission_id, requests, chunks)

    @operation("anyone")
    def admit(self, request_id: str, done: int, chunks: int) -> list[Receipt]:
        """Creates the jobs of some committed chunks now, and returns their receipts."""
        if not 0 <= chunks <= 100:
            raise InputError(f"chunks: {chunks} is not allowed. Give a number from 0 to 100.")
        submission_id = submission.id_of(self.principal, request_id)
        return self._store.submissions.admit(submission_id, done, chunks)

    @operation("anyone")
    def discard(self, request_id: str) -> None:
        """Drops the staged parts of a submission that will not be committed."""
        self._store.submissions.discard(submission.id_of(self.principal, request_id))

    @operation("anyone", is_large=True)
    def preview(self, requests: Sequence[JobRequest]) -> Forecast:
        """Checks the jobs, queues nothing, and tells what would become of the first."""
        jobs, _ = submission.prepare(self._store, self.principal, requests)
        if not jobs:
            raise InputError("There is no job to preview. Give at least one.")
        return queries.preview(self._store, jobs[0])

    @operation("anyone")
    def upload(self, payload: Payload, offset: int, data: str) -> Upload:
        """Takes a chunk of a large payload, in base64, and tells which chunk is needed next."""
        return call_data.upload(self._store, self.principal, payload, offset, data)

    # Reading jobs

    @operation("anyone")
    def get(self, job_id: int) -> JobRecord:
        return self._store.jobs.get(job_id)

    @operation("anyone", is_large=True)
    def find(self, ids: Sequence[int]) -> list[JobRecord]:
        """Returns those of the jobs that exist, each once."""
        return self._store.jobs.find([*dict.fromkeys(ids)])

    @operation("anyone", is_large=True)
    def states(self, ids: Sequence[int]) -> list[State | None]:
        return self._store.jobs.states(ids)

    @operation("anyone")
    def select(self, jobs: Selection) -> list[JobRecord]:
        """Returns all of the jobs, or fails."""
        return selection.select(self._store, self.principal, jobs)

    @operation("anyone")
    def in_states(self, states: Sequence[State], limit: int | None = None) -> list[JobRecord]:
        """For each state, returns up to `limit` of the oldest live jobs, or of the last to end."""
        return self._store.jobs.find(self._store.jobs.in_states(set(states), limit))

    @operation("anyone")
    def list_jobs(self, wanted: JobFilter) -> Listing:
        return queries.list_jobs(self._store, self.principal, wanted)

    @operation("anyone")
    def search(self, wanted: JobFilter, before: int | None = None) -> SearchPage:
        """Returns a page of the jobs that pass a filter, newest first, with ids below `before`.

        A group without an owner means every such group that the caller may see.
        """
        return queries.search(self._store, self.principal, wanted, before)

    @operation("anyone")
    def details(self, job_id: int) -> JobDetails:
        return queries.details(self._store, job_id)

    @operation("anyone")
    def explain(self, job_id: int) -> WaitReport:
        return queries.explain(self._store, self._store.jobs.get(job_id))

    @operation("anyone")
    def expected_start(self, job_id: int) -> Wait | None:
        """Returns when a waiting job should start, if that can be told quickly."""
        return queries.expected_start(self._store, job_id)

    @operation("anyone", is_large=True)
    def at_risk(self, ids: Sequence[int] | None = None) -> list[JobRecord]:
        """Returns those of the jobs, or of all jobs, that are expected to miss their deadlines."""
        wanted = self._store.jobs.with_deadline() if ids is None else [*dict.fromkeys(ids)]
        return queries.at_risk(self._store, self._store.jobs.find(wanted))

    @operation("owner")
    def result(self, job_id: int) -> Any:
        """Returns what a completed call returned, or nothing for a command."""
        return self._store.jobs.result(job_id)

    @operation("owner")
    def pickled_result(self, job_id: int, offset: int, owner: str | None = None) -> ResultPart:
        """Returns a chunk of what an Executor's call returned or raised. No admin gets it."""
        job = self._store.jobs.get(job_id)
        return call_data.result(self._store, self.principal, job, offset, owner)

    @operation("anyone")
    def results(self, group: str, owner: str | None = None) -> list[Trial]:
        return queries.trials(self._store, self.principal, group, owner or self.principal.name)

    @operation("anyone")
    def curves(self, ids: Sequence[int]) -> dict[int, Curves]:
        """Returns the history of the figures of up to 200 jobs."""
        return queries.curves(self._store, self.principal, ids)

    @operation("anyone")
    def usage(
        self, since: PastTime | None, until: PastTime | None = None, by: UsageBy = "owner"
    ) -> dict[str, Usage]:
        return report_usage(self._store, since, until, by)

    # Following jobs

    def wait(
        self, ids: Iterable[int], timeout_s: float | None = None, warn: Warn | None = None
    ) -> Iterator[JobRecord]:
        """Yields each job once, as it ends. `warn` is told of an outage or a deadlock."""
        deadline = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        pending, left_s, warned_at = set(ids), timeout_s, -math.inf
        note = warn or (waits.warn_in_python if self.principal.member_token else None)
        while pending:
            try:
                for job in self.ends(sorted(pending), left_s, note):
                    pending.remove(job.id)
                    yield job
            except OutageError as error:
                if time.monotonic() >= deadline:
                    raise waits.timed_out(pending, timeout_s) from None
                if warn and time.monotonic() > warned_at + _WARNING_INTERVAL_S:
                    warn(f"{error} Still waiting.")
                    warned_at = time.monotonic()
                time.sleep(_RETRY_S)
            if timeout_s is not None:
                left_s = max(0, round(deadline - time.monotonic(), 2))

    @operation("anyone", is_large=True, waits=True)
    def ends(
        self, ids: Sequence[int], timeout_s: float | None = None, note: Warn | None = None
    ) -> Iterator[JobRecord]:
        """Sends each job once, as it ends."""
        return waits.until_ended(self._store, self._deadlocks, ids, timeout_s, note, self._pulse)

    @operation("anyone", waits=True)
    def watch(self) -> Iterator[list[int] | None]:
        """Sends the ids of changed jobs. Null, which comes first, stands for all jobs."""
        return waits.watch(self._store, self._pulse)

    def logs(
        self,
        job_id: int,
        *,
        follow: bool = False,
        attempt: int | None = None,
        tail: int | None = None,
        note: Warn,
    ) -> Iterator[bytes]:
        """Yields the output of one attempt, or of each. Following goes on through an outage."""
        offsets: dict[str, int] = {}
        while True:
            try:
                for part in self.log_parts(job_id, follow, attempt, offsets, note, tail):
                    offsets[part.member] = part.next_offset
                    yield part.text.encode(errors="surrogateescape")
                return
            except OutageError:
                if not follow:
                    raise
                self._pulse()
                time.sleep(_RETRY_S)

    @operation("reader", waits=True)
    def log_parts(
        self,
        job_id: int,
        follow: bool = False,
        attempt: int | None = None,
        offsets: Mapping[str, int] | None = None,
        note: Warn = lambda _: None,
        tail: int | None = None,
    ) -> Iterator[LogPart]:
        """Sends the output of one attempt or of each, from these offsets in its members' logs.

        If there are no offsets, `tail` makes it begin with so many of the last lines.
        """

        def meanwhile() -> None:
            self._pulse()
            self._deadlocks.note_wait([job_id], note)

        reader = log_reader.LogReader(
            self._store, self._store.jobs.get(job_id), offsets or {}, note
        )
        starts = reader.seek_tail(attempt, tail) if tail is not None and not offsets else []
        parts = reader.follow(attempt, meanwhile) if follow else reader.read(attempt)
        return itertools.chain(starts, parts)

    @operation("reader")
    def log_window(
        self, job_id: int, attempt: int, rank: int, start: int | None = None, end: int | None = None
    ) -> LogWindow:
        """Returns about 64 KiB of one member's log: from `start`, up to `end`, or else its last."""
        return log_reader.window(
            self._store, self._store.jobs.get(job_id), attempt, rank, start, end
        )

    @operation("anyone")
    def locate(self, job_id: int, owner: str | None = None) -> Location | None:
        """Tells where a job runs, or nothing while it waits. Only its owner may ask."""
        return reaching.locate(self._store, self.principal, self._store.jobs.get(job_id), owner)

    @operation("owner")
    def outputs(
        self, job_id: int, paths: Sequence[str], name: str, offset: int, attempt: int | None = None
    ) -> str:
        """Returns the next chunk, in base64, of what an uploaded job wrote under those paths.

        The caller gives each fetch a `name`, and reads it in order. It is a line of JSON that lists
        the files, and then each file. An empty chunk means that the host needs more time.
        """
        job = self._store.jobs.get(job_id)
        return reaching.outputs(self._store, self.principal, job, paths, name, offset, attempt)

    # Changing jobs

    @operation("anyone", once=True)
    def cancel(self, jobs: Selection) -> Changes:
        return changes.cancel(self._store, self.principal, jobs)

    def dependents(self, jobs: Selection) -> Dependents:
        """Tells what else a `cancel` would take, so that the pages can say so before they do it."""
        return changes.dependents(self._store, self.principal, jobs)

    @operation("anyone", once=True)
    def prune(self, jobs: Selection) -> Changes:
        """Stops jobs as `cancel` does, but they end as complete."""
        return changes.prune(self._store, self.principal, jobs)

    @operation("anyone", once=True)
    def retry(self, jobs: Selection, update: Update | None = None) -> Changes:
        return changes.retry(self._store, self.principal, jobs, update)

    @operation("anyone", once=True)
    def requeue(self, jobs: Selection) -> Changes:
        """Stops running jobs, and queues them again."""
        return changes.requeue(self._store, self.principal, jobs)

    @operation("anyone", once=True)
    def signal(self, jobs: Selection, name: str, to: Recipient | None = None) -> Changes:
        """Sends a signal, such as USR1, to running jobs."""
        return changes.signal(self._store, self.principal, jobs, name, to)

    @operation("anyone", once=True)
    def hold(self, jobs: Selection) -> Changes:
        return changes.hold(self._store, self.principal, jobs)

    @operation("anyone", once=True)
    def release(self, jobs: Selection) -> Changes:
        return changes.release(self._store, self.principal, jobs)

    @operation("anyone", once=True)
    def release_restored(self) -> Changes:
        """Releases all jobs that a restore has held, and that the caller may change."""
        return changes.release_restored(self._store, self.principal)

    @operation("anyone", once=True)
    def remove(self, jobs: Selection) -> Changes:
        """Removes ended jobs, with their logs, results and uploads."""
        return changes.remove(self._store, self.principal, jobs)

    @operation("anyone", once=True)
    def update(self, jobs: Selection, update: Update) -> Changes:
        return changes.update(self._store, self.principal, jobs, update)

    @operation("admin", once=True)
    def place(self, job_id: int, where: str, owner: str | None = None) -> changes.Placed:
        """Starts a queued job on that host or those cards, ahead of the queue."""
        return changes.place(self._store, self.principal, self.get(job_id), where, owner)
