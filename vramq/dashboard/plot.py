"""Lays out a sweep's plot, curves and a job's VRAM chart, for an SVG whose box is 100 by 100."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from vramq.broker.model.curves import NOT_FINITE, STEP, Curves
from vramq.broker.model.jobs import JobRecord
from vramq.broker.model.reports import Trial
from vramq.client.results import as_number, first_figure
from vramq.dashboard.rendering import cell, exact_time

TIME = "(time)"

_MOST_POINTS = 2000
_MOST_TICKS = 6
# An axis is logarithmic if its largest value is at least this many times its smallest.
_LOG_RANGE = 100
_MARGIN = 5
_HEADROOM = 1.1


class Axis(NamedTuple):
    name: str
    choices: list[str]
    positions: list[float]
    ticks: list[tuple[float, str]]
    is_log: bool = False


class Point(NamedTuple):
    job: int
    x: float
    y: float
    label: str


class Plot(NamedTuple):
    x: Axis
    y: Axis
    points: list[Point]
    left_out: int
    not_finite: list[int]
    """The jobs whose figure is NaN or infinite, and so has no place."""


def draw(
    rows: Sequence[dict[str, Any]],
    trials: Mapping[int, Trial],
    params: list[str],
    figures: list[str],
    x: str,
    y: str,
) -> Plot | None:
    """Returns None while no job has reported a number."""
    numeric = [name for name in figures if any(_finite(row[name]) is not None for row in rows)]
    if not numeric:
        return None
    y = y if y in numeric else first_figure(numeric) or numeric[0]
    others = [*params, *numeric, TIME]
    varied = (name for name in params if any(row[name] != rows[0][name] for row in rows))
    x = x if x in others else next(varied, TIME)
    pairs: dict[int, tuple[Any, Any]] = {
        row["id"]: (trials[row["id"]].finished_at if x == TIME else row[x], _finite(row[y]))
        for row in rows
    }
    known = sorted(job for job, pair in pairs.items() if None not in pair)
    jobs = known[:: math.ceil(len(known) / _MOST_POINTS) or 1]
    across, up = [pairs[job][0] for job in jobs], [pairs[job][1] for job in jobs]
    text = exact_time if x == TIME else cell
    x_axis, y_axis = _axis(x, others, across, text), _axis(y, numeric, up, cell)
    points = [
        Point(job, left, bottom, f"Job {job}: {x} {text(pairs[job][0])}, {y} {cell(pairs[job][1])}")
        for job, left, bottom in zip(jobs, x_axis.positions, y_axis.positions, strict=True)
    ]
    not_finite = sorted(row["id"] for row in rows if row[y] in NOT_FINITE)
    return Plot(x_axis, y_axis, points, len(known) - len(jobs), not_finite)


class Line(NamedTuple):
    job: int
    path: str
    end: tuple[float, float]
    label: str


class CurvePlot(NamedTuple):
    x: Axis
    y: Axis
    lines: list[Line]
    gaps: list[int]
    """The jobs with values that have no place: not finite, or on a log scale not above zero."""


def draw_curves(by_job: Mapping[int, Curves], name: str, is_log: bool) -> CurvePlot | None:
    """Returns None while no job has reported a number twice."""
    names = [*dict.fromkeys(n for each in by_job.values() for n in each if len(each[n]) > 1)]
    if not names:
        return None
    name = name if name in names else names[0]
    lowest = 0 if is_log else -math.inf
    curves = {job: each[name] for job, each in by_job.items() if name in each}
    shown = {
        job: [(step, v) for step, v in points if not isinstance(v, str) and v > lowest]
        for job, points in curves.items()
    }
    points = [point for each in shown.values() for point in each]
    x_axis = _axis(STEP, [], [step for step, _ in points], cell, is_log=False)
    y_axis = _axis(name, names, [value for _, value in points], cell, is_log=is_log)
    places, lines = zip(x_axis.positions, y_axis.positions, strict=True), []
    for job, each in shown.items():
        if own := [(x, round(100 - y, 2)) for x, y in itertools.islice(places, len(each))]:
            label = f"Job {job}: {cell(each[-1][1])} at step {each[-1][0]:,}"
            lines.append(Line(job, "M" + "L".join(f"{x} {y}" for x, y in own), own[-1], label))
    gaps = sorted(job for job in curves if len(shown[job]) < len(curves[job]))
    return CurvePlot(x_axis, y_axis._replace(is_log=is_log), lines, gaps)


def _axis(
    name: str,
    choices: list[str],
    values: list[Any],
    text: Callable[[Any], str],
    is_log: bool | None = None,
) -> Axis:
    """Unless `is_log` says, the scale is logarithmic if the values span a wide range."""
    numbers = [number for number in map(_finite, values) if number is not None]
    if len(numbers) < len(values) or not values:
        places = {label: n for n, label in enumerate(dict.fromkeys(map(cell, values)))}
        place = _scale(-0.25, len(places) - 0.75)
        ticks = [(place(n), label) for label, n in places.items()]
        every = math.ceil(len(ticks) / _MOST_TICKS) or 1
        return Axis(name, choices, [place(places[cell(v)]) for v in values], ticks[::every])
    low, high = min(numbers), max(numbers)
    if 0 < low * _LOG_RANGE <= high and name != TIME if is_log is None else is_log:
        place = _scale(math.log10(low), math.log10(high))
        powers = range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)
        every = math.ceil(len(powers) / _MOST_TICKS) or 1
        marks = [10.0**n for n in powers[::every]] if len(powers) > 1 else _round_numbers(low, high)
        ticks = [(place(math.log10(mark)), f"{mark:g}") for mark in marks if mark > 0]
        return Axis(name, choices, [place(math.log10(n)) for n in numbers], ticks, is_log=True)
    place = _scale(low, high)
    marks = sorted({low, high}) if name == TIME else _round_numbers(low, high)
    ticks = [(place(n), text(n) if name == TIME else f"{n:.12g}") for n in marks]
    return Axis(name, choices, [*map(place, numbers)], ticks)


def _scale(low: float, high: float) -> Callable[[float], float]:
    # Halves keep the difference of two huge numbers finite.
    span = high / 2 - low / 2
    if not span:
        return lambda _: 50
    return lambda value: round(_MARGIN + (value / 2 - low / 2) / span * (100 - 2 * _MARGIN), 2)


def _round_numbers(low: float, high: float) -> list[float]:
    least_step = high / _MOST_TICKS - low / _MOST_TICKS
    if least_step < 1e-300:
        return [low]
    power = 10.0 ** math.floor(math.log10(least_step))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least_step)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _finite(value: Any) -> float | None:
    number = as_number(value)
    return number if number is not None and math.isfinite(number) else None


class Chart(NamedTuple):
    used: str
    booked: str
    top_mb: float
    start: int
    end: int


def draw_vram(job: JobRecord, history: Sequence[tuple[int, int]], now: int) -> Chart | None:
    """Returns the chart of rank 0 in each attempt, or None if the job never had a card."""
    spans = [
        (each.started_at, each.finished_at or now, max(b.vram_mb for b in each.members[0].bookings))
        for each in job.attempts
        if each.started_at and each.members[0].bookings
    ]
    if not spans:
        return None
    start, end = spans[0][0], max(spans[-1][1], spans[0][0] + 1)
    top_mb = _HEADROOM * max(*(mb for *_, mb in spans), *(mb for _, mb in history), 1)

    def x(at: int) -> str:
        return f"{100 * (at - start) / (end - start):.2f}"

    def y(vram_mb: int) -> str:
        return f"{100 - 100 * vram_mb / top_mb:.2f}"

    used = []
    for begun, ended, _ in spans:
        if points := [(at, mb) for at, mb in history if begun <= at <= ended]:
            steps = "".join(f"H{x(at)}V{y(mb)}" for at, mb in points)
            used.append(f"M{x(points[0][0])} 100{steps}H{x(ended)}V100")
    booked = (f"M{x(begun)} {y(mb)}H{x(ended)}" for begun, ended, mb in spans)
    return Chart("".join(used), "".join(booked), top_mb, start, end)
