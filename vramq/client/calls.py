"""The calls of warm functions: their request, `vramq.Call`, and the thread that settles them."""

import ast
import atexit
import contextlib
import functools
import itertools
import json
import os
import re
import secrets
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent import futures
from concurrent.futures import CancelledError, Future, InvalidStateError
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from vramq.broker.config.options import OPTIONS
from vramq.broker.errors import Error, InputError, JobError, OutageError
from vramq.broker.units import Timeout, parse_duration, timeout_seconds
from vramq.service import Service
from vramq.service.models import WarmRequest
from vramq.submission.job_requests import RequestBuilder

_BLOCK_S = 1.0
_MANY = 64
_BATCHING_S = 0.01
_MOST_CHECKED = 1000
_LOST = json.dumps({"error": "Redis no longer has the call, or its result is older than keep_for"})
_DEFAULTS = {"idle": "60s", "grace": "10m"}

if sys.version_info >= (3, 11):
    _CallTimeoutError = TimeoutError
else:

    class _CallTimeoutError(TimeoutError, futures.TimeoutError):
        """In Python 3.10, futures have a TimeoutError of their own. Callers may catch either."""


class Call(Future[Any]):
    """A call of a warm function. It is a `concurrent.futures.Future`."""

    def __init__(self, open_calls: "OpenCalls", id: str) -> None:
        super().__init__()
        self._open_calls = open_calls
        self._id = id

    def result(self, timeout: Timeout = None) -> Any:
        """Returns the function's result. Raises JobError, with the traceback, if it failed."""
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: Timeout = None) -> BaseException | None:
        """Waits as `result` does, and returns the error that it would raise, or None."""
        timeout_s = timeout_seconds(timeout)
        try:
            return super().exception(timeout_s)
        except futures.TimeoutError:
            message = f"The call did not end within {timeout_s:g} s, and will go on."
            raise _CallTimeoutError(self._open_calls.deadlock or message) from None

    def cancel(self) -> bool:
        """Takes the call off the queue, or interrupts it. Returns False if it has ended."""
        if not self.done():
            self._open_calls.service.cancel_call(self._id)
        return super().cancel()

    def _end(self, result: Any = None, error: Exception | None = None) -> None:
        # Its owner may have cancelled it, and a callback that exits must not end the listener.
        with contextlib.suppress(InvalidStateError, SystemExit):
            if error is None:
                self.set_result(result)
            elif isinstance(error, CancelledError):
                super().cancel()
            else:
                self.set_exception(error)
        if self.cancelled():
            self.set_running_or_notify_cancel()


class OpenCalls:
    """Tracks one client's unfinished calls. Its listener thread runs only while there are any."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self._reset()

    def queue(
        self, request: WarmRequest, arguments: Sequence[str], timeout_s: float | None
    ) -> list[Call]:
        if self._pid != os.getpid():
            self._reset()
        ids = [f"{self._id}-{next(self._numbers)}" for _ in arguments]
        calls = {id: Call(self, id) for id in ids}
        with self._lock:
            self._open |= calls
            self._sending.update(ids)
            if self not in _listening:
                _listening.add(self)
                threading.Thread(target=self._listen, daemon=True).start()
        try:
            pool = self.service.queue_calls(request, [*zip(ids, arguments, strict=True)], timeout_s)
            with self._lock:
                self._pools.add(pool)
        except Error:
            with self._lock:
                for id in ids:
                    self._open.pop(id, None)
            raise
        finally:
            with self._lock:
                self._sending.difference_update(ids)
        return [*calls.values()]

    def _reset(self) -> None:
        """Starts with no calls. It runs again after a fork, as children must not share replies."""
        self._pid = os.getpid()
        self._id = secrets.token_hex(8)
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._open: dict[str, Call] = {}
        self._sending: set[str] = set()
        self._pools: set[str] = set()
        _listening.discard(self)
        self._position = "0-0"
        self.deadlock: str | None = None

    def _listen(self) -> None:
        upkeep_at = time.monotonic() + _BLOCK_S
        missing: list[str] = []
        while True:
            if len(self._open) > _MANY:
                # One request then fetches many replies, which is a third faster through the API.
                time.sleep(_BATCHING_S)
            try:
                self._position, outcomes = self.service.call_replies(
                    self._id, self._position, _BLOCK_S
                )
                if not outcomes:
                    # A call that had ended before this read, and has no reply, never gets one.
                    outcomes = dict.fromkeys(missing, _LOST)
                for id, outcome in outcomes.items():
                    self._settle(id, json.loads(outcome))
                if time.monotonic() >= upkeep_at:
                    upkeep_at = time.monotonic() + _BLOCK_S
                    missing = self._ended_without_reply()
                    self.service.drop_replies(self._id, self._position)
                    if self._stops():
                        return
                    self.deadlock = self.service.note_awaited_pools(list(self._pools))
            except OutageError:
                time.sleep(_BLOCK_S / 2)
            except Exception as error:
                # A revoked token, for one, will not pass, so it must reach those who wait.
                with self._lock:
                    calls, self._open = self._open, {}
                for call in calls.values():
                    call._end(error=error)
                if self._stops():
                    return

    def _stops(self) -> bool:
        """Tells whether no call is open. If so, the next call starts a new listener."""
        with self._lock:
            if not self._open:
                self._pools = set()
                self.deadlock = None
                _listening.discard(self)
            return not self._open

    def _ended_without_reply(self) -> list[str]:
        with self._lock:
            sent = (id for id in self._open if id not in self._sending)
            ids = list(itertools.islice(sent, _MOST_CHECKED))
        return self.service.ended_calls(ids)

    def _settle(self, id: str, outcome: dict[str, Any]) -> None:
        with self._lock:
            call = self._open.pop(id, None)
        if call is None:
            return
        if "result" in outcome:
            call._end(outcome["result"])
        elif outcome.get("timed_out"):
            call._end(error=TimeoutError("The call did not start within its queue_timeout."))
        elif "error" in outcome:
            text = f"The call failed: {outcome['error']}\n\n{outcome.get('traceback', '')}"
            call._end(error=JobError(text.strip()))
        else:
            call._end(error=CancelledError())


_listening: set[OpenCalls] = set()
"""Those whose listener runs."""


@atexit.register
def _drop_last_replies() -> None:
    """A program may exit before its listeners have dropped what they read, which Redis keeps."""
    for each in [*_listening]:
        if each._pid == os.getpid():
            with contextlib.suppress(Error):
                each.service.drop_replies(each._id, each._position)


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


def warm_request(
    function: Any, given: Mapping[str, Any], *, is_local: bool = True
) -> tuple[WarmRequest, float | None]:
    """Returns the request for the function's processes, and the calls' `queue_timeout`."""
    chosen = _DEFAULTS | {name: value for name, value in given.items() if value is not None}
    idle, timeout = chosen.pop("idle"), chosen.pop("queue_timeout", None)
    builder = RequestBuilder(is_local=is_local)
    options = builder.parse(chosen)
    if refused := sorted(name for name in chosen if not OPTIONS[name].warm):
        raise InputError(f"Warm calls do not take `{refused[0]}`. Remove it.")
    # The time limit is for each call, and not for the process that serves them.
    job = builder.call(function, (), {}, replace(options, time=None, preemptible=True))
    timeout_s = None if timeout is None else _seconds("queue_timeout", timeout)
    return WarmRequest(job, _seconds("idle", idle), options.time), timeout_s


def _seconds(name: str, value: object) -> float:
    try:
        return parse_duration(f"{value:f}s" if isinstance(value, int | float) else value)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
