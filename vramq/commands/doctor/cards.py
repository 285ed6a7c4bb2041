"""The checks of `doctor --gpu` that ask NVML and CUDA directly, and need no queue."""

import contextlib
import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from itertools import groupby
from operator import attrgetter

from vramq.broker.model.hosts import Card
from vramq.broker.text import count
from vramq.commands.doctor import cuda_holder
from vramq.commands.doctor.findings import Finding
from vramq.gpu_worker.agent.devices import Device
from vramq.gpu_worker.agent.discovery import Discovery
from vramq.gpu_worker.agent.health import FaultHistory, problem_of
from vramq.gpu_worker.agent.probes import HANGS, HUNG_AFTER_S, Answer, Probe
from vramq.gpu_worker.worker import variables

REPORT_THIS = "Please send this report to vramq's maintainers."
_CUDA_TIMEOUT_S = 30
_AT_ONCE = 8


def holder_command(size_mb: int, seconds: int) -> list[str]:
    return [sys.executable, "-I", "-S", cuda_holder.__file__, str(size_mb), str(seconds)]


def why_not_on(card: Card, holders_output: str) -> str | None:
    """Returns what went wrong, unless the holder saw this card and no other."""
    lines = [line for line in holders_output.splitlines() if line.startswith('{"')]
    seen = json.loads(lines[0]) if lines else {"error": "CUDA crashed or did not answer"}
    if "error" in seen:
        return str(seen["error"])
    if seen["uuids"] != [card.uuid.partition("-")[2]]:
        return f"CUDA showed {', '.join(seen['uuids']) or 'no card'} in place of {card.uuid}"
    return None


def check(found: Discovery) -> Iterator[Finding]:
    yield _versions()
    for device in found.devices:
        yield from map(_describe, device.cards)
        yield _check_health(device)
    if found.links:
        yield _describe_links(found)
    yield _check_pinning(found)


def _versions() -> Finding:
    packages = [f"{name} {metadata.version(name)}" for name in ("vramq", "nvidia-ml-py")]
    system = [f"Python {platform.python_version()}", platform.platform()]
    return Finding("software", "ok", f"{', '.join(packages + system)}.")


def _describe(card: Card) -> Finding:
    traits = {
        f"{card.capacity_mb} MiB": True,
        f"a MIG instance of gpu{card.parent}": card.is_mig,
        "in exclusive mode": card.exclusive,
        "in the host's RAM": card.unified,
    }
    detail = ", ".join([card.model, *(text for text, applies in traits.items() if applies)])
    return Finding(f"gpu{card.index}", "ok", f"{detail}.")


def _check_health(device: Device) -> Finding:
    with contextlib.closing(Probe(device)) as probe:
        probe.ask()
        answer = probe.collect(time.monotonic() + HUNG_AFTER_S) or Answer(HANGS)
    name, health = f"gpu{device.position}", answer.health
    if health is None:
        return Finding("health", "problem", f"{name}: {(answer.trouble or HANGS).text}.")
    if problem := problem_of(health) or FaultHistory().note([], health, 0).fault:
        return Finding("health", "problem", f"{name}: {problem}.")
    is_reported = {
        "Xids": answer.hears_xids,
        "ECC errors": health.ecc_errors is not None,
        "remapping": health.remapping_failed is not None,
        "the recovery action": health.recovery_action is not None,
        "the fabric": health.fabric_is_ready is not None,
    }
    reported = ", ".join(what for what, is_so in is_reported.items() if is_so) or "no fault"
    return Finding("health", "ok", f"{name} shows no fault now. Its driver can report {reported}.")


def _describe_links(found: Discovery) -> Finding:
    by_label = groupby(sorted(found.links, key=lambda link: -link.score), attrgetter("label"))
    kinds = [
        f"{label} between {', '.join(f'{link.first}-{link.second}' for link in links)}"
        for label, links in by_label
    ]
    return Finding("links", "ok", f"{'; '.join(kinds)}. `nvidia-smi topo -m` should agree.")


def _check_pinning(found: Discovery) -> Finding:
    def try_card(card: Card) -> str | None:
        by_uuid = variables.may_be_misnumbered([card], found.first_doubtful)
        env = os.environ | variables.pinning([card], by_uuid)
        output = ""
        with contextlib.suppress(subprocess.TimeoutExpired):
            output = subprocess.run(
                holder_command(0, 0),
                env=env,
                capture_output=True,
                text=True,
                timeout=_CUDA_TIMEOUT_S,
            ).stdout
        problem = why_not_on(card, output)
        return problem and f"gpu{card.index}: {problem}"

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        problems = [*filter(None, pool.map(try_card, found.cards))]
    if problems:
        return Finding("pinning", "problem", f"{'; '.join(problems)}. {REPORT_THIS}")
    cards = count(len(found.cards), "card")
    return Finding("pinning", "ok", f"CUDA opened the right card, and no other, for {cards}.")
