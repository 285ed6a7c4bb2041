"""The progress bars that `wait` draws while it waits."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from vramq.broker.errors import BrokerError
from vramq.broker.model.jobs import JobRecord
from vramq.broker.model.states import FINAL_STATES, State, tally
from vramq.broker.text import printable
from vramq.broker.units import format_duration
from vramq.commands import styled
from vramq.service import Service
from vramq.views import job_views

HEADERS = ("ID", "NAME", "STATE", "WHERE", "TIME", "PROGRESS", "ETA", "NOTE")
_REFRESH_S = 0.5
_JOB_BAR, _WHOLE_BAR = 10, 20
_ROUNDING_ERROR = 1e-9


def row(job: JobRecord, now: int) -> list[object]:
    info = job.info()
    seconds = job_views.run_time(job, now)
    attempt = job.current_attempt
    fraction = job.progress if attempt else None
    if job.state == "complete":
        fraction = 1
    return [
        job.id,
        job.name,
        job.state,
        job_views.where(*attempt.members) if attempt else None,
        None if seconds is None else format_duration(round(seconds)),
        None if fraction is None else styled.progress_bar(fraction, _JOB_BAR),
        job_views.eta(job, now),
        info.reason or info.progress_message or "",
    ]


@contextlib.contextmanager
def watched(service: Service, jobs: Sequence[JobRecord]) -> Iterator[None]:
    console = styled.console(stderr=True)
    done = threading.Event()
    display = _ProgressDisplay(service, jobs, console)

    def refresh() -> None:
        finished = False
        cost_s = 0.0
        while not finished:
            finished = done.wait(max(_REFRESH_S, 3 * cost_s))
            started = time.monotonic()
            with contextlib.suppress(BrokerError):
                view.update(display.draw(), refresh=True)
            cost_s = time.monotonic() - started

    with Live(display.draw(), console=console, auto_refresh=False) as view:
        refresher = threading.Thread(target=refresh, daemon=True)
        refresher.start()
        try:
            yield
        finally:
            done.set()
            refresher.join()


class _ProgressDisplay:
    """Draws a bar for each job and an overall bar. A sweep gets only the overall bar."""

    def __init__(self, service: Service, jobs: Sequence[JobRecord], console: Console) -> None:
        self._service, self._console = service, console
        self._ids = [job.id for job in jobs]
        groups = {job.group if job.params is not None else None for job in jobs}
        self._sweep = groups.pop() if len(groups) == 1 and len(jobs) > 1 else None
        self._first: tuple[float, float] | None = None
        """The time at which a job was first seen running, and how many jobs had ended by then."""
        self._head_starts: dict[int, float] = {}
        """The progress that each job had before it was watched, or when it resumed."""

    def draw(self) -> RenderableType:
        states = dict(zip(self._ids, self._service.states(self._ids), strict=True))
        summary = self._summary(states) if len(states) > 1 else ""
        if self._sweep:
            return Text(f"{printable(self._sweep, 20)} {summary}", no_wrap=True)
        order = {"running": 0, "stopping": 0, "starting": 0, "queued": 1}
        busiest = sorted(self._ids, key=lambda id: order.get(states[id] or "", 2))
        shown = self._service.find(sorted(busiest[: max(1, self._console.height - 4)]))
        now = self._service.now()
        caption = "\n".join(filter(None, [summary, job_views.caption(shown)]))
        return styled.table(HEADERS, [row(j, now) for j in shown], caption, self._console.width)

    def _summary(self, states: dict[int, State | None]) -> str:
        """Returns the overall bar. A running job counts by the progress that it has reported."""
        running = self._service.find([id for id in states if states[id] == "running"])
        counts = Counter(state for state in states.values() if state)
        ended = sum(counts[state] for state in FINAL_STATES)
        done = ended + sum(job.progress or 0 for job in running)
        for job in running:
            if job.progress is not None:
                resumed_at = job.first_progress if self._first else None
                self._head_starts.setdefault(
                    job.id, job.progress if resumed_at is None else resumed_at
                )
        if running and not self._first:
            self._first = time.monotonic(), ended
        since, ended_before = self._first or (0, ended)
        gained = done - ended_before - sum(self._head_starts.values())
        eta = ""
        if gained > _ROUNDING_ERROR and done < len(states):
            pace = gained / max(time.monotonic() - since, _REFRESH_S)
            eta = f" ETA {format_duration(round((len(states) - done) / pace))}"
        bar = styled.progress_bar(min(1, done / len(states)), _WHOLE_BAR)
        return f"{bar}{eta}  {tally(counts)}"
