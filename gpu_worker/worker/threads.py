"""A pool of daemon threads. The threads of concurrent.futures would delay a worker's exit."""

import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue

log = logging.getLogger(__name__)

_Mailbox = SimpleQueue[tuple[Callable[[str], None], str]]


class Threads:
    def __init__(self) -> None:
        self._idle: list[_Mailbox] = []

    def run(self, task: Callable[[str], None], token: str) -> None:
        """Calls `task(token)` at once in an idle thread, or in a new one if none is idle."""
        try:
            mailbox = self._idle.pop()
        except IndexError:
            mailbox = _Mailbox()
            threading.Thread(target=self._serve, args=[mailbox], daemon=True).start()
        mailbox.put((task, token))

    def _serve(self, mailbox: _Mailbox) -> None:
        while True:
            task, token = mailbox.get()
            try:
                task(token)
            except Exception:
                log.exception("Monitoring member %s failed, and will be tried again.", token)
            self._idle.append(mailbox)
