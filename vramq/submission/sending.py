"""Sends a submission, all or none, and holds only a part of a large one in memory."""

import contextlib
import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from vramq.broker.errors import IN_DOUBT, Error, OutageError, in_doubt, patiently
from vramq.service import Service
from vramq.service.models import JobRequest, Submission

if TYPE_CHECKING:
    from vramq.submission.uploads import OnProgress

PART = 5000
"""A larger submission is staged in parts of so many jobs."""

_CHUNKS_AT_ONCE = 5
# A request is repeated for this long, which lets it outlast a restart of Redis or the API server.
_PATIENCE_S = 10


def parts_of(requests: Iterable[JobRequest]) -> Iterator[list[JobRequest]]:
    rest = iter(requests)
    while part := list(itertools.islice(rest, PART)):
        yield part


def with_uploads(
    service: Service, requests: Iterable[JobRequest], on_progress: "OnProgress" = lambda *_: None
) -> Iterator[JobRequest]:
    """Sends each folder that the jobs upload, once."""
    sent: dict[str, str] = {}
    for job in requests:
        if job.options.upload and not job.upload:
            from vramq.submission import uploads

            if job.spec.cwd not in sent:
                sent[job.spec.cwd] = uploads.send(service, job, on_progress)
            yield job._replace(upload=sent[job.spec.cwd])
        else:
            yield job


def submit(service: Service, requests: Iterable[JobRequest]) -> Submission:
    done = [*in_steps(service, requests)]
    receipts = [receipt for each in done for receipt in each.receipts]
    return Submission(receipts, any(each.awaits_host for each in done))


def in_steps(
    service: Service,
    requests: Iterable[JobRequest],
    on_sent: Callable[[Sequence[JobRequest]], object] = lambda _: None,
    on_upload: "OnProgress" = lambda *_: None,
) -> Iterator[Submission]:
    """Sends all jobs, and then yields their receipts as the store creates the jobs."""
    parts = parts_of(with_uploads(service, requests, on_upload))
    first, second = next(parts, []), next(parts, None)
    if second is None:
        # A single part rides on the commit.
        on_sent(first)
        yield service.submit(first)
        return
    request_id, chunks, awaits_host = secrets.token_hex(16), 0, False
    try:
        for part in itertools.chain([first, second], parts):
            staged = patiently(partial(service.stage, request_id, part, chunks), _PATIENCE_S)
            chunks, awaits_host = staged.chunks, awaits_host or staged.awaits_host
            on_sent(part)
        with in_doubt():
            patiently(partial(service.submit, [], request_id, chunks), _PATIENCE_S)
        # The scheduler now creates the staged jobs too, so they are queued even if we die.
        for done in range(0, chunks, _CHUNKS_AT_ONCE):
            number = min(_CHUNKS_AT_ONCE, chunks - done)
            try:
                receipts = patiently(partial(service.admit, request_id, done, number), _PATIENCE_S)
            except OutageError as error:
                raise OutageError(f"{error}{IN_DOUBT}") from None
            yield Submission(receipts, awaits_host)
    except BaseException:
        # This does nothing to a submission that has been committed.
        with contextlib.suppress(Error):
            service.discard(request_id)
        raise
