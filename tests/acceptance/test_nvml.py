"""Real NVML calls, answered by the stand-in."""

import pytest

from tests.support.processes import until


def card_reading(site, index=0):
    host = site.store.hosts.find("lab")
    return host.card_reading(host.inventory.cards[index])


def test_a_job_gets_the_card_that_was_measured(new_site, nvml, gate, monkeypatch):
    nvml.set_cards({"bus": 9, "name": "NVIDIA A100-SXM4-80GB", "total": 81920}, {"bus": 2})
    site = new_site(**nvml.variables).up(cards=None)
    cards = [(c["index"], c["uuid"], c["capacity_mb"], c["simulated"]) for c in site.json("gpus")]
    assert cards == [(0, "GPU-2", 24164, False), (1, "GPU-9", 81520, False)]

    child = ["sh", "-c", '"$@" & wait', "sh", *nvml.command(30000, gate)]
    job = site.submit(*child, vram="40G", env=nvml.variables)
    until(lambda: job.info().peak_vram_mb == 30000)
    assert (job.logs(), card_reading(site, 1).outside_mb) == ("GPU-9\n", 0)
    # Use is a mean of the last few readings.
    until(lambda: card_reading(site, 1).busy_percent == 40)
    [worker] = site.json("workers")["workers"]
    assert (worker["gpu_memory_used"], worker["gpu_usage_percent"]) == (30000, 20)
    assert worker["worker_metadata"]["driver"] == "580.0-stand-in"

    advertised = site.submit("true", vram="24G", gpu_type="4090").wait(60)
    assert (advertised.state, advertised.vram_mb) == ("complete", 24164)


def test_a_job_cancelled_behind_an_outsider_never_starts(new_site, nvml, gate):
    nvml.set_cards({})
    outsider = nvml.outsider(20000, gate)
    site = new_site(**nvml.variables).up(cards=None)
    until(lambda: card_reading(site).outside_mb == 20000)
    cancelled, patient = site.gated(vram="8G"), site.gated(vram="8G")
    site.submit("true", vram="4G").result(60)
    assert patient.job.info().state == "queued"
    cancelled.job.cancel()
    gate.touch()
    outsider.wait()
    patient.started()
    assert (cancelled.starts(), cancelled.job.info().attempts) == ([], 0)


@pytest.mark.slow
def test_jobs_that_allocate_late_do_not_overfill_a_card(new_site, nvml):
    nvml.set_cards({"total": 46068, "reserved": 0, "quirks": "no-rates"})
    site = new_site(**nvml.variables).up(cards=None)
    jobs = [site.submit("sleep", 600, vram=2000) for _ in range(24)]
    until(lambda: all(job.info().state == "running" for job in jobs[:23]))
    site.barrier()
    assert (jobs[23].info().state, card_reading(site).used_mb) == ("queued", 0)


@pytest.mark.parametrize(
    ("options", "variables"), [(["--devices", "1"], {}), ([], {"CUDA_VISIBLE_DEVICES": "GPU-2"})]
)
@pytest.mark.slow
def test_a_worker_uses_only_the_cards_that_it_is_given(new_site, nvml, options, variables):
    nvml.set_cards({}, {}, {})
    site = new_site(**nvml.variables | variables).up(*options, cards=None)
    assert [card["uuid"] for card in site.json("gpus")] == ["GPU-2"]
    assert site.submit("true").wait(60).gpus == [1]


@pytest.mark.slow
def test_without_a_driver_a_worker_offers_cpu_slots_and_says_so(new_site, nvml):
    site = new_site(**nvml.variables)
    assert "CPU slots only: no NVIDIA driver" in site.run("up", "--no-flower").stdout
    assert "Use --gpus 0" in site.run("submit", "true", status=2).stderr
    site.barrier()
