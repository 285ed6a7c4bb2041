"""The variety of real cards, through the NVML stand-in."""

import psutil
import pytest

from tests.support.nvml import StandIn
from tests.support.processes import until

pytestmark = pytest.mark.slow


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

    # Their --mem alone would fit the pool. Half of it leaves room for what this machine uses.
    half = {"vram": "300M", "mem": round(0.4 * ram_mb) - 200}
    first = site.gated(**half)
    first.started()
    second = site.gated(**half)
    said = site.run("why", second.job.id).stdout
    assert f"GiB: 0.3 booked by job {first.job.id}, {half['mem'] / 1024:.1f} booked as RAM" in said
    card = site.json("gpus")[0]
    assert card["free_mb"] + card["outside_mb"] == card["capacity_mb"] - 300 - half["mem"]
    first.exit()
    second.started()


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


def test_a_card_that_this_process_may_not_open_does_not_shift_jobs(new_site, nvml):
    nvml.set_cards({"quirks": "forbidden"}, {}, {})
    site = new_site(**nvml.variables).up(cards=None)
    job = site.submit(*nvml.command(500, 0), env=site.variables)
    assert (job.wait(60).gpus, job.logs()) == ([1], "GPU-2\n")
    assert site.json("workers")["workers"][0]["status"] == "active"


@pytest.mark.parametrize("enforce", [False, True])
def test_a_job_on_a_card_that_it_did_not_book(new_site, nvml, gate, enforce):
    nvml.set_cards({}, {})
    site = new_site(**nvml.variables).up(cards=None)
    command = ["env", "CUDA_VISIBLE_DEVICES=1", *nvml.command(3000, gate)]
    with pytest.warns(UserWarning, match="sets CUDA_VISIBLE_DEVICES"):
        job = site.submit(*command, env=site.variables, enforce=enforce)
    if enforce:
        assert "stopped for using a card that it did not book" in job.wait(60).reason
        assert (job.info().state, job.info().attempts) == ("failed", 1)
    else:
        until(lambda: site.json("gpus")[1]["free_mb"] == 24164 - 3000)
        assert f"job {job.id}, which did not book this card" in site.run("gpus").stdout
        gate.touch()
        assert job.wait(60).state == "complete"


def test_a_job_that_takes_room_which_another_booked_on_its_card_is_stopped(new_site, nvml, gate):
    nvml.set_cards({}, {})
    site = new_site(**nvml.variables).up(cards=None)
    neighbour = site.gated(vram="23G")
    neighbour.started()
    [card] = neighbour.job.info().gpus
    command = ["env", f"CUDA_VISIBLE_DEVICES={card}", *nvml.command(3000, gate)]
    with pytest.warns(UserWarning, match="sets CUDA_VISIBLE_DEVICES"):
        job = site.submit(*command, env=site.variables, vram="4G")
    assert "stopped for using a card that it did not book" in job.wait(30).reason
    assert neighbour.job.info().state == "running"


def test_the_clients_of_mps_are_measured(new_site, nvml, gate):
    nvml.set_cards({"quirks": "mps"})
    site = new_site(**nvml.variables).up(cards=None)
    jobs = [site.submit(*nvml.command(mib, gate), env=site.variables) for mib in (700, 900)]
    until(lambda: [job.info().peak_vram_mb for job in jobs] == [700, 900])


def test_cached_pages_on_a_card_that_is_a_numa_node_keep_no_job_out(new_site, nvml):
    gb200 = {"name": "NVIDIA GB200", "total": 189471, "reserved": 0}
    nvml.set_cards(gb200 | {"quirks": "numa=99 cached=90000"})
    site = new_site(**nvml.variables).up(cards=None)
    info = site.submit("true", vram="192G").wait(60)
    assert (info.state, info.vram_mb) == ("complete", 189471)


def test_the_process_list_of_a_driver_that_garbles_it_is_not_read(new_site, nvml, gate):
    nvml.set_cards({})
    (nvml.folder / "driver").write_text("535.86.10")
    outsider = nvml.outsider(8000, gate)
    site = new_site(**nvml.variables).up(cards=None)
    until(lambda: site.json("gpus")[0]["outside_mb"] == 8000)
    assert site.json("gpus")[0]["outsiders"] == []
    gate.touch()
    outsider.wait()


def test_a_job_of_several_cards_gets_those_with_an_nvlink(new_site, nvml):
    quirks = ["pcie=1 nvlinks=4,4", "pcie=1", "pcie=2", "pcie=2 nvlinks=1,1"]
    nvml.set_cards(*({"quirks": each} for each in quirks))
    site = new_site(**nvml.variables).up(cards=None)
    assert site.json("gpus")[0]["links"] == {"1": "PIX", "2": "SYS", "3": "NV2"}
    assert "lab:0 - PIX SYS NV2" in " ".join(site.run("gpus", "--links").stdout.split())
    small = site.gated()
    small.started()
    assert small.job.info().gpus == [1]
    assert site.submit("true", gpus=2).wait(60).gpus == [0, 3]


def test_links_through_an_nvswitch_are_found(new_site, nvml):
    nvml.set_cards(*[{"quirks": f"nvlinks={','.join('0' * 18)}"}] * 2)
    site = new_site(**nvml.variables).up(cards=None)
    assert site.json("gpus")[0]["links"] == {"1": "NVS18"}
