"""Draws what ran on each card. It needs the `plot` extra."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from vramq.scheduler.simulator.engine import Simulation

_COLOURS = {1: "#bbbbbb", 2: "#88ccee", 3: "#4477aa", 4: "#ee7733", 5: "#cc3311"}
_MOST_LABELS = 32

_Box = list[tuple[float, float]]


def draw(simulations: Sequence[Simulation], path: Path) -> None:
    """Draws a panel for each simulation, with a lane for each card."""
    cards = [(h.name, card) for h in simulations[0].hosts.values() for card in h.inventory.cards]
    height = min(12, 1.5 + 0.3 * len(cards))
    figure = Figure(figsize=(12, height * len(simulations)), layout="constrained")
    panels = figure.subplots(len(simulations), sharex=True, squeeze=False)[:, 0]
    step = 1 + len(cards) // _MOST_LABELS
    for panel, simulation in zip(panels, simulations, strict=True):
        boxes = list(_boxes(simulation))
        colours = [_COLOURS[priority] for _, priority in boxes]
        shapes = [box for box, _ in boxes]
        panel.add_collection(
            PolyCollection(shapes, facecolors=colours, edgecolors="w", linewidths=0.2)
        )
        panel.set(xlim=(0, max(simulation.now, 1) / 3600), ylim=(max(len(cards), 1), 0))
        panel.set(title=simulation.policy.strategy, xlabel="hours")
        labels = [f"{host}:{card.index}" for host, card in cards[::step]]
        panel.set_yticks([n + 0.5 for n in range(0, len(cards), step)], labels, parse_math=False)
    keys = [Patch(color=colour, label=f"priority {level}") for level, colour in _COLOURS.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.savefig(path)


def _boxes(simulation: Simulation) -> Iterator[tuple[_Box, int]]:
    """Yields a box for each booking, as high as its share of the card, in the first free gap."""
    cards = [card for host in simulation.hosts.values() for card in host.inventory.cards]
    lanes = {card.uuid: (lane, card.capacity_mb) for lane, card in enumerate(cards)}
    taken: dict[str, list[tuple[float, float, float]]] = defaultdict(list)
    runs = [(run, job.task.priority) for job in simulation.jobs.values() for run in job.runs]
    for run, priority in sorted(runs, key=lambda pair: pair[0].start_s):
        start, end = run.start_s, simulation.now if run.end_s is None else run.end_s
        for booking in (booking for member in run.members for booking in member.bookings):
            lane, capacity_mb = lanes[booking.uuid]
            share, top = booking.vram_mb / capacity_mb, 0.0
            others = taken[booking.uuid] = sorted(o for o in taken[booking.uuid] if o[2] > start)
            for low, high, _ in others:
                if top + share > low + 1e-9:
                    top = max(top, high)
            top = min(top, 1 - share)
            others.append((top, top + share, end))
            xs, ys = (start / 3600, end / 3600), (lane + 0.9 * top, lane + 0.9 * (top + share))
            yield [(xs[0], ys[0]), (xs[1], ys[0]), (xs[1], ys[1]), (xs[0], ys[1])], priority
