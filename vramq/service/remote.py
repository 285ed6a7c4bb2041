"""The service as a client sees it through the HTTP API."""

import math
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from vramq.broker.api_connection import ApiConnection
from vramq.broker.errors import IN_DOUBT, OutageError, RefusalError, patiently
from vramq.broker.jobs import JobRecord
from vramq.broker.settings import Settings
from vramq.service import Service, waits, wire
from vramq.service.models import JobRequest, Principal, Submission
from vramq.service.operations import NOTE, Operation
from vramq.service.waits import Warn

_RETRY_S = 0.5
# A submission is repeated for this long, which lets it outlast a restart of the API server.
_PATIENCE_S = 10


class RemoteService(Service):
    """Sends each operation to the API server, which decides who the caller is."""

    def __init__(self, url: str, settings: Settings) -> None:
        self.url = url
        self.principal = Principal.current()
        self._pulse = lambda: None
        self._api = ApiConnection(
            url,
            token=settings.api_token,
            certificate=settings.api_ca,
            member_token=self.principal.member_token,
        )

    def close(self) -> None:
        self._api.close()

    def perform(self, operation: Operation, *args: Any, **kwargs: Any) -> Any:
        arguments = operation.arguments(*args, **kwargs)
        note = arguments.pop(NOTE, None)
        if wire.streams(operation):
            return self._items(operation, arguments, note)
        answer = self._api.call(operation.name, wire.packed(arguments))
        return wire.answer_adapter(operation).validate_python(answer)

    def submit(self, requests: Sequence[JobRequest], request_id: str | None = None) -> Submission:
        send, request_id = super().submit, request_id or secrets.token_hex(16)
        # This comes first, so that an outage is reported while nothing can have been queued.
        self.now()
        try:
            return patiently(lambda: send(requests, request_id), _PATIENCE_S)
        except OutageError as error:
            if isinstance(error, RefusalError):
                raise
            raise OutageError(f"{str(error).removesuffix(IN_DOUBT)}{IN_DOUBT}") from None

    def wait(
        self, ids: Iterable[int], timeout_s: float | None = None, warn: Warn | None = None
    ) -> Iterator[JobRecord]:
        deadline = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        pending = set(ids)
        note = warn or (waits.warn_in_python if self.principal.member_token else None)
        has_warned = False
        while pending:
            left_s = max(0, round(deadline - time.monotonic(), 2))
            try:
                for job in self.ends(sorted(pending), None if left_s == math.inf else left_s, note):
                    pending.remove(job.id)
                    yield job
            except OutageError as error:
                if not left_s:
                    raise waits.timed_out(pending, timeout_s) from None
                if warn and not has_warned:
                    warn(f"{error} Still waiting.")
                has_warned = True
                time.sleep(min(left_s, _RETRY_S))

    def _items(
        self, operation: Operation, arguments: Mapping[str, Any], note: Callable[[str], None] | None
    ) -> Iterator[Any]:
        for event in self._api.stream(operation.name, arguments):
            if "item" in event:
                yield wire.answer_adapter(operation).validate_python(event["item"])
            elif note:
                note(event[NOTE])
