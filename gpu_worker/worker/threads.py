"""Reused threads. Those of concurrent.futures would hold up a worker's exit."""

import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue

log = logging.getLogger(__name__)

_Mailbox = SimpleQueue[tuple[Callable[[str], None], str]]


class Threads:
    def __init__(self) -> None:
        self._idle: list[_Mailbox] = []

    def run(self, duty: Callable[[str], None], token: str) -> None:
        """At once, in a new thread if none is idle."""
        try:
            mailbox = self._idle.pop()
        except IndexError:
            mailbox = _Mailbox()
            threading.Thread(target=self._serve, args=[mailbox], daemon=True).start()
        mailbox.put((duty, token))

    def _serve(self, mailbox: _Mailbox) -> None:
        while True:
            duty, token = mailbox.get()
            try:
                duty(token)
            except Exception:
                log.exception("Tending member %s failed, and will be tried again.", token)
            self._idle.append(mailbox)
