"""Turns changes of jobs into Celery task events, which Flower knows how to show.

The relay runs inside Flower, so it catches up when Flower starts, and costs nothing without it.
"""

import itertools
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from vramq.broker.errors import BrokerError
from vramq.broker.model.jobs import JobRecord
from vramq.broker.model.states import ACTIVE_STATES, FINAL_STATES, State
from vramq.broker.units import format_percent
from vramq.service import Service

log = logging.getLogger(__name__)

Event = dict[str, Any]
NO_WORKER = "vramq"
"""The worker's name in the events of a job that has no worker."""
NEVER_STARTED = "(never started)"
"""That name for a job that failed in the queue, since Flower sums failures over workers."""
PROGRESS = "progress"
"""This kind only updates a task's result. Passed to Flower, it would hide the Terminate button."""
MOST_JOBS = 10_000

_REPLAYED_PER_STATE = 1000
# This pause gathers a burst of changes into one batch.
_PAUSE_S = 0.2


class Relay:
    def __init__(self, service: Service, deliver: Callable[[list[Event]], None]) -> None:
        self._service = service
        self._deliver = deliver
        self._reported: OrderedDict[int, tuple[State, int]] = OrderedDict()
        self._clock = itertools.count(1)
        self._lock = threading.Lock()

    def run(self) -> None:
        was_connected = False
        while True:
            try:
                for ids in self._service.watch():
                    was_connected = True
                    self.relay(ids)
                    time.sleep(_PAUSE_S)
            except BrokerError as error:
                if was_connected:
                    log.warning("%s", error)
                was_connected = False
                time.sleep(_PAUSE_S)

    def relay(self, ids: list[int] | None) -> None:
        """Tells Flower what is new about these jobs, or about all."""
        with self._lock:
            self._relay(ids)

    def _relay(self, ids: list[int] | None) -> None:
        if ids is None or len(ids) > MOST_JOBS:
            ids, jobs = [], self._current()
        else:
            jobs = self._service.find(ids)
        events = [event for job in jobs for event in self._events(job)]
        events += self._withdrawn(set(ids).difference(job.id for job in jobs))
        if events:
            self._deliver(events)

    def _current(self) -> list[JobRecord]:
        """Returns the jobs worth showing after a gap, and those that Flower believes are live."""
        shown_live = [id for id, (state, _) in self._reported.items() if state not in FINAL_STATES]
        jobs = self._service.in_states(["queued", *FINAL_STATES], _REPLAYED_PER_STATE)
        jobs += self._service.in_states(ACTIVE_STATES) + self._service.find(shown_live)
        by_id = {job.id: job for job in jobs}
        return [by_id[id] for id in sorted(by_id)]

    def _withdrawn(self, ids: set[int]) -> Iterator[Event]:
        """Revokes jobs with no record, such as a warm process that was dropped before its start."""
        for id in ids.intersection(self._reported):
            del self._reported[id]
            times = {"timestamp": time.time(), "local_received": None, "clock": next(self._clock)}
            yield {"type": "task-revoked", "uuid": str(id), "hostname": NO_WORKER} | times

    def _events(self, job: JobRecord) -> Iterator[Event]:
        before = self._reported.pop(job.id, None)
        now = (job.state, len(job.attempts))
        self._reported[job.id] = now
        if len(self._reported) > MOST_JOBS:
            self._reported.popitem(last=False)
        if before == now and job.ended:
            return
        kinds = [_KINDS[job.state]]
        if before == now and job.state == "running":
            kinds = [PROGRESS]
        if job.current_attempt and (not before or before[0] == "queued"):
            # Flower's metrics count a worker's tasks by this event.
            kinds = list(dict.fromkeys(["received", *kinds]))
        went_back = before and before != now and (job.state == "queued" or before[1] != now[1])
        if before and before[0] != "queued" and (went_back or before[0] in FINAL_STATES):
            # Flower lets a task's state go back only by way of a retry.
            kinds.insert(0, "retried")
        fields = _fields(job)
        for kind in kinds:
            yield fields | {"type": f"task-{kind}", "clock": next(self._clock)}


_KINDS: dict[State, str] = {
    "queued": "sent",
    "starting": "received",
    "running": "started",
    "stopping": "started",
    "complete": "succeeded",
    "failed": "failed",
    "timed_out": "failed",
    "cancelled": "revoked",
}


def _fields(job: JobRecord) -> Event:
    info = job.info()
    attempt = job.current_attempt
    started_at = attempt.started_at if attempt else None
    progress = None if info.progress is None or not attempt else format_percent(info.progress)
    has_failed = _KINDS[job.state] == "failed"
    no_worker = NEVER_STARTED if has_failed else NO_WORKER
    # All viewers get the same text, so it cannot give a time in their own zones.
    reason = "until its --begin time" if job.begin_at and not job.held else info.reason
    # The reason of a job that someone ended begins with what they did.
    is_plain = (job.state == "running" and progress) or job.was_cancelled_by_user or info.pruned
    parts = None if is_plain else job.state, progress, info.progress_message if progress else None
    status = " ".join(filter(None, parts))
    return {
        "uuid": str(job.id),
        "name": job.name,
        "owner": job.owner,
        "owned_by": job.owned_by,
        "args": job.shape.request.describe() + (" (simulated)" if info.simulated else ""),
        "kwargs": f"owner {job.owner}, priority {job.priority}",
        "result": ": ".join(filter(None, (status, reason))),
        "exception": info.reason if has_failed else None,
        "retries": max(0, len(job.attempts) - 1),
        "hostname": attempt.members[0].queue if attempt else no_worker,
        "timestamp": job.finished_at / 1000 if job.finished_at else time.time(),
        # Without this, Flower would take the event for a sign of life from the worker.
        "local_received": None,
        "sent": job.submitted_at / 1000,
        # Flower sorts by this, so a job that waits needs one too.
        "received": (attempt.placed_at if attempt else job.submitted_at) / 1000,
        "started": started_at / 1000 if started_at else None,
        "runtime": (job.finished_at - started_at) / 1000
        if job.finished_at and started_at
        else None,
    }
