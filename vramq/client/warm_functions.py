"""Tells a warm function from a plain one, and builds the request for its processes."""

import ast
import contextlib
import functools
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from vramq.broker.errors import InputError
from vramq.broker.options import OPTIONS, Options
from vramq.broker.units import parse_duration
from vramq.client.job_requests import RequestBuilder
from vramq.service.models import WarmRequest

_DEFAULTS = {"idle": "60s", "grace": "10m"}


def is_warm(function: object) -> bool:
    """Checks for @vramq.warm. A named function is not imported, as it may need job-only modules."""
    if not isinstance(function, str):
        return hasattr(function, "vramq_setup")
    module, _, name = function.partition(":")
    if module in sys.modules:
        return hasattr(getattr(sys.modules[module], name, None), "vramq_setup")
    spec = None
    for part in module.split("."):
        folders = [*(spec.submodule_search_locations or [])] if spec else None
        spec = PathFinder.find_spec(part, folders)
        if not spec:
            return False
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        path = (spec.origin or "") if spec else ""
        return path.endswith(".py") and name in _warm_names(path, os.stat(path).st_mtime_ns)
    return False


@functools.lru_cache(maxsize=64)
def _warm_names(path: str, _modified: int) -> set[str]:
    return {
        node.name
        for node in ast.parse(Path(path).read_bytes()).body
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        and any(re.match(r"(\w+\.)?warm\(setup=", ast.unparse(d)) for d in node.decorator_list)
    }


def request(function: Any, given: Mapping[str, Any]) -> tuple[WarmRequest, float | None]:
    """Returns the request for the function's processes, and the calls' `queue_timeout`."""
    chosen = _DEFAULTS | {name: value for name, value in given.items() if value is not None}
    idle, timeout = chosen.pop("idle"), chosen.pop("queue_timeout", None)
    options = Options.parse(chosen)
    if refused := sorted(name for name in chosen if not OPTIONS[name].warm):
        raise InputError(f"Warm calls do not take `{refused[0]}`. Remove it.")
    # The time limit is for each call, and not for the process that serves them.
    job = RequestBuilder().call(function, (), {}, replace(options, time=None, preemptible=True))
    timeout_s = None if timeout is None else _seconds("queue_timeout", timeout)
    return WarmRequest(job, _seconds("idle", idle), options.time), timeout_s


def _seconds(name: str, value: object) -> float:
    try:
        return parse_duration(f"{value:f}s" if isinstance(value, int | float) else value)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
