"""Sends the messages in the outbox. Each receiver has a thread, so it delays nothing else."""

import json
import logging
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from vramq.broker.config import notify_addresses
from vramq.broker.config.settings import Settings
from vramq.broker.errors import BrokerError
from vramq.broker.model.states import State, tally
from vramq.broker.store import Store
from vramq.broker.store.outbox import Delivery, Message
from vramq.broker.text import id_ranges, printable, summary
from vramq.broker.units import format_duration
from vramq.scheduler import sender
from vramq.scheduler.sender import Result

log = logging.getLogger(__name__)

# Each message on its way takes a process, and a host that hangs may have any number of addresses.
_MOST_THREADS_PER_HOST = 32
# Slack's webhooks take one message a second.
_PACE_S = 1.0
_TIMEOUT_S = 20
_LEASE_S = _TIMEOUT_S + 10
# These come to about an hour and a half.
_RETRIES_S = (2, 10, 30, 120, 300, 1200, 3600)


class Notifier:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        self._threads: dict[tuple[str, str], threading.Thread] = {}
        """The threads, by the host and the digest of their address."""

    def send_due(self) -> None:
        """Starts sending the messages that are due, and returns at once."""
        self._threads = {key: each for key, each in self._threads.items() if each.is_alive()}
        busy = Counter(host for host, _ in self._threads)
        for digest, url in self._store.outbox.due_receivers().items():
            host = notify_addresses.host(url)
            if (host, digest) not in self._threads and busy[host] < _MOST_THREADS_PER_HOST:
                busy[host] += 1
                thread = threading.Thread(target=self._work, args=[digest], daemon=True)
                self._threads[host, digest] = thread
                thread.start()

    def _work(self, address_digest: str) -> None:
        try:
            while message := self._store.outbox.take(address_digest, _LEASE_S):
                self._handle(message)
        except BrokerError as error:
            log.warning("A message will be sent again: %s", error)

    def _handle(self, message: Message) -> None:
        states = self._store.outbox.ended_jobs(message)
        url = self._store.jobs.blob(message.address_digest)
        if not (states and url):
            # Its jobs have expired, or the last of them will make a new message when it ends.
            self._store.outbox.settle(message, None, None, pause_s=0)
            return
        try:
            result = self._send(url, states)
        except BrokerError:
            raise
        except Exception as bug:
            log.exception("The message about job %s could not be sent.", id_ranges(states))
            result = Result(summary(bug), may_pass=True)
        tries = message.delivery.tries + 1
        pause_s, retry_s = max(_PACE_S, result.retry_after_s), None
        if result.may_pass and tries <= len(_RETRIES_S):
            retry_s = max(_RETRIES_S[tries - 1], pause_s)
        delivery = Delivery(
            tries=tries,
            is_sent=result.error is None,
            error=result.error and printable(result.error, 200),
            has_given_up=result.error is not None and retry_s is None,
        )
        self._store.outbox.settle(message, delivery, retry_s, pause_s)
        time.sleep(_PACE_S)

    def _send(self, url: str, states: Mapping[int, State]) -> Result:
        settings = self._settings
        allowed, is_shared = settings.policy().notify_hosts, self._store.mode.is_shared()
        if refusal := notify_addresses.why_refused(url, allowed, is_shared=is_shared):
            return Result(refusal.rstrip("."))
        if url.startswith("mailto:") and not settings.smtp_url:
            return Result("the scheduler has no smtp_url", may_pass=True)
        order = self._compose(states, is_mail=url.startswith("mailto:")) | {
            "url": url,
            "smtp_url": settings.smtp_url,
            "smtp_from": settings.smtp_from,
            "timeout_s": _TIMEOUT_S,
        }
        done = subprocess.run(
            [sys.executable, "-I", "-S", sender.__file__],
            input=json.dumps(order),
            capture_output=True,
            text=True,
        )
        if done.returncode == -signal.SIGALRM:
            who = "mail server" if url.startswith("mailto:") else "receiver"
            return Result(f"the {who} took too long to answer", may_pass=True)
        if done.returncode:
            return Result(f"the process that sends it ended with status {done.returncode}", True)
        return Result(*json.loads(done.stdout))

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
