"""Submits any number of jobs, all or none, while it holds only a part of them in memory."""

import contextlib
import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from vramq.broker.errors import IN_DOUBT, Error, OutageError, patiently
from vramq.service import Service
from vramq.service.models import JobRequest, Submission

PART = 5000
"""A larger submission is sent in parts of so many jobs."""

_CHUNKS_AT_ONCE = 5
_PATIENCE_S = 10


def parts_of(requests: Iterable[JobRequest]) -> Iterator[list[JobRequest]]:
    rest = iter(requests)
    while part := list(itertools.islice(rest, PART)):
        yield part


def submit(
    service: Service,
    parts: Iterable[Sequence[JobRequest]],
    on_sent: Callable[[Sequence[JobRequest]], None],
) -> Iterator[Submission]:
    """Sends all parts, and then yields the receipts as the store creates the jobs."""
    request_id, chunks, awaits_host = secrets.token_hex(16), 0, False
    is_sent = False
    try:
        for part in parts:
            staged = patiently(partial(service.stage, request_id, part, chunks), _PATIENCE_S)
            chunks, awaits_host = staged.chunks, awaits_host or staged.awaits_host
            on_sent(part)
        is_sent = True
        patiently(partial(service.commit, request_id, chunks), _PATIENCE_S)
        # From here on the scheduler creates the jobs too, so they are queued even if we die.
        for done in range(0, chunks, _CHUNKS_AT_ONCE):
            number = min(_CHUNKS_AT_ONCE, chunks - done)
            receipts = patiently(partial(service.admit, request_id, done, number), _PATIENCE_S)
            yield Submission(receipts, awaits_host)
    except BaseException as error:
        # This does nothing to a submission that has been committed.
        with contextlib.suppress(Error):
            service.discard(request_id)
        if is_sent and isinstance(error, OutageError):
            raise OutageError(f"{error}{IN_DOUBT}") from None
        raise
