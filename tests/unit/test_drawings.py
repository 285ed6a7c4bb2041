"""The plot of a sweep, and the timeline of the cards."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.builders import busy_host, host, running
from vramq.broker.model.reports import Trial
from vramq.broker.model.usage import Holding
from vramq.client import results
from vramq.dashboard import plot, timeline
from vramq.service.models import Timeline

HOUR = 3_600_000


def plotted(params, losses, x=""):
    trials = [
        Trial(id, "complete", {"p": param}, {"loss": loss}, None, id * HOUR, None)
        for id, (param, loss) in enumerate(zip(params, losses, strict=True), 1)
    ]
    rows = results.rows(trials, "id", False)
    return plot.draw(rows, {trial.id: trial for trial in trials}, ["p"], ["loss"], x, "")


@pytest.mark.parametrize(
    ("params", "x", "lefts", "ticks"),
    [
        (["1", "2", "5"], "", [5, 27.5, 95], ["1", "2", "3", "4", "5"]),
        (["1e-3", "0.01", "0.1"], "", [5, 50, 95], ["0.001", "0.01", "0.1"]),
        (["sgd", "adam", "sgd"], "", [20, 80, 20], ["sgd", "adam"]),
        (["7", "7", "7"], "p", [50, 50, 50], ["7"]),
    ],
)
def test_an_axis_suits_its_values(params, x, lefts, ticks):
    drawn = plotted(params, [3, 1, 2], x)
    assert [(point.x, point.y) for point in drawn.points] == [*zip(lefts, [95, 5, 50], strict=True)]
    assert [text for _, text in drawn.x.ticks] == ticks


def test_a_plot_over_time_leaves_out_what_is_no_number():
    drawn = plotted("abcd", [1, "nan", None, 2], plot.TIME)
    assert [(point.job, point.x) for point in drawn.points] == [(1, 5), (4, 95)]
    assert plotted("ab", ["diverged", None]) is None


@given(st.lists(st.floats(), min_size=1, max_size=4))
def test_any_numbers_stay_inside_the_plot(numbers):
    drawn = plotted([*map(str, numbers), "1"], [*numbers, 1], "p")
    assert all(0 <= value <= 100 for point in drawn.points for value in (point.x, point.y))


def boxes(holdings, on=None):
    drawing = timeline.draw(Timeline(0, 24 * HOUR, [on or host()], holdings, []))
    return drawing.rows[0].boxes


def test_jobs_that_share_a_card_are_piled_up_and_go_on_until_their_limit():
    held = [
        Holding(1, "ada", -HOUR, 8 * HOUR, "a0", 12288, 3072),
        Holding(2, "bob", 4 * HOUR, None, "a0", 6144, None),
    ]
    card = busy_host(running(2, {"a0": 6}, owner="bob", ends_by=28 * 3600))
    assert [
        (b.span.jobs, b.span.used_mb, b.span.is_expected, *b[1:]) for b in boxes(held, card)
    ] == [
        ({1}, 3072, False, 0, 25, 0, 50),
        ({2}, None, False, 12.5, 12.5, 50, 25),
        ({2}, None, False, 25, 50, 0, 25),
        ({2}, None, True, 75, 12.5, 0, 25),
    ]


def test_short_jobs_are_added_up_by_owner():
    held = [Holding(n, "ada", n * 2000, n * 2000 + 1000, "a0", 24576, None) for n in range(43_200)]
    drawn = boxes(held)
    assert len(drawn) == 360
    assert {(len(box.span.jobs), box.height) for box in drawn} == {(120, 50)}
