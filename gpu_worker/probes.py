"""Asks NVML from child processes, one for each card, so that a bad card costs only itself."""

import contextlib
import time
from multiprocessing.connection import Connection

from broker.hosts import Card
from gpu_worker import nvml
from gpu_worker.children import Child

_DISCOVERY_TIMEOUT_S = 60
# A loaded driver can take seconds to answer.
_HUNG_AFTER_S = 10
_RETRY_AFTER_S = 5


def discover() -> nvml.Discovery:
    child = Child(lambda pipe: pipe.send(nvml.discover()))
    try:
        discovery: nvml.Discovery = child.receive(_DISCOVERY_TIMEOUT_S)
    except (TimeoutError, EOFError):
        return nvml.Discovery([], None, ["the NVIDIA driver hung or crashed"])
    finally:
        child.kill()
    return discovery


class Probe:
    def __init__(self, card: Card) -> None:
        self.card = card
        self.problem: str | None = "not measured yet"
        self._child: Child | None = None
        self._asked_at: float | None = None
        self._retry_at = 0.0

    def ask(self) -> None:
        if self._asked_at is not None or time.monotonic() < self._retry_at:
            return
        self._child = self._child or Child(self._serve)
        self._asked_at = time.monotonic()
        # If the child has died, collect() finds out.
        with contextlib.suppress(OSError):
            self._child.pipe.send(None)

    def collect(self, until: float) -> nvml.Sample | None:
        """The answer, if it comes by this monotonic time."""
        if self._child is None or self._asked_at is None:
            return None
        try:
            answer = self._child.receive(max(0, until - time.monotonic()))
        except TimeoutError:
            if time.monotonic() - self._asked_at < _HUNG_AFTER_S:
                return None
            answer = "NVML hangs on this card"
        except EOFError:
            answer = "NVML crashed on this card"
        self._asked_at = None
        if isinstance(answer, nvml.Sample):
            self.problem = None
            return answer
        self.problem, self._retry_at = answer, time.monotonic() + _RETRY_AFTER_S
        self.close()
        return None

    def close(self) -> None:
        if self._child:
            self._child.kill()
        self._child = self._asked_at = None

    def _serve(self, pipe: Connection) -> None:
        try:
            handle = nvml.open_card(self.card.uuid)
            while True:
                pipe.recv()
                pipe.send(nvml.sample(handle))
        except nvml.ERRORS as error:
            pipe.send(f"NVML says: {error}")
