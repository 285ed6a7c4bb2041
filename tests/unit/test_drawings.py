"""The plot of a sweep, and the timeline of the cards."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.builders import busy_host, host, running
from vramq.broker.model.reports import Trial
from vramq.broker.model.usage import Holding
from vramq.client import results
from vramq.dashboard import plot, rendering, timeline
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


def drawing_of(holdings, on=None, hours=24, now=24 * HOUR):
    return timeline.draw(Timeline(now - hours * HOUR, now, [on or host()], holdings, []))


def boxes(holdings, on=None):
    return drawing_of(holdings, on).rows["a0"].boxes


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
    assert {(len(box.span.jobs), round(box.height)) for box in drawn} == {(120, 50)}


@pytest.mark.parametrize("hours", [1, 24, 168])
def test_a_short_job_before_a_long_one_is_drawn_as_it_was(hours):
    start = 24 * HOUR - 600_000
    held = [
        Holding(1, "ada", start, start + 90_000, "a0", 24576, None),
        Holding(2, "ada", start + 90_000, None, "a0", 24576, None),
    ]
    short, long = sorted(drawing_of(held, hours=hours).rows["a0"].boxes, key=lambda b: b.left)
    assert (short.span[1:5], short.height) == (({1}, start, start + 90_000, 24576), 100)
    assert (long.span.jobs, long.bottom, long.height) == ({2}, 0, 100)


RUNS = st.tuples(
    st.sampled_from(["ada", "bo"]),
    st.one_of(st.integers(0, 10 * HOUR), st.integers(0, 200 * HOUR)),
    st.one_of(st.integers(0, 200_000), st.integers(0, 50 * HOUR)),
    st.sampled_from(["a0", "a0", "gone", None]),
    st.sampled_from([1, 6000, 24576]),
)


@given(st.lists(RUNS, max_size=20), st.sampled_from([1, 24, 168]))
def test_every_job_is_found_with_its_start_end_and_booking(runs, hours):
    now = 1000 * HOUR
    held = [
        Holding(job, owner, now - ago, now - ago + ms if ms < ago else None, card, mb, None)
        for job, (owner, ago, ms, card, mb) in enumerate(runs, 1)
        if ago - ms <= hours * HOUR
    ]
    drawing = drawing_of(held, hours=hours, now=now)
    for each in held:
        assert timeline.listed(drawing.found, timeline.HoldingFilter(job=each.job)) == [each]
        if not each.card:
            continue
        own = [box for box in drawing.rows[each.card].boxes if each.job in box.span.jobs]
        span, end = own[0].span, each.end or now
        assert all(0 <= box.bottom <= box.bottom + box.height <= 100.001 for box in own)
        assert own[0].left <= drawing.left(each.start)
        assert own[-1].left + own[-1].width >= drawing.left(end) - 0.001
        if span.is_mean:
            behind_box = timeline.HoldingFilter(None, each.card, span.owner, span.start, span.end)
            assert each in timeline.listed(drawing.found, behind_box)
        else:
            assert span[:5] == (each.owner, {each.job}, each.start, end, each.booked_mb)


def test_no_two_owners_have_one_colour():
    assert len(set(rendering.hues([f"user{n}" for n in range(40)]).values())) == 40
