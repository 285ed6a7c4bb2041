"""Makes what `submit` prints."""

import shlex
from array import array
from collections.abc import Iterator, Sequence
from datetime import datetime

from vramq.broker.model.specs import Request
from vramq.broker.text import count, id_ranges
from vramq.service import Service
from vramq.service.models import JobRequest, Submission
from vramq.views.why import estimated_start

NO_HOST_ONLINE = "No host that could run it is online. It waits for one: see `vramq workers`."

_SHORTEST_WAIT_TOLD_S = 10
_MOST_DEADLINES = 5000

Line = tuple[str, bool]
"""A text, and whether it goes to stderr."""


class Submitted:
    """What was submitted, in little memory. Jobs and receipts are added in their order."""

    def __init__(self, first: JobRequest) -> None:
        self.first = first
        self.ids, self.new_ids = array("q"), array("q")
        self.is_one_group = self.is_one_request = True
        self.awaits_host = False
        self.dated: list[int] = []
        """The positions of the first jobs that have a deadline."""
        self._size = 0

    def add_jobs(self, jobs: Sequence[JobRequest]) -> None:
        request = Request.from_options(self.first.options)
        for options in {id(job.options): job.options for job in jobs}.values():
            self.is_one_group &= options.group == self.first.options.group
            self.is_one_request = self.is_one_request and Request.from_options(options) == request
        dated = (n for n, job in enumerate(jobs, self._size) if job.options.deadline is not None)
        self.dated = [*self.dated, *dated][:_MOST_DEADLINES]
        self._size += len(jobs)

    def add_receipts(self, submission: Submission) -> None:
        self.ids.extend(receipt.id for receipt in submission.receipts)
        self.new_ids.extend(receipt.id for receipt in submission.receipts if not receipt.known)
        self.awaits_host |= submission.awaits_host

    def after_interruption(self, size: int) -> str:
        if self._size < size:
            return "Nothing was queued."
        group = shlex.quote(self.first.options.group or "")
        return (
            "All the jobs were sent, and may be queued even so. Once `vramq ls` lists them all, "
            f"this cancels them: vramq cancel --group {group}"
        )


def describe(service: Service, done: Submitted, parsable: bool, follow: bool) -> list[Line]:
    ids = done.ids
    lines = [(NO_HOST_ONLINE, True)] if done.awaits_host else []
    lines.append(
        ("\n".join(map(str, ids)), False) if parsable else (_message(service, done, follow), follow)
    )
    if done.dated:
        lines += [
            (text, True) for text in _deadline_warnings(service, [ids[n] for n in done.dated])
        ]
    wait = None if parsable else service.expected_start(ids[0])
    if wait and wait.until >= wait.now + _SHORTEST_WAIT_TOLD_S:
        start = estimated_start(wait.until, wait.now)
        lines.append((start if len(ids) == 1 else f"Job {ids[0]}: {start}", True))
    return lines


def _message(service: Service, done: Submitted, follow: bool) -> str:
    first_id, new = done.ids[0], done.new_ids
    request = _describe_request(service, done) if done.is_one_request else ""
    if done.first.params is None:
        hint = "" if follow else f" Follow it: vramq logs -f {first_id}"
        if not new:
            return f"Job {first_id} already has that key, so nothing was queued.{hint}"
        return f"Job {first_id} queued{request}.{hint}"
    text = f"{count(len(new), 'job')} queued"
    if new:
        text += f": {id_ranges(new)}"
    text += f"{request}."
    if len(new) < len(done.ids):
        text += f" {len(done.ids) - len(new):,} already had their keys."
    if done.is_one_group:
        text += f" To follow: vramq wait --group {shlex.quote(done.first.options.group or '')}"
    return text


def _describe_request(service: Service, done: Submitted) -> str:
    request, begin = Request.from_options(done.first.options), done.first.options.begin
    if request.gpus and done.first.options.vram is None:
        # The queue's default_vram may have given it a size.
        request = next((job.shape.request for job in service.find([done.ids[0]])), request)
    if not begin:
        return f" ({request.describe()})"
    now = datetime.now().astimezone()
    start = begin if isinstance(begin, datetime) else now + begin
    passed = ", which has passed" if start < now else ""
    return f" ({request.describe()}, from {start.astimezone():%Y-%m-%d %H:%M:%S}{passed})"


def _deadline_warnings(service: Service, ids: list[int]) -> Iterator[str]:
    jobs = service.find(ids)
    late = [job.id for job in jobs if job.deadline and job.deadline <= job.submitted_at]
    if late:
        yield f"Warning: the deadline of job {id_ranges(late)} has passed, so it cannot be met."
    risky = {job.id for job in service.at_risk(ids)}.difference(late)
    if risky:
        yield (
            f"Warning: job {id_ranges(risky)} is not expected to meet its deadline, and would then "
            f"be stopped. See `vramq why {min(risky)}`, or give it more time or priority."
        )
