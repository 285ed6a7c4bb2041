"""The body of `POST /v1/jobs`: commands and options as people write them.

The server runs under another account than the caller's, so it looks at no file that a job names.
"""

from typing import Any

from vramq.broker.config.options import OPTIONS, SWEEP_OPTIONS, Options
from vramq.broker.errors import InputError
from vramq.broker.host import accounts
from vramq.service.models import JobRequest, Principal
from vramq.submission.job_requests import RequestBuilder

_OF_THE_CLIENT = {"snapshot", "upload", *SWEEP_OPTIONS}
"""These options read the caller's files, or expand on the caller's machine."""
_UMASK = 0o022
_EXAMPLE = '{"jobs": [{"command": ["true"], "cwd": "/tmp", "vram": "1G"}]}'


def requests(body: object, principal: Principal) -> list[JobRequest]:
    jobs = body.get("jobs") if isinstance(body, dict) and len(body) == 1 else None
    if not isinstance(jobs, list) or not all(isinstance(job, dict) for job in jobs):
        raise InputError(f"The request must hold only a list of jobs, as in {_EXAMPLE}.")
    builder = RequestBuilder(is_local=False)
    found = []
    for position, job in enumerate(jobs):
        try:
            found.append(_request(builder, dict(job), principal, f"jobs[{position}]"))
        except InputError as error:
            raise InputError(f"jobs[{position}]: {error}") from None
    return found


def schema() -> dict[str, Any]:
    def of_option(name: str) -> dict[str, Any]:
        option = OPTIONS[name]
        types = ["string", "number"] if option.metavar else ["boolean"]
        if option.repeats:
            types += ["array", "object"] if option.metavar == "K=V" else ["array"]
        return {"type": types, "description": option.help}

    command = {"type": ["array", "string"], "items": {"type": "string"}}
    options = {name: of_option(name) for name in OPTIONS if name not in _OF_THE_CLIENT}
    options["cwd"]["description"] = "Run it in this folder. The default is its owner's home."
    job = {
        "type": "object",
        "properties": {"command": command} | options,
        "required": ["command"],
        "additionalProperties": False,
    }
    jobs = {"type": "array", "items": job}
    return {"type": "object", "properties": {"jobs": jobs}, "required": ["jobs"]}


def _request(
    builder: RequestBuilder, given: dict[str, Any], principal: Principal, origin: str
) -> JobRequest:
    if refused := sorted(name for name in _OF_THE_CLIENT if given.pop(name, None)):
        raise InputError(f"this route does not take `{refused[0]}`. Use `submit` or vramq.Client.")
    command = given.pop("command", None)
    owner = accounts.find(str(given.get("owner") or principal.name))
    # The server's own folder, environment and limits must not become the job's.
    given |= {"cwd": given.get("cwd") or (owner.pw_dir if owner else "/"), "no_env": True}
    request = builder.command(command, Options.parse(given, is_local=False), origin)
    return request._replace(spec=request.spec.model_copy(update={"umask": _UMASK, "limits": None}))
