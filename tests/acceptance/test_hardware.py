"""Bad cards, and the variety of real ones, through the NVML stand-in."""

import psutil
import pytest

from tests.support.nvml import StandIn
from tests.support.processes import alive, until


def worker(site):
    return site.json("workers")["workers"][0]


def card_problems(site):
    host = site.store.hosts.find("lab")
    return [host.card_problem(card) for card in host.inventory.cards]


def test_the_jobs_of_a_lost_card_run_elsewhere_without_using_retries(new_site, nvml):
    nvml.set_cards({}, {})
    site = new_site(**nvml.variables).up(cards=None)
    site.run("drain", "lab:1")
    hangs, crashes = site.gated(), site.gated()
    first = hangs.started()
    crashes.started()
    site.run("resume", "lab")
    nvml.set_cards({"quirks": "lost"}, {})
    crashes.exit(1)

    hangs.started(2)
    assert (alive(first), hangs.job.info().gpus) == (False, [1])
    assert (crashes.job.wait(60).attempts, crashes.job.info().gpus) == (2, [1])
    found = worker(site)
    assert (found["status"], "gpu0: the driver has lost it" in found["reason"]) == (
        "degraded",
        True,
    )
    nvml.set_cards({}, {})
    until(lambda: card_problems(site) == [None, None])


def test_a_card_on_which_jobs_keep_failing_is_taken_out(new_site, nvml):
    nvml.set_cards({}, {})
    site = new_site(**nvml.variables).up(cards=None)
    command = ["sh", "-c", "[ $CUDA_VISIBLE_DEVICES = 1 ]"]
    for _ in range(3):
        site.submit(*command, retries=1).result(60)
    assert site.submit(*command).wait(60).state == "complete"
    found = worker(site)
    assert (found["status"], "gpu0: taken out" in found["reason"]) == ("degraded", True)
    site.run("resume", "lab:0")
    assert site.submit("true").wait(60).gpus == [0]


def test_nvml_that_hangs_or_crashes_costs_only_that_card_and_no_job(new_site, nvml):
    nvml.set_cards({}, {}, {})
    site = new_site(**nvml.variables).up(cards=None)
    running = site.gated(gpus=2)
    pid = running.started()
    nvml.set_cards({"quirks": "hang"}, {"quirks": "crash"}, {})
    until(lambda: card_problems(site) == ["NVML hangs on it", "NVML crashes on it", None])
    assert site.submit("true").wait(60).gpus == [2]
    assert (alive(pid), running.job.info().attempts) == (True, 1)


def test_cards_that_cannot_be_used_are_left_out_at_the_start(new_site, nvml):
    nvml.set_cards(*({"quirks": quirk} for quirk in ("mig", "lost", "crash", "hang", "")))
    site = new_site(**nvml.variables)
    printed = site.run("up", "--no-flower", "--devices", "0,1,2,3,4").stdout
    for index, text in enumerate(["it is in MIG mode", "the driver has", "NVML cra", "NVML hangs"]):
        assert f"gpu{index} is left out: {text}" in printed
    assert (site.submit("true").wait(60).gpus, worker(site)["status"]) == ([4], "degraded")


@pytest.mark.parametrize("quirk", ["no-figures", "foreign-pids", "an old driver"])
def test_without_per_process_figures(new_site, tmp_path, gate, quirk):
    nvml = StandIn(tmp_path / "nvml", old_driver=quirk == "an old driver")
    nvml.set_cards({"quirks": quirk, "reserved": 600})
    site = new_site(**nvml.variables).up(cards=None)
    first = site.submit(*nvml.command(5120, "measured"), vram="auto", env=site.variables).wait(60)
    assert (first.vram_mb, first.peak_vram_mb) == (23964, 5120)

    for _ in range(3):
        site.submit(*nvml.command(5120, gate), vram="auto", env=site.variables)
    until(lambda: site.json("gpus")[0]["used_mb"] == 15360)
    assert site.json("gpus")[0]["outside_mb"] == 0
    outsider = nvml.outsider(8000, gate)
    until(lambda: site.json("gpus")[0]["free_mb"] == 23964 - 15360 - 8000)
    gate.touch()
    outsider.wait()


def test_unified_memory_is_a_share_of_the_hosts_ram(new_site, nvml):
    nvml.set_cards({"name": "NVIDIA GB10", "quirks": "unified"})
    site = new_site(**nvml.variables)
    assert "shares the host's RAM" in site.run("up", "--no-flower").stdout
    ram_mb = psutil.virtual_memory().total >> 20
    assert site.json("gpus")[0]["capacity_mb"] == pytest.approx(0.8 * ram_mb, abs=1)
    job = site.submit(*nvml.command(200, "measured"), vram="300M", env=site.variables)
    assert job.wait(60).peak_vram_mb == 200


def test_a_card_in_exclusive_mode_takes_one_job_at_a_time(new_site, nvml):
    nvml.set_cards({"quirks": "exclusive"})
    site = new_site(**nvml.variables).up(cards=None)
    first, second = site.gated(), site.gated()
    first.started()
    assert "takes one job at a time" in site.run("why", second.job.id).stdout
    first.exit()
    second.started()


def test_a_card_that_is_left_out_keeps_its_place_in_bus_order(new_site, nvml):
    nvml.set_cards({"bus": 2}, {"bus": 1, "quirks": "mig"})
    site = new_site(**nvml.variables).up(cards=None)
    assert site.submit("true").wait(60).gpus == [1]
    assert "gpu0 is left out: it is in MIG mode" in site.run("gpus").stdout
