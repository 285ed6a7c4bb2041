"""The `vramq_*` metrics for Prometheus. Labels are states, priorities, hosts and cards only."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from vramq.broker.errors import BrokerError
from vramq.broker.model.cluster_state import PRIORITIES, Level
from vramq.broker.model.hosts import Host
from vramq.broker.model.reports import Counts, Histogram
from vramq.broker.model.states import FINAL_STATES
from vramq.service import Service
from vramq.views import cluster_views

_VRAM_PARTS = {
    "capacity": "that jobs can use",
    "booked": "booked by jobs",
    "used": "in use, by anyone",
    "outside": "used outside the queue",
    "free": "that a job could book",
}


def exposition(service: Service) -> bytes:
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_ServiceCollector(service))
    return generate_latest(registry)


class _ServiceCollector(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> list[Metric]:
        try:
            found = [*self._read()]
        except BrokerError:
            found = []
        return [GaugeMetricFamily("vramq_up", "Whether Redis answered.", bool(found)), *found]

    def _read(self) -> Iterator[Metric]:
        levels, status, counters = self._service.metrics()
        counts, now = status.counts, status.now / 1000
        yield _gauge(
            "jobs",
            "Live jobs.",
            "state",
            {state: number for state, number in counts.items() if state not in FINAL_STATES},
        )
        yield from _queue(levels, counts["queued"], now)
        yield from _counters(counters)
        leads = bool(status.scheduler_version)
        yield GaugeMetricFamily("vramq_scheduler_up", "Whether a scheduler leads.", leads)
        yield from _hosts(status.hosts, now)
        yield from _cards(status.hosts)


def _queue(levels: Mapping[int, Level], queued: int, now: float) -> Iterator[Metric]:
    every = {str(priority): levels.get(priority, Level(0, now)) for priority in PRIORITIES}
    lengths = {priority: level.jobs for priority, level in every.items()}
    oldest = {priority: max(0, now - level.since) for priority, level in every.items()}
    yield _gauge("queue_length", "Jobs that wait for room.", "priority", lengths)
    yield _gauge("queue_oldest_wait_seconds", "The longest of their waits.", "priority", oldest)
    yield GaugeMetricFamily(
        "vramq_queue_blocked",
        "Queued jobs that are held, or wait for a time, a slot or other jobs.",
        max(0, queued - sum(lengths.values())),
    )


def _counters(counters: Counts) -> Iterator[Metric]:
    ended = CounterMetricFamily("vramq_jobs_ended", "Jobs that have ended.", labels=["outcome"])
    for state, number in counters.ended.items():
        ended.add_metric([state], number)
    yield ended
    waits = HistogramMetricFamily(
        "vramq_wait_seconds", "From when a job could start to its start.", labels=["priority"]
    )
    for level, histogram in counters.waits.items():
        waits.add_metric([str(level)], _buckets(histogram), histogram.total_s)
    yield waits
    yield HistogramMetricFamily(
        "vramq_scheduler_pass_seconds",
        "The time to make and commit one plan.",
        _buckets(counters.passes),
        counters.passes.total_s,
    )


def _hosts(hosts: Sequence[Host], now: float) -> Iterator[Metric]:
    ages = {h.name: now - (h.last_heartbeat or h.registered_at) / 1000 for h in hosts}
    ages = {name: max(0, age) for name, age in ages.items()}
    yield _gauge("heartbeat_age_seconds", "Since the host's last heartbeat.", "host", ages)
    active = {host.name: cluster_views.health(host)[0] == "active" for host in hosts}
    yield _gauge("host_active", "Whether it is neither degraded nor offline.", "host", active)
    lost = {host.name: host.status == "offline" and not host.has_left for host in hosts}
    yield _gauge("host_lost", "Whether it went offline without being stopped.", "host", lost)
    broken = {host.name: len(host.inventory.broken) for host in hosts}
    yield _gauge("host_unreadable_gpus", "Cards that it could not read at all.", "host", broken)


def _cards(hosts: Sequence[Host]) -> Iterator[Metric]:
    """Yields the cards' gauges. Offline hosts are left out, as their readings would look new."""
    cards = [
        cluster_views.gpu(host, card) | {"is_faulty": bool(host.card_problem(card))}
        for host in hosts
        if host.status != "offline"
        for card in host.inventory.cards
    ]
    families: list[tuple[str, str, str, float]] = [
        (f"vram_{part}_bytes", f"VRAM {meaning}.", f"{part}_mb", 1 << 20)
        for part, meaning in _VRAM_PARTS.items()
    ]
    families.append(("gpu_busy_ratio", "Utilisation, from 0 to 1.", "busy_percent", 0.01))
    families.append(("gpu_faulty", "Whether a problem keeps jobs off it.", "is_faulty", 1))
    for name, meaning, field, unit in families:
        family = GaugeMetricFamily(f"vramq_{name}", meaning, labels=["host", "gpu"])
        for card in cards:
            if card[field] is not None:
                family.add_metric([card["host"], str(card["index"])], card[field] * unit)
        yield family


def _gauge(name: str, meaning: str, label: str, values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"vramq_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _buckets(histogram: Histogram) -> list[tuple[str, float]]:
    bounds = map(floatToGoString, histogram.counts)
    return list(zip(bounds, itertools.accumulate(histogram.counts.values()), strict=True))
