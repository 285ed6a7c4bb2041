"""The agent's Celery workers: one for each card, and one for CPU-only jobs."""

import contextlib
import functools
import gc
import logging
import sys
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection

from vramq.broker.errors import Error
from vramq.broker.text import summary
from vramq.gpu_worker.agent.children import Child

log = logging.getLogger(__name__)

_START_TIMEOUT_S = 20
_STOP_TIMEOUT_S = 2
# A worker can be alive but unresponsive. A responsive one sends a heartbeat every five seconds.
_UNRESPONSIVE_AFTER_S = 20
# On a slow machine, a worker's first heartbeat may take this long.
_LONGEST_START_S = 600
_MOST_FAILED_STARTS = 3

Work = Callable[[str, Callable[[], None]], None]
"""A function that runs the worker of a queue, and calls its second argument at each heartbeat."""


class CeleryWorkers:
    def __init__(self, queues: Iterable[str], work: Work) -> None:
        self._work = work
        self._workers = {queue: self._fork(queue) for queue in queues}
        self._heartbeat_due = dict.fromkeys(self._workers, time.monotonic() + _LONGEST_START_S)
        self._started: set[str] = set()
        self._start_errors: dict[str, list[str]] = {queue: [] for queue in self._workers}
        ready_by = time.monotonic() + _START_TIMEOUT_S
        for queue in self._workers:
            self._listen(queue, max(0, ready_by - time.monotonic()))

    def pids(self) -> dict[str, int]:
        """Returns the workers' pids by queue, for the queues whose worker has started."""
        return {queue: self._workers[queue].process.pid or 0 for queue in sorted(self._started)}

    def replace_failed(self, *, broker_is_up: bool) -> None:
        for queue, worker in self._workers.items():
            self._listen(queue, 0)
            errors = self._start_errors[queue]
            if not broker_is_up:
                errors.clear()
                extended = time.monotonic() + _UNRESPONSIVE_AFTER_S
                self._heartbeat_due[queue] = max(self._heartbeat_due[queue], extended)
            if len(errors) >= _MOST_FAILED_STARTS:
                raise Error(f"The Celery worker {queue} cannot start: {errors[-1]}.")
            if not worker.process.is_alive():
                log.warning(
                    "Worker %s ended with status %s, and is replaced.",
                    queue,
                    worker.process.exitcode,
                )
            elif time.monotonic() > self._heartbeat_due[queue]:
                log.warning("Worker %s is unresponsive, and is replaced.", queue)
            else:
                continue
            worker.kill()
            self._workers[queue] = self._fork(queue)
            patience_s = _UNRESPONSIVE_AFTER_S if queue in self._started else _LONGEST_START_S
            self._heartbeat_due[queue] = time.monotonic() + patience_s

    def close(self) -> None:
        for worker in self._workers.values():
            worker.process.terminate()
        kill_at = time.monotonic() + _STOP_TIMEOUT_S
        for worker in self._workers.values():
            worker.process.join(max(0, kill_at - time.monotonic()))
            worker.kill()

    def _listen(self, queue: str, timeout_s: float) -> None:
        """Receives a worker's heartbeats, or the error that ended it."""
        with contextlib.suppress(TimeoutError, EOFError):
            while True:
                if error := self._workers[queue].receive(timeout_s):
                    if queue not in self._started:
                        self._start_errors[queue].append(error)
                    return
                self._started.add(queue)
                self._heartbeat_due[queue] = time.monotonic() + _UNRESPONSIVE_AFTER_S
                timeout_s = 0

    def _fork(self, queue: str) -> Child:
        def body(pipe: Connection) -> None:
            try:
                self._work(queue, functools.partial(pipe.send, None))
            except Exception as error:
                log.exception("Worker %s failed.", queue)
                pipe.send(summary(error))
                sys.exit(1)

        # This keeps the garbage collector from writing to shared pages, which would copy them.
        gc.freeze()
        return Child(body)
