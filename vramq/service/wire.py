"""The form in which the arguments and answers of operations cross the API."""

import functools
import inspect
import json
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, TypeAdapter, create_model

from vramq.broker.config.options import OPTIONS, Options
from vramq.broker.errors import InputError
from vramq.broker.model.specs import GivenSpec
from vramq.service.models import LARGEST_SCRIPT, JobRequest, Update, WarmRequest
from vramq.service.operations import NOTE, Operation

_LARGEST_ENVIRONMENT = 1 << 20
_LARGEST_COMMAND = 1 << 20
_LARGEST_PARAMS = 128 << 10
_MOST_PARAMS = 1000


class BatchJob(NamedTuple):
    """A JobRequest whose shared parts are positions in the lists of its batch."""

    spec: GivenSpec
    options: int
    environment: int | None = None
    snapshot: int | None = None
    sources: int | None = None
    params: Mapping[str, str] | None = None
    origin: str = ""
    payloads: Sequence[int] = ()
    script: int | None = None
    upload: int | None = None


class Batch(NamedTuple):
    """The jobs of a submission. What they have in common, such as a snapshot, is sent once."""

    jobs: list[BatchJob]
    options: list[Options]
    texts: list[str]

    @classmethod
    def of(cls, requests: Sequence[JobRequest]) -> "Batch":
        options = {id(request.options): request.options for request in requests}
        positions = {key: position for position, key in enumerate(options)}
        texts: dict[str, int] = {}

        def position(text: str | None) -> int | None:
            return None if text is None else texts.setdefault(text, len(texts))

        jobs = [
            BatchJob(
                request.spec,
                positions[id(request.options)],
                position(request.environment),
                position(request.snapshot),
                position(request.sources),
                request.params,
                request.origin,
                [texts.setdefault(text, len(texts)) for text in request.payloads],
                position(request.script),
                position(request.upload),
            )
            for request in requests
        ]
        return cls(jobs, [*options.values()], [*texts])

    def requests(self) -> list[JobRequest]:
        """Returns the requests, after checking all that a client of vramq's would have checked."""
        options = [_checked_options(each) for each in self.options]

        def text(position: int | None) -> str | None:
            return None if position is None else self.texts[position]

        try:
            requests = [
                JobRequest(
                    job.spec,
                    options[job.options],
                    text(job.environment),
                    text(job.snapshot),
                    text(job.sources),
                    job.params,
                    job.origin,
                    tuple(self.texts[position] for position in job.payloads),
                    text(job.script),
                    text(job.upload),
                )
                for job in self.jobs
            ]
        except IndexError:
            raise InputError("A job names a position that the batch lacks. Correct it.") from None
        for request in requests:
            _check_spec(request.spec)
            _check_params(request)
            _check_payloads(request)
        for environment in {request.environment for request in requests}:
            _check_environment(environment)
        for script in {request.script for request in requests} - {None}:
            _check_script(script or "")
        return requests


@functools.cache
def arguments_model(operation: Operation) -> type[BaseModel]:
    """Returns the model of a request's body, which is made from the method's signature."""
    hints = typing.get_type_hints(operation.method)
    fields: dict[str, Any] = {
        name: (
            Batch if hints[name] == Sequence[JobRequest] else hints[name],
            ... if parameter.default is parameter.empty else parameter.default,
        )
        for name, parameter in inspect.signature(operation.method).parameters.items()
        if name not in ("self", NOTE)
    }
    title = operation.name.title().replace("_", "") + "Arguments"
    return create_model(title, __config__=ConfigDict(extra="forbid", allow_inf_nan=False), **fields)


def streams(operation: Operation) -> bool:
    return typing.get_origin(_return_type(operation)) is Iterator


@functools.cache
def answer_adapter(operation: Operation) -> TypeAdapter[Any]:
    """Returns the adapter of the answer, or of each item if the operation streams."""
    answer = _return_type(operation)
    return TypeAdapter(typing.get_args(answer)[0] if streams(operation) else answer)


def packed(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: Batch.of(value) if name == "requests" else value for name, value in arguments.items()
    }


def unpacked(operation: Operation, body: object) -> dict[str, Any]:
    """Returns the arguments that a request's body holds. Raises pydantic's error, or InputError."""
    arguments = dict(arguments_model(operation).model_validate(body))
    for name, value in arguments.items():
        if isinstance(value, Batch):
            arguments[name] = value.requests()
        elif isinstance(value, WarmRequest):
            arguments[name] = value._replace(job=_check_warm(Batch.of([value.job]).requests()[0]))
        elif isinstance(value, Update):
            arguments[name] = value._replace(options=_checked_options(value.options))
    return arguments


@functools.cache
def _return_type(operation: Operation) -> Any:
    return typing.get_type_hints(operation.method)["return"]


def _checked_options(options: Options) -> Options:
    """Parses the options again, from the text in which a user would type them."""
    units = {"SIZE": "{}M", "DURATION": "{:f}s"}
    given = {}
    for name, option in OPTIONS.items():
        value = getattr(options, name)
        has_unit = option.metavar in units and isinstance(value, int | float)
        given[name] = units[option.metavar or ""].format(value) if has_unit else value
    return Options.parse(given, is_local=False)


def _check_spec(spec: GivenSpec) -> None:
    if not spec.command or spec.prepare == [] or not 0 <= spec.umask <= 0o777:
        raise InputError("A job has an empty command or a wrong umask. Correct it.")
    if sum(map(len, spec.command)) + len(spec.command) > _LARGEST_COMMAND:
        raise InputError("The command is over 1 MiB. Put the data in a file.")
    if spec.launcher and len(spec.launcher.dumps()) > _LARGEST_PARAMS:
        raise InputError("A job's launcher has over 128 KiB of settings. Give it fewer.")


def _check_params(request: JobRequest) -> None:
    params = request.params
    if params is not None and not request.options.group:
        raise InputError("A job with parameters is part of a sweep. Give it a group.")
    # Parameters are read with the job's record, so everyone's listings pay for their size.
    size = sum(len(name) + len(value) for name, value in (params or {}).items())
    if len(params or {}) > _MOST_PARAMS or size > _LARGEST_PARAMS:
        raise InputError("A job has over 1,000 parameters, or 128 KiB of them. Put them in a file.")


def _check_payloads(request: JobRequest) -> None:
    is_pickled = request.spec.call and request.spec.call.pickled
    if len(request.payloads) != (2 if is_pickled else 0):
        raise InputError("A pickled call has two payloads, and no other job has any. Correct it.")


def _check_warm(job: JobRequest) -> JobRequest:
    if job.payloads or job.script or job.upload or job.spec.launcher:
        raise InputError("Warm calls have no payloads, script or launcher. Leave those out.")
    plain = Options(preemptible=job.options.preemptible)
    for name, option in OPTIONS.items():
        if not option.warm and getattr(job.options, name) != getattr(plain, name):
            raise InputError(f"Warm calls do not take `{name}`. Remove it.")
    return job


def _check_environment(text: str | None) -> None:
    try:
        variables = json.loads(text or "{}") if len(text or "") <= _LARGEST_ENVIRONMENT else None
    except (ValueError, RecursionError):
        variables = None
    if not isinstance(variables, dict) or not all(isinstance(v, str) for v in variables.values()):
        raise InputError("An environment must be a JSON object of strings, of at most 1 MiB.")


def _check_script(text: str) -> None:
    # JSON takes up to six characters for a byte.
    if not text.startswith('"') or len(text) > 6 * LARGEST_SCRIPT:
        raise InputError("A script must be a JSON string, of at most 4 MiB.")
