"""The agent's Celery workers: one for each card, and one for CPU-only jobs."""

import contextlib
import functools
import gc
import importlib
import logging
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection

from broker.jobs import Assignment, Member, Outcome
from broker.specs import Spec
from broker.store.members import Report
from gpu_worker.children import Child

log = logging.getLogger(__name__)

# What Celery would load in each worker. Loaded before the fork, they are shared.
_PRELOADED = """
celery.app.amqp celery.app.control celery.app.events celery.app.log celery.apps.worker
celery.backends.base celery.concurrency.thread celery.events.dispatcher celery.worker.autoscale
celery.worker.components celery.worker.consumer celery.worker.strategy kombu.transport.redis
"""
_START_TIMEOUT_S = 20
_STOP_TIMEOUT_S = 2
# A worker can be alive and yet deaf. Its consumer pulses every five seconds while it is not.
_DEAF_AFTER_S = 20

Work = Callable[[str, Callable[[], None]], None]
"""Runs the worker of a queue, which calls back with each pulse."""


class Crew:
    def __init__(self, queues: Iterable[str], work: Work) -> None:
        self._work = work
        for name in _PRELOADED.split():
            importlib.import_module(name)
        for model in (Assignment, Member, Outcome, Report, Spec):
            model.model_rebuild()
        self._workers = {queue: self._fork(queue) for queue in queues}
        ready_by = time.monotonic() + _START_TIMEOUT_S
        for worker in self._workers.values():
            with contextlib.suppress(TimeoutError, EOFError):
                worker.receive(max(0, ready_by - time.monotonic()))
        self._heard = dict.fromkeys(self._workers, time.monotonic())

    def pids(self) -> dict[str, int]:
        return {queue: worker.process.pid or 0 for queue, worker in self._workers.items()}

    def replace_failed(self, *, broker_is_up: bool) -> None:
        for queue, worker in self._workers.items():
            with contextlib.suppress(TimeoutError, EOFError):
                while True:
                    worker.receive(0)
                    self._heard[queue] = time.monotonic()
            if not broker_is_up:
                self._heard[queue] = time.monotonic()
            if not worker.process.is_alive():
                log.warning("Worker %s ended with status %s.", queue, worker.process.exitcode)
            elif time.monotonic() - self._heard[queue] > _DEAF_AFTER_S:
                log.warning("Worker %s has stopped consuming.", queue)
            else:
                continue
            worker.kill()
            self._workers[queue], self._heard[queue] = self._fork(queue), time.monotonic()

    def close(self) -> None:
        for worker in self._workers.values():
            worker.process.terminate()
        kill_at = time.monotonic() + _STOP_TIMEOUT_S
        for worker in self._workers.values():
            worker.process.join(max(0, kill_at - time.monotonic()))
            worker.kill()

    def _fork(self, queue: str) -> Child:
        def body(pipe: Connection) -> None:
            self._work(queue, functools.partial(pipe.send, None))

        # Keeps the collector from touching, and so copying, the pages that they share.
        gc.freeze()
        return Child(body)
