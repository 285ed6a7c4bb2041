"""The history of a job's figures."""

import json
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from vramq.broker.model.curves import MOST_POINTS, MOST_POINTS_PER_FIGURE, History
from vramq.dashboard import plot
from vramq.gpu_worker.worker.figures import Figures


def history_of(reports, history=None):
    history = history or History()
    for report in reports:
        history.add(report)
    return history


def test_many_reports_keep_their_ends_and_an_even_sample_and_a_rare_figure_whole():
    reports = ({"loss": n} | ({} if n % 20_000 else {"val": -n}) for n in range(200_000))
    points = history_of(reports).points()
    steps = [step for step, _ in points["loss"]]
    assert MOST_POINTS_PER_FIGURE / 2 <= len(steps) <= MOST_POINTS_PER_FIGURE
    assert (steps[0], steps[-1]) == (0, 199_999)
    assert max(after - before for before, after in pairwise(steps)) < 800
    assert points["val"] == [(n, -n) for n in range(0, 200_000, 20_000)]


def test_many_figures_share_one_bound():
    reports = ({f"f{k}": n for k in range(n // 5)} for n in range(1000))
    assert sum(map(len, history_of(reports).points().values())) <= MOST_POINTS


def test_a_resumed_job_replaces_the_steps_that_it_repeats():
    first = history_of({"step": n, "loss": 1} for n in range(5))
    again = [{"step": 3.0, "loss": "nan", "note": "text"}, {"val": 7, "ok": True}]
    assert history_of(again, History.loads(first.dumps())).points() == {
        "loss": [(0, 1), (1, 1), (2, 1), (3, "nan")],
        "val": [(3, 7)],
    }


@given(st.lists(st.tuples(st.integers(0, 20), st.integers())))
def test_steps_rise_and_the_last_report_is_kept(reports):
    points = history_of({"step": step, "a": value} for step, value in reports).points().get("a", [])
    assert [step for step, _ in points] == sorted({step for step, _ in points})
    assert points[-1:] == reports[-1:]


def test_a_worker_that_restarts_counts_no_report_twice_and_a_new_attempt_goes_on(tmp_path):
    def read(stored, token):
        figures = Figures(str(path))
        figures.continue_from(History.loads(stored), token)
        return json.loads(figures.current()), figures.new_history()

    path = tmp_path / "report"
    path.write_text('{"a": 1, "b": 1}\n{"a": 2}\n{"a": 2}\n{"a": ')
    _, stored = read(None, "first")
    path.write_text(path.read_text() + "3}\n")
    last, stored = read(stored, "first")
    assert last == {"a": 3, "b": 1}
    path.write_text('{"a": 4}\n')
    points = History.loads(read(stored, "second")[1]).points()
    assert points["a"] == [*enumerate([1, 2, 2, 3, 4])]


def test_curves_share_their_axes_and_name_what_has_no_place():
    curves = {1: {"a": [(0, 100), (10, 1)]}, 2: {"a": [(0, 10), (5, 0), (10, "nan")]}}
    drawn = plot.draw_curves(curves, "", is_log=True)
    assert [line.path for line in drawn.lines] == ["M5.0 5.0L95.0 95.0", "M5.0 50.0"]
    assert drawn.gaps == [2]
    assert plot.draw_curves({1: {"a": [(0, -1), (1, -2)]}}, "a", is_log=True).lines == []


def test_a_step_may_be_a_fraction():
    history = History()
    for step in (0.5, 1.0, 1.5):
        history.add({"step": step, "loss": 2})
    assert history.points() == {"loss": [(0.5, 2), (1, 2), (1.5, 2)]}
