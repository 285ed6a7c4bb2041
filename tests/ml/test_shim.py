"""The shim's hook in a real PyTorch, as far as that shows without a card."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.support.processes import run
from tests.support.site import JOBS
from vramq.gpu_worker import job

pytestmark = pytest.mark.torch


@pytest.mark.parametrize("cards", [["0"], ["0", "1"]], ids=["one card", "two cards"])
def test_pytorch_takes_the_limit_as_it_starts_cuda_and_is_unharmed(cards):
    env = os.environ | {
        "PYTHONPATH": str(Path(job.__file__).parent / "shim"),
        "VRAMQ_TORCH_FRACTION": "0.25",
        "PYTORCH_ALLOC_CONF": "per_process_memory_fraction:0.25",
        "CUDA_VISIBLE_DEVICES": ",".join(cards),
    }
    printed = run(sys.executable, JOBS / "under_the_shim.py", str(len(cards)), env=env)
    assert json.loads(printed) == {
        "queued": 1,
        "pickles": True,
        "compiled": 2,
        "limits": [[card, 0.25] for card in range(len(cards))],
        "current": 0,
    }
