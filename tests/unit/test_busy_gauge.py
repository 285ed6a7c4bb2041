"""How an agent finds out how busy each job keeps its card, from the card's figure alone."""

import pytest

from vramq.gpu_worker.agent.busy_gauge import BusyGauge, parts_of


class Card:
    def __init__(self):
        self.now, self.gauges = 0, {}

    def start(self, name, usual=None):
        self.gauges[name] = BusyGauge(usual, 0, self.now)
        return self.gauges[name]

    def read(self, percent, seconds, cores=1):
        for _ in range(2 * seconds):
            self.now += 0.5
            parts = parts_of(percent, self.gauges)
            for name, gauge in self.gauges.items():
                gauge.note([parts[name]] if name in parts else [], cores * self.now, self.now)


def figure(gauge):
    return gauge.percent, gauge.basis


# Description: the kind's figure, the card's readings with their seconds, and the job's figure.
ALONE = {
    "a moment is too short": (None, [(80, 1)], (None, None)),
    "a first figure": (None, [(80, 2)], (80, "early")),
    "a figure for its kind": (None, [(80, 10)], (80, "settled")),
    "loading data is not being light": (None, [(30, 1), (0, 200)], (None, None)),
    "nor does it lower the figure": (None, [(30, 1), (0, 200), (100, 10)], (90, "settled")),
    "a job that never uses its card": (None, [(0, 301)], (0, "early")),
    "a figure below its kind's waits": (90, [(10, 200)], (10, "early")),
    "until the job has surely started": (90, [(10, 301)], (10, "settled")),
    "pauses count once it has started": (None, [(100, 60), (0, 60)], (50, "settled")),
}


@pytest.mark.parametrize(("usual", "readings", "expected"), ALONE.values(), ids=ALONE)
def test_a_job_alone(usual, readings, expected):
    card = Card()
    gauge = card.start("job", usual)
    for percent, seconds in readings:
        card.read(percent, seconds)
    assert figure(gauge) == (pytest.approx(expected[0], abs=5), expected[1])


def test_a_job_that_only_polls_is_soon_known_to_be_light():
    card = Card()
    gauge = card.start("job")
    card.read(0, 11, cores=0.05)
    assert figure(gauge) == (0, "early")


def test_a_new_kind_gets_what_the_card_has_gained():
    card = Card()
    first = card.start("first")
    card.read(30, 10)
    second = card.start("second")
    card.read(80, 10)
    assert (figure(first), figure(second)) == ((30, "settled"), (50, "settled"))
    assert (first.slowed_s, second.slowed_s) == (0, 0)


def test_jobs_of_a_known_kind_divide_the_reading():
    card = Card()
    gauges = [card.start(name, usual=10) for name in "abc"]
    card.read(60, 10)
    assert {figure(gauge) for gauge in gauges} == {(20, "settled")}


def test_a_saturated_card_hides_figures_and_slows_its_jobs_by_their_sum():
    card = Card()
    first = card.start("first")
    card.read(90, 10)
    second = card.start("second", usual=60)
    card.read(100, 300)
    assert (figure(first), figure(second)) == ((90, "settled"), (60, "assumed"))
    assert 95 <= first.slowed_s == second.slowed_s <= 100


def test_a_card_with_idle_time_slows_nobody():
    card = Card()
    gauges = [card.start(name, usual=16) for name in "abcdef"]
    card.read(96, 60)
    assert {(*figure(gauge), gauge.slowed_s) for gauge in gauges} == {(16, "settled", 0)}


def test_jobs_that_saturate_a_card_against_their_figures_are_taken_to_be_fully_busy():
    card = Card()
    gauges = [card.start(name, usual=10) for name in "abcde"]
    card.read(50, 15)
    card.read(100, 100)
    assert {figure(gauge) for gauge in gauges} == {(100, "assumed")}
    assert 76 <= gauges[0].slowed_s <= 80
    card.read(50, 15)
    assert figure(gauges[0]) == (10, "assumed")
