"""The shim's hook, against a PyTorch that only starts CUDA as the real one does."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from vramq.gpu_worker import job

SHIM = Path(job.__file__).parent / "shim"
CUDA = """import contextlib, os, sys
memory = sys.modules[__name__]
def _get_device_index(device, optional): return current if device is None else device
queued, started, current = [], False, 0
def _lazy_call(call): queued.append(call)
def is_initialized(): return started
def device_count(): return len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
def current_device(): return current
def device(index): return contextlib.nullcontext()
def init():
    global started
    if not started:
        started = True
        for call in queued: call()
def set_device(index):
    global current
    init()
    current = index
def set_per_process_memory_fraction(fraction, device=None):
    init()
    print(f"{device}={fraction}")
"""
SPAWN = """import multiprocessing, torch
if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=torch.cuda.set_device, args=[2])
    child.start()
    child.join()
"""


def limits(folder, code, cuda=CUDA, **variables):
    (folder / "torch").mkdir()
    (folder / "torch/__init__.py").write_text("from . import cuda")
    (folder / "torch/cuda.py").write_text(cuda)
    (folder / "main.py").write_text(code)
    env = {"PYTHONPATH": str(SHIM), "VRAMQ_TORCH_FRACTION": "0.25", "CUDA_VISIBLE_DEVICES": "3"}
    done = subprocess.run(
        [sys.executable, "main.py"],
        cwd=folder,
        env=os.environ | env | variables,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


START = "import torch; torch.cuda.init()"
THREE = {"CUDA_VISIBLE_DEVICES": "0,1,2"}
# Description: the job's code, its variables, and the limits that PyTorch gets, in order.
CASES = {
    "CUDA starts": (START, {}, ["0=0.25"]),
    "CUDA never starts": ("import torch", {}, []),
    "the user has set PyTorch's variable": (
        START,
        {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
        ["0=0.25"],
    ),
    "the job's own limit comes last": (
        "import torch; torch.cuda.set_per_process_memory_fraction(0.5, 0)",
        {},
        ["0=0.25", "0=0.5"],
    ),
    "one process has several cards": (START, THREE, ["0=0.25", "1=0.25", "2=0.25"]),
    "a rank opens no other card": (
        "import torch; torch.cuda.set_device(1)",
        THREE | {"LOCAL_RANK": "1"},
        ["1=0.25"],
    ),
    "choosing a card keeps the job's own limit there": (
        "from torch import cuda; cuda.set_per_process_memory_fraction(0.1, 1); cuda.set_device(1)",
        THREE | {"LOCAL_RANK": "0"},
        ["0=0.25", "1=0.1"],
    ),
    "a spawned rank opens no other card": (SPAWN, THREE, ["2=0.25"]),
    "a whole card": (START, {"VRAMQ_TORCH_FRACTION": ""}, []),
    "a fraction that is no number": (START, {"VRAMQ_TORCH_FRACTION": "half"}, []),
    "no thread is started": (
        f"{START}; import threading; print(threading.active_count())",
        {},
        ["0=0.25", "1"],
    ),
}


@pytest.mark.parametrize(("code", "variables", "expected"), CASES.values(), ids=CASES)
def test_limits(tmp_path, code, variables, expected):
    assert limits(tmp_path, code, **variables) == expected


@pytest.mark.parametrize("change", ["del _lazy_call", "set_per_process_memory_fraction = None"])
def test_a_pytorch_that_differs_runs_without_a_limit(tmp_path, change):
    assert limits(tmp_path, f"{START}; print('done')", cuda=f"{CUDA}{change}") == ["done"]
