"""Calls NVML from one child process for each device, so that a bad one cannot affect the others."""

import contextlib
import time
from multiprocessing.connection import Connection
from typing import NamedTuple

from vramq.gpu_worker.agent import devices, nvml
from vramq.gpu_worker.agent.children import Child
from vramq.gpu_worker.agent.devices import Health
from vramq.gpu_worker.agent.nvml import XidListener, read_health

# A busy driver can take seconds to answer.
HUNG_AFTER_S = 10
_RETRY_AFTER_S = 5


class Trouble(NamedTuple):
    text: str
    lost: bool = False
    """Whether the card is certainly gone. If only NVML fails, the card's jobs may still be fine."""
    forbidden: bool = False
    """Whether the card is kept from this process on purpose, as in a container."""


HANGS = Trouble("NVML hangs on it")


class Answer(NamedTuple):
    """What a probe found on its device. After trouble, it holds only that and the Xids."""

    trouble: Trouble | None = None
    xids: dict[str, list[int]] = {}
    """The new Xids of each card, by UUID."""
    samples: dict[str, devices.Sample] = {}
    health: Health | None = None
    layout: frozenset[str] | None = None
    hears_xids: bool = False


class Probe:
    def __init__(self, device: devices.Device) -> None:
        self.device = device
        self._child: Child | None = None
        self._asked_at: float | None = None
        self._retry_at = 0.0

    def ask(self) -> bool:
        """Asks for an answer. Returns False if one is pending, or the device failed recently."""
        if self._asked_at is not None or time.monotonic() < self._retry_at:
            return False
        self._child = self._child or Child(self._serve)
        self._asked_at = time.monotonic()
        # If the child has died, collect() finds out.
        with contextlib.suppress(OSError):
            self._child.pipe.send(None)
        return True

    def collect(self, until: float) -> Answer | None:
        """Returns the answer if it arrives by the monotonic time `until`, or is overdue."""
        if self._child is None or self._asked_at is None:
            return None
        sent = answer_of(self._child, until)
        if sent is None and time.monotonic() - self._asked_at < HUNG_AFTER_S:
            return None
        self._asked_at = None
        if not isinstance(sent, Answer):
            sent = Answer(sent if isinstance(sent, Trouble) else HANGS)
        if sent.trouble:
            self._retry_at = time.monotonic() + _RETRY_AFTER_S
            self.close()
        return sent

    def close(self) -> None:
        """Lets go of NVML, until the next `ask`."""
        if self._child:
            self._child.kill()
        self._child = self._asked_at = None

    def _serve(self, pipe: Connection) -> None:
        try:
            handle = nvml.open_device(self.device)
            listener = XidListener(handle)
            handles = nvml.card_handles(handle, self.device.uuid)
            instances = {uuid: nvml.instance_id(each) for uuid, each in handles.items()}
        except nvml.ERRORS as error:
            pipe.send(trouble_from(error))
            return
        while True:
            pipe.recv()
            answer = self._read(handle)
            # The Xids are taken even after trouble, since they may name its cause.
            new = listener.take()
            xids = {
                uuid: [xid.number for xid in new if own is None or xid.instance in (None, own)]
                for uuid, own in instances.items()
            }
            pipe.send(answer._replace(xids=xids, hears_xids=listener.is_listening))

    def _read(self, handle: nvml.Handle) -> Answer:
        try:
            handles = nvml.card_handles(handle, self.device.uuid)
            samples = {
                card.uuid: nvml.sample(handles[card.uuid], self.device, card)
                for card in self.device.cards
                if card.uuid in handles
            }
            return Answer(samples=samples, health=read_health(handle), layout=frozenset(handles))
        except nvml.ERRORS as error:
            return Answer(trouble_from(error))


def answer_of(child: Child, until: float) -> object:
    """Returns the child's answer, or None if it has not come by the monotonic time `until`."""
    try:
        return child.receive(max(0, until - time.monotonic()))
    except TimeoutError:
        return None
    except EOFError:
        return Trouble("NVML crashes on it")


def trouble_from(error: Exception) -> Trouble:
    if isinstance(error, nvml.LOST):
        return Trouble("the driver has lost it; a reset or a reboot may bring it back", lost=True)
    if isinstance(error, nvml.FORBIDDEN):
        return Trouble("this process may not open it", forbidden=True)
    return Trouble(f"NVML cannot read it ({error})")
