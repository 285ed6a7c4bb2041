"""Calls NVML from one child process for each card, so that a bad card cannot affect the others."""

import contextlib
import functools
import time
from multiprocessing.connection import Connection
from typing import NamedTuple

from vramq.broker.hosts import Card
from vramq.gpu_worker.agent import nvml
from vramq.gpu_worker.agent.children import Child

# Without persistence mode, the first call wakes every card.
_DRIVER_TIMEOUT_S = 60
# A busy driver can take seconds to answer.
_HUNG_AFTER_S = 10
_RETRY_AFTER_S = 5


class Trouble(NamedTuple):
    text: str
    lost: bool = False
    """Whether the card is certainly gone. If only NVML fails, the card's jobs may still be fine."""


_HANGS = Trouble("NVML hangs on it")


class Discovery(NamedTuple):
    driver: nvml.Driver
    cards: list[Card]
    left_out: dict[int, str]
    """The reason, by index, for each card whose configuration keeps it from taking jobs."""
    broken: dict[int, str]

    def notes(self) -> list[str]:
        missing = sorted((self.left_out | self.broken).items())
        return [
            *filter(None, [self.driver.problem]),
            *(f"gpu{index} is left out: {why}" for index, why in missing),
        ]


def discover() -> Discovery:
    # This child stays until the end, which keeps the cards awake for the others.
    first = Child(_describe_driver)
    try:
        driver: nvml.Driver = first.receive(_DRIVER_TIMEOUT_S)
    except (TimeoutError, EOFError):
        driver = nvml.Driver(None, 0, "the NVIDIA driver hung or crashed")
    children = [Child(functools.partial(_describe_card, n)) for n in range(driver.card_count)]
    until = time.monotonic() + _HUNG_AFTER_S + len(children)
    answers = dict(enumerate(_answer(child, until) or _HANGS for child in children))
    for child in (*children, first):
        child.kill()

    found = {index: a for index, a in answers.items() if isinstance(a, nvml.Found)}
    # Jobs number the cards in PCI bus order, which may differ from NVML's order.
    by_bus = (entry.card for entry in sorted(found.values(), key=lambda entry: entry.bus))
    ranked = dict(zip(found, by_bus, strict=True))
    return Discovery(
        driver,
        [c.model_copy(update={"index": i}) for i, c in ranked.items() if isinstance(c, Card)],
        {index: why for index, why in ranked.items() if isinstance(why, str)},
        {index: answer.text for index, answer in answers.items() if isinstance(answer, Trouble)},
    )


class Probe:
    def __init__(self, card: Card) -> None:
        self.card = card
        self.problem: str | None = "not measured yet"
        self.lost = False
        self._child: Child | None = None
        self._asked_at: float | None = None
        self._retry_at = 0.0

    def ask(self) -> bool:
        """Asks for a sample. Returns False if one is still pending, or the card failed recently."""
        if self._asked_at is not None or time.monotonic() < self._retry_at:
            return False
        self._child = self._child or Child(self._serve)
        self._asked_at = time.monotonic()
        # If the child has died, collect() finds out.
        with contextlib.suppress(OSError):
            self._child.pipe.send(None)
        return True

    def collect(self, until: float) -> nvml.Sample | None:
        """Returns the sample if it arrives by the monotonic time `until`."""
        if self._child is None or self._asked_at is None:
            return None
        answer = _answer(self._child, until)
        if answer is None and time.monotonic() - self._asked_at < _HUNG_AFTER_S:
            return None
        self._asked_at = None
        if isinstance(answer, nvml.Sample):
            self.problem, self.lost = None, False
            return answer
        self.problem, self.lost = answer if isinstance(answer, Trouble) else _HANGS
        self._retry_at = time.monotonic() + _RETRY_AFTER_S
        self.close()
        return None

    def close(self) -> None:
        if self._child:
            self._child.kill()
        self._child = self._asked_at = None

    def _serve(self, pipe: Connection) -> None:
        try:
            handle = nvml.open_card(self.card)
            while True:
                pipe.recv()
                pipe.send(nvml.sample(handle, self.card))
        except nvml.ERRORS as error:
            pipe.send(_trouble(error))


def _answer(child: Child, until: float) -> object:
    """Returns the child's answer, or None if it has not come by the monotonic time `until`."""
    try:
        return child.receive(max(0, until - time.monotonic()))
    except TimeoutError:
        return None
    except EOFError:
        return Trouble("NVML crashes on it")


def _describe_driver(pipe: Connection) -> None:
    pipe.send(nvml.driver())
    pipe.recv()


def _describe_card(position: int, pipe: Connection) -> None:
    try:
        pipe.send(nvml.describe(position))
    except nvml.ERRORS as error:
        pipe.send(_trouble(error))


def _trouble(error: Exception) -> Trouble:
    if isinstance(error, nvml.LOST):
        return Trouble("the driver has lost it; a reset or a reboot may bring it back", lost=True)
    return Trouble(f"NVML cannot read it ({error})")
