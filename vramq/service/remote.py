"""The service as a client sees it through the HTTP API."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from vramq.broker.config.settings import Settings
from vramq.broker.errors import in_doubt, patiently
from vramq.broker.transport.api_connection import ApiConnection
from vramq.service import Service, wire
from vramq.service.models import JobRequest, Principal, Submission
from vramq.service.operations import NOTE, Operation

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
        answer = self._api.call(operation.name, wire.packed(arguments), once=operation.once)
        return wire.answer_adapter(operation).validate_python(answer)

    def submit(
        self, requests: Sequence[JobRequest], request_id: str | None = None, chunks: int = 0
    ) -> Submission:
        """Repeats a submission whose answer is lost, as the store does with Redis."""
        send, request_id = super().submit, request_id or secrets.token_hex(16)
        # This comes first, so that an outage is reported while nothing can have been queued.
        self.now()
        with in_doubt():
            return patiently(lambda: send(requests, request_id, chunks), _PATIENCE_S)

    def _items(
        self, operation: Operation, arguments: Mapping[str, Any], note: Callable[[str], None] | None
    ) -> Iterator[Any]:
        for event in self._api.stream(operation.name, arguments):
            if "item" in event:
                yield wire.answer_adapter(operation).validate_python(event["item"])
            elif note:
                note(event[NOTE])
