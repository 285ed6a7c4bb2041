"""Jobs that keep a stand-in card busy, on a live stack."""

import pytest

from tests.support.nvml import StandIn
from tests.support.processes import until

pytestmark = pytest.mark.slow


@pytest.fixture
def nvml(tmp_path):
    nvml = StandIn(tmp_path / "nvml")
    nvml.set_cards({})
    return nvml


@pytest.fixture
def site(new_site, nvml):
    return new_site(**nvml.variables).up(cards=None)


@pytest.fixture
def train(site, nvml):
    def submit(percent, work, **options):
        options = {"vram": "2G", "env": nvml.variables} | options
        return site.submit(*nvml.trainer(1000, percent, work), **options)

    return submit


def test_busy_trials_take_turns_and_everything_says_so(site, train, gate):
    first, second = train(100, gate), train(100, gate)
    until(lambda: "would not pay: its load is 100%" in site.run("why", second.id).stdout)
    assert "100% of a card's time, as measured" in site.run("show", first.id).stdout
    assert (site.json("gpus")[0]["load_percent"], second.info().state) == (100, "queued")
    gate.touch()
    assert second.wait(60).started_at >= first.wait(60).finished_at
    assert site.json("usage")[0]["busy_share"] == pytest.approx(1)


def test_light_trials_fill_the_card(site, train, gate):
    jobs = [train(30, gate) for _ in range(3)]
    until(lambda: site.json("gpus")[0]["load_percent"] == 90)
    assert {job.info().state for job in jobs} == {"running"}


def test_time_lost_to_a_neighbour_does_not_count_towards_the_limit(site, train, gate):
    neighbour = train(100, gate)
    until(lambda: neighbour.info().state == "running")
    job = train(100, 9, time="14s", hold=True)
    site.run("place", job.id, "lab:0")
    assert job.wait(60).state == "complete"
    assert "which does not count towards its time limit" in site.run("show", job.id).stdout
