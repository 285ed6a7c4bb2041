"""Does the work of `submit` and `ls` for vramq/commands/shortcut.py. Only that calls these."""

import os
import time
from typing import Any

from pydantic import BaseModel, validate_call

from vramq.broker import json_codec
from vramq.broker.errors import Error, InputError
from vramq.service import Service, wire
from vramq.service.operations import OPERATIONS
from vramq.views import listing, submissions


class _Body(BaseModel):
    user: str
    zone: str | None
    expires_at: float
    arguments: dict[str, Any]


def run(service: Service, command: str, text: bytes) -> object:
    body, principal = _Body.model_validate(json_codec.decode(text)), service.principal
    if body.zone != os.environ.get("TZ") or not (
        principal.is_verified or body.user == principal.name
    ):
        raise Error("The command would see another time zone or user name. Run it there.")
    if time.time() > body.expires_at:
        raise Error("The command has stopped waiting, and has done the work itself.")
    if command == "ls":
        return _describe_listing(service, **body.arguments)
    arguments = wire.unpacked(OPERATIONS["submit"], body.arguments.get("submit"))
    if len(arguments["requests"]) != 1:
        raise InputError("This route takes one job. Use /v1/operations/submit.")
    done = submissions.Submitted.of(arguments["requests"], service.submit(**arguments))
    return submissions.describe(service, done, bool(body.arguments.get("parsable")), follow=False)


_describe_listing = validate_call(config={"arbitrary_types_allowed": True})(listing.describe)
