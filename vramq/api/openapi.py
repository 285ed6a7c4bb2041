"""Builds the OpenAPI schema from the operations' signatures and the declared job options."""

import functools
import inspect
from importlib import metadata
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from vramq.api import plain_jobs
from vramq.broker.job_info import JobInfo
from vramq.service import wire
from vramq.service.operations import OPERATIONS, Operation

Schema = dict[str, Any]

_JSON = "application/json"
_ERROR = {
    "type": "object",
    "properties": {"error": {"type": "string"}, "kind": {"type": "string"}},
    "required": ["error", "kind"],
}
_JOB_ID = {"name": "id", "in": "path", "required": True, "schema": {"type": "integer"}}
_WHO = {
    "anyone": "",
    "reader": " In shared mode, the job's owner and the admins may, and others by colleagues_see.",
    "owner": " In shared mode, only the job's owner and the admins may.",
    "admin": " In shared mode, only admins may.",
}


class _Generator(GenerateJsonSchema):
    """Describes named tuples as objects, which is how json_codec writes them."""

    def named_tuple_schema(self, schema: Any) -> Any:
        return self.kw_arguments_schema(schema["fields"], None)

    def arguments_schema(self, schema: Any) -> Any:
        # Older releases of pydantic describe a named tuple as the arguments of its class.
        return self.kw_arguments_schema(schema["arguments_schema"], None)

    def default_schema(self, schema: Any) -> Any:
        return self.generate_inner(schema["schema"])


@functools.cache
def schema() -> Schema:
    adapters: dict[object, TypeAdapter[Any]] = {"JobInfo": TypeAdapter(JobInfo)}
    for name, operation in OPERATIONS.items():
        adapters[name, "body"] = TypeAdapter(wire.arguments_model(operation))
        adapters[name, "answer"] = wire.answer_adapter(operation)
    found, components = TypeAdapter.json_schemas(
        [(key, "validation", adapter) for key, adapter in adapters.items()],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Generator,
    )
    schemas = {key: each for (key, _), each in found.items()}
    paths = _plain_routes(schemas["JobInfo"]) | {
        f"/v1/operations/{name}": {
            "post": _operation_route(operation, schemas[name, "body"], schemas[name, "answer"])
        }
        for name, operation in OPERATIONS.items()
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "vramq", "version": metadata.version("vramq")},
        "paths": paths,
        # On the Unix socket, the kernel names the caller and no token is needed.
        "security": [{"token": []}, {}],
        "components": {
            "schemas": components["$defs"],
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _plain_routes(job: Schema) -> Schema:
    integer, boolean = {"type": "integer"}, {"type": "boolean"}
    key = {"name": "Idempotency-Key", "in": "header", "schema": {"type": "string"}}
    follow = {"name": "follow", "in": "query", "schema": boolean}
    attempt = {"name": "attempt", "in": "query", "schema": integer}
    listing = _object(jobs={"type": "array", "items": job})
    ids = _object(ids={"type": "array", "items": integer})
    return {
        "/v1/openapi.json": {"get": _route("Returns this schema.", {"type": "object"})},
        "/v1/jobs": {
            "get": _route("Lists the jobs that `vramq ls` shows.", listing),
            "post": _route("Queues all of the jobs, or none.", ids, key, body=plain_jobs.schema()),
        },
        "/v1/jobs/{id}": {"get": _route("Describes a job as `show --json` does.", job, _JOB_ID)},
        "/v1/jobs/{id}/logs": {
            "get": _route(
                "Returns a job's output." + _WHO["reader"],
                {"type": "string"},
                *(_JOB_ID, follow, attempt),
                media="text/plain",
            )
        },
        "/v1/jobs/{id}/cancel": {"post": _route("Cancels a job." + _WHO["owner"], job, _JOB_ID)},
    }


def _operation_route(operation: Operation, body: Schema, answer: Schema) -> Schema:
    description = ((inspect.getdoc(operation.method) or "") + _WHO[operation.access]).strip()
    if not wire.streams(operation):
        return _route(description, answer, body=body) | {"operationId": operation.name}
    text = {"type": "string"}
    event = _object(item=answer, note=text, error=text, kind=text, end={"type": "boolean"})
    description += " Each line of the answer is one object. The last has `end` or `error`."
    route = _route(description, event, body=body, media="application/x-ndjson")
    return route | {"operationId": operation.name}


def _route(
    description: str,
    answer: Schema,
    *parameters: Schema,
    body: Schema | None = None,
    media: str = _JSON,
) -> Schema:
    route: Schema = {
        "description": description,
        "parameters": [*parameters],
        "responses": {
            "200": {"description": "Done.", "content": {media: {"schema": answer}}},
            "default": {"description": "Refused.", "content": {_JSON: {"schema": _ERROR}}},
        },
    }
    if body:
        route["requestBody"] = {"required": True, "content": {_JSON: {"schema": body}}}
    return route


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties}
