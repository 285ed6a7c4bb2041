"""The checks of `doctor --gpu` that run two small jobs on a real card."""

import contextlib
import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from vramq.broker.config.settings import Settings
from vramq.broker.errors import Error
from vramq.broker.model.hosts import Card, Host
from vramq.broker.model.states import FINAL_STATES
from vramq.client.api import Client
from vramq.client.handles import Job
from vramq.commands.doctor.cards import REPORT_THIS, holder_command, why_not_on
from vramq.commands.doctor.findings import Finding
from vramq.service import Service
from vramq.stack.lifecycle import Stack
from vramq.stack.saved_options import StackOptions

_HELD_MB = 512
# This leaves room for the CUDA context, which is larger on larger cards.
_ROOMY_MB = 1536
_TIGHT_MB = 256
_PATIENCE_S = 20
_POLL_S = 0.2
# A job ends by itself after this long, in case the doctor is killed.
_HOLD_S = 90


def check(settings: Settings) -> Iterator[Finding]:
    try:
        with (
            _queue(settings) as (service, host),
            Client(service.url) as client,
            contextlib.closing(_Trial(service, client, host)) as trial,
        ):
            yield from trial.run()
    except Error as error:
        yield Finding("trial", "problem", str(error))


@contextlib.contextmanager
def _queue(settings: Settings) -> Iterator[tuple[Service, str]]:
    """Yields the queue that runs jobs on this host's cards, or else one that is started for now."""
    with contextlib.closing(Service.connect(settings)) as service:
        hosts: list[Host] = []
        with contextlib.suppress(Error):
            hosts = service.hosts()
        if host := next(filter(_serves_real_cards_here, hosts), None):
            yield service, host.name
            return
    with tempfile.TemporaryDirectory(prefix="vramq-doctor-") as folder:
        stack = Stack(replace(settings, home=Path(folder), url=None), lambda _: None)
        # The user's settings may name another queue, a port in use, or simulated cards.
        flags = {
            "no_config": 1,
            "fake_gpus": "",
            "api_listen": "",
            "devices": settings.devices or "",
        }
        try:
            options = stack.up(StackOptions(flower=False, flags=flags))
            with contextlib.closing(stack.service(options)) as service:
                yield service, options.name
        finally:
            stack.down(kill=True)


def _serves_real_cards_here(host: Host) -> bool:
    is_real = any(not card.simulated for card in host.inventory.cards)
    return is_real and host.status == "active" and host.inventory.hostname == socket.gethostname()


class _Trial:
    def __init__(self, service: Service, client: Client, host: str) -> None:
        self._service = service
        self._client = client
        self._host_name = host
        self._jobs: list[Job] = []

    def run(self) -> Iterator[Finding]:
        host = self._host()
        for each in host.inventory.cards:
            if fault := host.driver_faults.get(each.uuid):
                yield Finding("health", "problem", f"gpu{each.index} was taken out: {fault}.")
        job = self._start(_ROOMY_MB)
        info = job.info()
        [card] = [card for card in host.inventory.cards if [card.index] == info.gpus]
        if problem := why_not_on(card, job.logs()):
            yield Finding("trial", "problem", f"On gpu{card.index}, {problem}. {REPORT_THIS}")
            return
        yield Finding("trial", "ok", f"A job ran on gpu{card.index}, which it had booked.")
        memory = self._check_memory(job)
        yield memory
        yield self._check_release(job, card)
        if memory.verdict == "ok":
            yield self._check_enforcement(card)

    def close(self) -> None:
        for job in self._jobs:
            job.cancel()

    def _start(self, vram_mb: int, enforce: bool = False) -> Job:
        """Returns a job once it holds its VRAM, or has ended."""
        job = self._client.submit(
            holder_command(_HELD_MB, _HOLD_S),
            name="vramq doctor",
            vram=vram_mb,
            host=self._host_name,
            enforce=enforce,
            retry_oom=False,
            cwd=os.sep,
        )
        self._jobs.append(job)
        _until(lambda: _has_ended(job) or "}" in job.logs())
        if not (info := job.info()).started_at:
            raise Error(
                f"A job of {vram_mb} MiB did not start within {_PATIENCE_S} s"
                f"{f' ({info.reason})' if info.reason else ''}. "
                "See `vramq gpus`, and try again when a card has room."
            )
        return job

    def _check_memory(self, job: Job) -> Finding:
        if not _until(lambda: (job.info().peak_vram_mb or 0) >= _HELD_MB):
            seen = job.info().peak_vram_mb or 0
            return Finding(
                "memory",
                "warning",
                f"A job held {_HELD_MB} MiB, but {seen} MiB were traced to it, so --enforce and "
                "--vram auto will not work well. In a container, share the host's pids.",
            )
        peak_mb = job.info().peak_vram_mb
        return Finding(
            "memory",
            "ok",
            f"A job held {_HELD_MB} MiB, and {peak_mb} MiB were measured with its context.",
        )

    def _check_release(self, job: Job, card: Card) -> Finding:
        def used_mb() -> int:
            return self._host().card_reading(card).used_mb

        _until(lambda: used_mb() >= _HELD_MB)
        before_mb = used_mb()
        job.cancel()
        if _until(lambda: _has_ended(job) and used_mb() <= before_mb - _HELD_MB):
            return Finding(
                "release", "ok", f"Its exit took the card from {before_mb} to {used_mb()} MiB."
            )
        return Finding(
            "release",
            "problem",
            f"The card had {before_mb} MiB in use, and {used_mb()} MiB after the job's end. "
            f"Other work on the card can cause this. If there is none: {REPORT_THIS}",
        )

    def _check_enforcement(self, card: Card) -> Finding:
        if card.exclusive:
            return Finding("enforce", "ok", "In exclusive mode, a job has its whole card anyway.")
        job = self._start(_TIGHT_MB, enforce=True)
        _until(lambda: _has_ended(job))
        reason = job.info().reason or ""
        if reason.startswith("stopped at"):
            return Finding("enforce", "ok", f"An overrun was {reason.partition('. ')[0]}.")
        return Finding(
            "enforce",
            "warning",
            f"A job that held {_HELD_MB} MiB with {_TIGHT_MB} booked was not stopped for it"
            f"{reason and f' ({reason})'}. In a container, share the host's pids.",
        )

    def _host(self) -> Host:
        return next(host for host in self._service.hosts() if host.name == self._host_name)


def _has_ended(job: Job) -> bool:
    return job.info().state in FINAL_STATES


def _until(condition: Callable[[], bool]) -> bool:
    give_up_at = time.monotonic() + _PATIENCE_S
    while not condition():
        if time.monotonic() > give_up_at:
            return False
        time.sleep(_POLL_S)
    return True
