"""The same path on a real card, with PyTorch: `pytest -m gpu`."""

import importlib.util
import os
import subprocess
import sys

import pytest

from tests.support.processes import until
from vramq.gpu_worker.agent.discovery import discover

pytestmark = pytest.mark.gpu

HOLD = """import sys, time, torch
block = torch.empty(int(sys.argv[1]) << 20, dtype=torch.uint8, device="cuda")
print(torch.cuda.device_count(), torch.cuda.get_device_properties(0).uuid)
time.sleep(int(sys.argv[2]))
"""


@pytest.fixture
def site(new_site):
    if not discover().cards:
        pytest.skip("no NVIDIA card")
    if not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    return new_site().up("--devices", 0, cards=None)


def test_a_job_sees_only_its_card_and_its_vram_is_measured(site):
    job = site.python(HOLD, 1024, 600, vram="2G")
    until(lambda: (job.info().peak_vram_mb or 0) >= 1024 and job.logs().endswith("\n"), timeout=120)
    count, uuid = job.logs().splitlines()[-1].split()
    [card] = [card for card in site.json("gpus") if [card["index"]] == job.info().gpus]
    assert (count, f"GPU-{uuid}") == ("1", card["uuid"])

    job.cancel()
    job.wait(60)
    until(
        lambda: (
            sum(c["used_mb"] for c in site.json("gpus") if c["uuid"] == card["uuid"])
            < card["used_mb"]
        )
    )


def test_an_outsider_is_named(site):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    with subprocess.Popen([sys.executable, "-c", HOLD, "2048", "600"], env=env) as outsider:
        try:
            until(lambda: site.json("gpus")[0]["outside_mb"] >= 2048, timeout=120)
            assert (
                f"pid {outsider.pid}" in site.run("why", site.submit("true", vram=None).id).stdout
            )
        finally:
            outsider.kill()


def test_a_size_is_learned(site):
    first, second = (site.python(HOLD, 1024, 3, vram="auto").wait(120) for _ in range(2))
    assert 1024 <= first.peak_vram_mb < second.vram_mb < first.vram_mb


def test_pytorchs_own_error_leads_to_a_retry_with_more(site):
    cap = """import os, torch
torch.cuda.set_per_process_memory_fraction(float(os.environ["VRAMQ_VRAM_FRACTION"]))
"""
    info = site.python(cap + HOLD, 2500, 0, vram="2G", retry_oom=True).wait(120)
    assert (info.state, info.attempts, info.vram_mb) == ("complete", 2, 4096)


def test_enforce_stops_an_overrun(site):
    assert "over the 1.0 GiB" in site.python(HOLD, 2048, 600, enforce=True).wait(120).reason


def test_the_doctor_finds_nothing_wrong(site):
    verdicts = {each["check"]: each["verdict"] for each in site.json("doctor", "--gpu")}
    assert [verdicts[name] for name in ("pinning", "memory", "release", "enforce")] == ["ok"] * 4
