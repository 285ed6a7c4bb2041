"""Defines `vramq.Call`, and the thread that receives the outcomes of warm calls."""

import contextlib
import itertools
import json
import os
import secrets
import sys
import threading
import time
from collections.abc import Sequence
from concurrent import futures
from concurrent.futures import Future, InvalidStateError
from typing import Any

from vramq.broker.errors import BrokerError, Error, JobError
from vramq.broker.units import Timeout, timeout_seconds
from vramq.service import Service
from vramq.service.models import WarmRequest

_BLOCK_S = 1.0
_MANY = 64
_BATCHING_S = 0.01
_MOST_CHECKED = 1000
_LOST = json.dumps({"error": "Redis no longer has the call, or its result has expired"})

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


class OpenCalls:
    """Tracks one client's unfinished calls. Its listener thread runs only while there are any."""

    _listening: bool

    def __init__(self, service: Service) -> None:
        self.service = service
        self._reset()

    def queue(
        self, request: WarmRequest, arguments: Sequence[str], timeout_s: float | None
    ) -> list[Call]:
        if self._pid != os.getpid():
            self._reset()
        ids = [f"{self._token}-{next(self._numbers)}" for _ in arguments]
        calls = {id: Call(self, id) for id in ids}
        with self._lock:
            self._open |= calls
            self._sending.update(ids)
            if not self._listening:
                self._listening = True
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
        self._token = secrets.token_hex(8)
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._open: dict[str, Call] = {}
        self._sending: set[str] = set()
        self._pools: set[str] = set()
        self._listening = False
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
                    self._token, self._position, _BLOCK_S
                )
                if not outcomes:
                    # A call that had ended before this read, and has no reply, never gets one.
                    outcomes = dict.fromkeys(missing, _LOST)
                for id, outcome in outcomes.items():
                    self._settle(id, json.loads(outcome))
                if time.monotonic() >= upkeep_at:
                    upkeep_at = time.monotonic() + _BLOCK_S
                    missing = self._ended_without_reply()
                    self.service.drop_replies(self._token, self._position)
                    with self._lock:
                        if not self._open:
                            self._listening = False
                            self._pools = set()
                            self.deadlock = None
                            return
                    self.deadlock = self.service.note_awaited_pools(list(self._pools))
            except BrokerError:
                time.sleep(_BLOCK_S / 2)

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
        with contextlib.suppress(InvalidStateError):
            if "result" in outcome:
                call.set_result(outcome["result"])
            elif outcome.get("timed_out"):
                call.set_exception(TimeoutError("The call did not start within its queue_timeout."))
            elif "error" in outcome:
                text = f"The call failed: {outcome['error']}\n\n{outcome.get('traceback', '')}"
                call.set_exception(JobError(text.strip()))
        if not call.done() or call.cancelled():
            Future.cancel(call)
            call.set_running_or_notify_cancel()
