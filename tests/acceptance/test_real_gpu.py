"""The same path on a real card, with PyTorch: `pytest -m gpu`."""

import importlib.util

import pytest

from gpu_worker import probes
from tests.support.processes import until

pytestmark = pytest.mark.gpu

HOLD = """import sys, time, torch
block = torch.empty(int(sys.argv[1]) << 20, dtype=torch.uint8, device="cuda")
print(torch.cuda.device_count(), torch.cuda.get_device_properties(0).uuid)
time.sleep(600)
"""


@pytest.fixture
def site(new_site):
    if not probes.discover().cards:
        pytest.skip("no NVIDIA card")
    if not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    return new_site().up(cards=None)


def test_a_job_sees_only_its_card_and_its_vram_is_measured(site):
    job = site.python(HOLD, 1024, vram="2G")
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
