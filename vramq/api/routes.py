"""The routes: a few plain ones for scripts, and one for each operation of the service."""

import hashlib
from collections.abc import Iterator
from typing import Any

from tornado import web

from vramq.api import openapi, plain_jobs
from vramq.api.callers import LARGEST_SUBMISSION, Callers
from vramq.api.handler import Handler, describe
from vramq.broker.config.validation import whole_number, yes_or_no
from vramq.broker.errors import Error, InputError
from vramq.broker.transport import json_codec
from vramq.service import Service, wire
from vramq.service.models import JobFilter, Selection
from vramq.service.operations import NOTE, OPERATIONS, Operation
from vramq.views import details

_ID = "([0-9]{1,15})"


def routes(callers: Callers) -> list[Any]:
    shared = {"callers": callers}
    return [
        ("/v1/openapi.json", Schema, shared),
        ("/v1/jobs", Jobs, shared),
        (f"/v1/jobs/{_ID}", Job, shared),
        (f"/v1/jobs/{_ID}/logs", Logs, shared),
        (f"/v1/jobs/{_ID}/cancel", Cancel, shared),
        *(
            (f"/v1/operations/{name}", OperationRoute, shared | {"operation": operation})
            for name, operation in OPERATIONS.items()
        ),
        (".*", Unknown, shared),
    ]


@web.stream_request_body
class Route(Handler):
    """The decorator makes tornado call `prepare` before it reads the body."""


class Unknown(Route):
    async def prepare(self) -> None:
        await super().prepare()
        raise web.HTTPError(404)


class Schema(Route):
    async def get(self) -> None:
        await self.answer(lambda _: openapi.schema())


class Jobs(Route):
    async def get(self) -> None:
        def listing(service: Service) -> object:
            jobs = service.list_jobs(JobFilter(recent_only=True)).jobs
            return {"jobs": [job.info() for job in jobs]}

        await self.answer(listing)

    async def post(self) -> None:
        key, body = self.request.headers.get("Idempotency-Key"), self.body

        def submit(service: Service) -> object:
            requests = plain_jobs.requests(json_codec.decode(body), service.principal)
            request_id = key and f"{key} {hashlib.sha256(body).hexdigest()}"
            receipts = service.submit(requests, request_id or None).receipts
            return {"ids": [receipt.id for receipt in receipts]}

        await self.answer(submit)


class Job(Route):
    async def get(self, job_id: str) -> None:
        await self.answer(lambda service: details.describe(service.details(int(job_id))).json)


class Logs(Route):
    query_names = frozenset({"follow", "attempt"})

    async def get(self, job_id: str) -> None:
        follow = yes_or_no(self.get_query_argument("follow", "no"))
        given = self.get_query_argument("attempt", None)
        attempt = None if given is None else whole_number(1, 10**9)(given)

        def read(service: Service) -> Iterator[bytes]:
            parts = service.log_parts(int(job_id), follow, attempt)
            if attempt and attempt > len(service.get(int(job_id)).attempts):
                raise InputError(f"Job {job_id} has no attempt {attempt}. Give a lower one.")
            self.set_header("Content-Type", "text/plain; charset=utf-8")
            return (part.text.encode(errors="surrogateescape") for part in parts)

        await self.stream(read)


class Cancel(Route):
    async def post(self, job_id: str) -> None:
        def cancel(service: Service) -> object:
            service.cancel(Selection([job_id]))
            return service.get(int(job_id)).info()

        await self.answer(cancel)


class OperationRoute(Route):
    keep_alive = b"{}\n"

    def initialize(self, callers: Callers, operation: Operation) -> None:  # type: ignore[override]
        super().initialize(callers)
        self._operation = operation
        self.is_warm, self.waits = operation.is_warm, operation.waits
        if operation.is_large:
            self.largest_request = LARGEST_SUBMISSION

    async def post(self) -> None:
        if wire.streams(self._operation):
            self.set_header("Content-Type", "application/x-ndjson")
            await self.stream(lambda service: self._events(self._perform(service)))
        else:
            await self.answer(self._perform)

    def _perform(self, service: Service) -> Any:
        arguments = wire.unpacked(self._operation, json_codec.decode(self.body or b"{}"))
        if self._operation.takes_note:
            arguments[NOTE] = lambda text: self.send(_line({NOTE: text}))
        return service.perform(self._operation, **arguments)

    def _events(self, items: Iterator[Any]) -> Iterator[bytes]:
        try:
            for item in items:
                yield _line({"item": item})
        except (Error, TimeoutError) as error:
            yield _line(describe(error)[1])
        else:
            yield _line({"end": True})


def _line(event: object) -> bytes:
    return json_codec.encode(event) + b"\n"
