"""`vramq.Call`, and the thread that brings calls their outcomes."""

import contextlib
import itertools
import json
import os
import secrets
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any

from broker.errors import BrokerError, JobError
from broker.specs import NewJob
from broker.store import Store
from vramq.client import deadlocks
from vramq.client.waiting import Timeout, seconds

_BLOCK_S = 1.0
_MOST_CHECKED = 1000


class Call(Future[Any]):
    """A call of a warm function. It is a `concurrent.futures.Future`."""

    def __init__(self, store: Store, id: str) -> None:
        super().__init__()
        self._store = store
        self._id = id

    def result(self, timeout: Timeout = None) -> Any:
        """What the function returned. Raises JobError, with the traceback, if it did not."""
        try:
            return super().result(seconds(timeout))
        except TimeoutError:
            if not self.done() and (cause := deadlocks.current_cause(self._store)):
                raise TimeoutError(cause) from None
            raise

    def cancel(self) -> bool:
        """Takes it off the queue, or interrupts it. False if it has ended."""
        if not self.done():
            self._store.calls.cancel(self._id)
        return super().cancel()


class Exchange:
    """One client's calls. Its thread runs only while some are open."""

    _listening: bool

    def __init__(self, store: Store) -> None:
        self._store = store
        self._start_afresh()

    def queue(
        self, resident: NewJob, arguments: Sequence[str], timeout_s: float | None
    ) -> list[Call]:
        if self._pid != os.getpid():
            self._start_afresh()
        ids = [f"{self._token}-{next(self._numbers)}" for _ in arguments]
        calls = {id: Call(self._store, id) for id in ids}
        with self._lock:
            self._open |= calls
            self._pools.add(resident.shape.request.pool or "")
            self._sending.update(ids)
            if not self._listening:
                self._listening = True
                threading.Thread(target=self._listen, daemon=True).start()
        try:
            self._store.calls.queue(resident, [*zip(ids, arguments, strict=True)], timeout_s)
        finally:
            with self._lock:
                self._sending.difference_update(ids)
        return [*calls.values()]

    def _start_afresh(self) -> None:
        """Also after a fork, as in a web server, whose children must not share replies."""
        self._pid, self._token = os.getpid(), secrets.token_hex(8)
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._open: dict[str, Call] = {}
        self._sending: set[str] = set()
        self._pools: set[str] = set()
        self._listening = False
        self._position = "0-0"

    def _listen(self) -> None:
        upkeep_at, missing = time.monotonic() + _BLOCK_S, list[str]()
        while True:
            try:
                self._position, outcomes = self._store.calls.replies(
                    self._token, self._position, _BLOCK_S
                )
                # A call that had ended before this read, and has no reply, will never get one.
                lost = dict.fromkeys([] if outcomes else missing, _LOST)
                for id, outcome in (outcomes or lost).items():
                    self._settle(id, json.loads(outcome))
                if time.monotonic() >= upkeep_at:
                    upkeep_at, missing = time.monotonic() + _BLOCK_S, self._ended_unheard()
                    self._store.calls.drop_replies(self._token, self._position)
                    with self._lock:
                        if not self._open:
                            self._listening = False
                            self._pools.clear()
                            return
                    self._note_wait()
            except BrokerError:
                time.sleep(_BLOCK_S / 2)

    def _note_wait(self) -> None:
        if deadlocks.is_inside_a_job():
            ids = map(self._store.calls.awaited_process, list(self._pools))
            deadlocks.note_wait(self._store, [id for id in ids if id])

    def _ended_unheard(self) -> list[str]:
        with self._lock:
            ids = [
                *itertools.islice(
                    (id for id in self._open if id not in self._sending), _MOST_CHECKED
                )
            ]
        return [
            id for id, live in zip(ids, self._store.calls.are_live(ids), strict=True) if not live
        ]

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


_LOST = json.dumps({"error": "Redis no longer has it, or its result has expired"})
