import json
import os

import numpy as np
import pytest

import vramq


class Hostile:
    def item(self):
        raise RuntimeError("item")

    def __str__(self):
        raise RuntimeError("str")


def circular():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "recorded"),
    [
        (np.float32(0.5), 0.5),
        (np.bool_(True), True),
        (np.array([2.0]), 2.0),
        ({np.int64(1): np.float32(0.5)}, {"1": 0.5}),
        ({(1, 2): [np.int8(3)]}, {"[1, 2]": [3]}),
        (np.array([1, 2]), "[1 2]"),
        (circular(), [[["…"]]]),
        (Hostile(), "<Hostile>"),
        pytest.param(10**5000, "<int>", id="huge"),
    ],
)
def test_any_figure_is_recorded_beside_the_others(value, recorded, tmp_path, monkeypatch):
    monkeypatch.setenv("VRAMQ_REPORT", str(tmp_path / "report"))
    vramq.report({"step": 7}, value=value)
    assert json.loads((tmp_path / "report").read_text()) == {"value": recorded, "step": 7}


def test_progress_that_is_no_number_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setenv("VRAMQ_PROGRESS", str(tmp_path / "progress"))
    for fraction in (None, "half", float("nan"), Hostile(), np.float32(0.25)):
        vramq.progress(fraction)
    assert (tmp_path / "progress").read_text() == "0.250000 \n"


def test_a_fifo_does_not_hang_the_job(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "report")
    monkeypatch.setenv("VRAMQ_REPORT", str(tmp_path / "report"))
    assert vramq.report(loss=1) is None
