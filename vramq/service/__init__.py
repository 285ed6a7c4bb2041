"""The only path from the commands, the Python client and the web pages to the store.

The service applies the rules that every caller must follow, such as who may change a job. It
takes and returns the values in models.py, and prints nothing.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from vramq.broker.hosts import Host
from vramq.broker.jobs import JobRecord, Member, State
from vramq.broker.settings import Settings
from vramq.broker.store import Store, open_store
from vramq.service import cluster, control, logs, queries, selection, submission, waits
from vramq.service.models import (
    Changes,
    ClusterStatus,
    Forecast,
    JobDetails,
    JobFilter,
    JobRequest,
    Listing,
    Metrics,
    Overview,
    Principal,
    Selection,
    SetupWarnings,
    Submission,
    WaitReport,
)
from vramq.service.usage import Since, Usage, report_usage
from vramq.service.waits import DeadlockWatch, Warn
from vramq.service.warm_calls import WarmCalls


class Service:
    """The operations on jobs and hosts. A service connects on first use; threads may share it."""

    def __init__(self, store: Store, principal: Principal) -> None:
        self.principal = principal
        self.url = store.connection.url
        self._store = store
        self._deadlocks = DeadlockWatch(store, principal.member_token)
        self.warm_calls = WarmCalls(store, principal, self._deadlocks)

    @classmethod
    def connect(cls, settings: Settings, principal: Principal | None = None) -> "Service":
        return cls(open_store(settings), principal or Principal.current())

    def close(self) -> None:
        self._store.close()

    # Submitting jobs

    def submit(self, requests: Sequence[JobRequest]) -> Submission:
        """Queues all of the jobs, or none."""
        return submission.submit(self._store, self.principal, requests)

    def preview(self, requests: Sequence[JobRequest]) -> Forecast:
        """Checks the jobs, queues nothing, and tells what would become of the first."""
        jobs, _ = submission.prepare(self._store, self.principal, requests)
        return queries.preview(self._store, jobs[0])

    # Reading jobs

    def get(self, job_id: int) -> JobRecord:
        return self._store.jobs.get(job_id)

    def find(self, ids: Sequence[int]) -> list[JobRecord]:
        """Returns those of the jobs that exist."""
        return self._store.jobs.find(ids)

    def states(self, ids: Sequence[int]) -> list[State | None]:
        return self._store.jobs.states(ids)

    def select(self, jobs: Selection) -> list[JobRecord]:
        """Returns all of the jobs, or raises InputError."""
        return selection.select(self._store, self.principal, jobs)

    def in_states(self, states: Iterable[State], limit: int | None = None) -> list[JobRecord]:
        """For each state, returns up to `limit` of the oldest live jobs, or of the last to end."""
        return self.find(self._store.jobs.in_states(states, limit))

    def list_jobs(self, wanted: JobFilter) -> Listing:
        return queries.list_jobs(self._store, self.principal, wanted)

    def details(self, job_id: int) -> JobDetails:
        return queries.details(self._store, self.get(job_id))

    def explain(self, job_id: int) -> WaitReport:
        return queries.explain(self._store, self.get(job_id))

    def at_risk(self, ids: Sequence[int] | None = None) -> list[JobRecord]:
        """Returns those of the jobs, or of all jobs, that are expected to miss their deadlines."""
        jobs = self.find(self._store.jobs.with_deadline() if ids is None else ids)
        return queries.at_risk(self._store, jobs)

    def result(self, job_id: int) -> Any:
        """Returns what a completed call returned, or None for a command."""
        return self._store.jobs.result(job_id)

    def results(self, group: str, owner: str | None = None) -> list[JobRecord]:
        return queries.with_parameters(self._store, self.select(Selection((), group, owner)))

    def usage(self, since: Since) -> dict[str, Usage]:
        return report_usage(self._store, since)

    # Following jobs

    def wait(
        self, ids: Iterable[int], timeout_s: float | None = None, warn: Warn | None = None
    ) -> Iterator[JobRecord]:
        """Yields each job once, as it ends. `warn` is told of an outage or a deadlock."""
        return waits.until_ended(self._store, self._deadlocks, ids, timeout_s, warn)

    def watch(self) -> Iterator[list[int] | None]:
        """Yields the ids of changed jobs. None, which comes first, stands for all jobs."""
        return waits.watch(self._store)

    def logs(
        self, job_id: int, *, follow: bool = False, attempt: int | None = None, note: Warn
    ) -> Iterator[bytes]:
        """Yields the output of one attempt, or of each. `note` gets vramq's own remarks."""
        reader = logs.LogReader(self._store, self._deadlocks, self.get(job_id), note)
        return reader.read(follow=follow, attempt=attempt)

    def end_of_log(self, job_id: int, member: Member, size: int) -> bytes:
        chunk = self._store.logs.fetch(member, -size)
        return chunk.data if chunk else self._store.logs.tail(job_id, member)

    # Changing jobs

    def cancel(self, jobs: Selection) -> Changes:
        return control.cancel(self._store, self.principal, jobs)

    def retry(self, jobs: Selection) -> Changes:
        return control.retry(self._store, self.principal, jobs)

    def hold(self, jobs: Selection) -> Changes:
        return control.hold(self._store, self.principal, jobs)

    def release(self, jobs: Selection) -> Changes:
        return control.release(self._store, self.principal, jobs)

    def update(self, jobs: Selection, priority: int) -> Changes:
        return control.update(self._store, self.principal, jobs, priority)

    def place(self, job_id: int, where: str, owner: str | None = None) -> control.Placed:
        return control.place(self._store, self.principal, self.get(job_id), where, owner)

    # The cluster

    def now(self) -> int:
        return self._store.connection.now()

    def store_id(self) -> str:
        return self._store.connection.uuid

    def hosts(self) -> list[Host]:
        return self._store.hosts.all()

    def status(self) -> ClusterStatus:
        return cluster.status(self._store, self.hosts())

    def overview(self) -> Overview:
        return cluster.overview(self._store)

    def metrics(self) -> Metrics:
        return cluster.metrics(self._store)

    def setup_warnings(self) -> SetupWarnings:
        return cluster.setup_warnings(self._store)

    def check_redis(self) -> str:
        """Raises BrokerError unless Redis allows all that vramq needs. Returns its version."""
        return cluster.check_redis(self._store)

    def drain(self, where: str, reason: str | None) -> cluster.Target:
        return cluster.drain(self._store, self.principal, where, reason)

    def resume(self, where: str) -> cluster.Target:
        return cluster.resume(self._store, where)

    def give_up(self, host: str) -> int:
        """Counts the jobs of a silent host as lost, and returns their number."""
        return cluster.give_up(self._store, host)
