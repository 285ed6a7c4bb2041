"""Sends the messages in the outbox. Threads do that, so a slow receiver delays no plan."""

import json
import logging
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vramq.broker import notifications
from vramq.broker.errors import BrokerError
from vramq.broker.settings import Settings
from vramq.broker.states import State, tally
from vramq.broker.store import Store
from vramq.broker.store.outbox import Delivery, Message
from vramq.broker.text import id_ranges, printable, summary
from vramq.broker.units import format_duration

log = logging.getLogger(__name__)

_SENDER = Path(__file__).with_name("sender.py")
_MOST_THREADS = 8
_TIMEOUT_S = 20
_LEASE_S = _TIMEOUT_S + 10
# These come to about an hour and a half.
_PAUSES_S = (2, 10, 30, 120, 300, 1200, 3600)


class Notifier:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        self._threads: list[threading.Thread] = []

    def send_due(self) -> None:
        """Starts sending the messages that are due, and returns at once."""
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        while len(self._threads) < _MOST_THREADS and (message := self._store.outbox.take(_LEASE_S)):
            self._threads.append(threading.Thread(target=self._work, args=[message], daemon=True))
            self._threads[-1].start()

    def _work(self, message: Message | None) -> None:
        try:
            while message:
                self._handle(message)
                message = self._store.outbox.take(_LEASE_S)
        except BrokerError as error:
            log.warning("A message will be sent again: %s", error)

    def _handle(self, message: Message) -> None:
        states = self._store.outbox.ended_jobs(message)
        url = self._store.jobs.blob(message.address_digest)
        if not (states and url):
            # Its jobs have expired, or the last of them will make a new message when it ends.
            self._store.outbox.settle(message, None, None)
            return
        try:
            error, may_pass = self._send(url, states)
        except BrokerError:
            raise
        except Exception as bug:
            log.exception("The message about job %s could not be sent.", id_ranges(states))
            error, may_pass = summary(bug), True
        tries = message.delivery.tries + 1
        pause_s = _PAUSES_S[tries - 1] if may_pass and tries <= len(_PAUSES_S) else None
        delivery = Delivery(
            tries=tries,
            is_sent=error is None,
            error=error and printable(error, 200),
            has_given_up=error is not None and pause_s is None,
        )
        self._store.outbox.settle(message, delivery, pause_s)

    def _send(self, url: str, states: Mapping[int, State]) -> tuple[str | None, bool]:
        """Returns what went wrong, if anything, and whether that may pass."""
        settings = self._settings
        allowed, is_shared = settings.policy().notify_hosts, self._store.mode.is_shared()
        if refusal := notifications.why_refused(url, allowed, is_shared=is_shared):
            return refusal.rstrip("."), False
        if url.startswith("mailto:") and not settings.smtp_url:
            return "the scheduler has no smtp_url", True
        order = self._compose(states, is_mail=url.startswith("mailto:")) | {
            "url": url,
            "smtp_url": settings.smtp_url,
            "smtp_from": settings.smtp_from,
            "timeout_s": _TIMEOUT_S,
        }
        done = subprocess.run(
            [sys.executable, "-I", "-S", _SENDER],
            input=json.dumps(order),
            capture_output=True,
            text=True,
        )
        if done.returncode == -signal.SIGALRM:
            return "the receiver took too long to answer", True
        if done.returncode:
            return f"the process that sends it ended with status {done.returncode}", True
        error, may_pass = json.loads(done.stdout)
        return error, may_pass

    def _compose(self, states: Mapping[int, State], *, is_mail: bool) -> dict[str, Any]:
        """Returns the `text`, and the `job` or `group` that it is about."""
        quote = printable if is_mail else _as_code
        job = self._store.jobs.get(max(states))
        if len(states) == 1 and job.params is None:
            seconds = sum(attempt.run_time_s for attempt in job.attempts)
            text = job.ending(quote) + (
                f" It ran for {format_duration(seconds)}." if seconds else ""
            )
            info = job.info().model_dump(mode="json") | {"at_risk": False}
            return {"body": {"text": text, "job": info}}
        counts = Counter(states.values())
        failed = [id for id, state in states.items() if state in ("failed", "timed_out")]
        text = f"Group {quote(job.group or '')} has ended: {tally(counts)}."
        if failed:
            first = self._store.jobs.get(min(failed))
            text += f"\nJobs that went wrong: {id_ranges(failed)}. {first.ending(quote)}"
        group = {"name": job.group, "owner": job.owner, "jobs": len(states), "counts": counts}
        return {"body": {"text": text, "group": group}}


def _as_code(text: str) -> str:
    """Returns a user's text in a form in which no chat finds a mention, a link or markup."""
    entities = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "`": "'"}
    return f"`{re.sub('[&<>`]', lambda found: entities[found[0]], printable(text))}`"
