"""Holds VRAM on the CUDA stand-in: allocate.py MIB GATE_FILE|SECONDS|measured [--capped].

It runs out of memory as PyTorch would: when the card is full, or under --capped when it wants
more than its booking. With `measured`, it stays until vramq has recorded its peak.
"""

import ctypes
import json
import os
import subprocess
import sys
import time
from pathlib import Path

size, until = int(sys.argv[1]), sys.argv[2]
cuda = ctypes.CDLL(f"{os.environ['NVML_STAND_IN']}/libcuda.so.1")
cuda.first_visible_uuid.restype = ctypes.c_char_p


def peak():
    show = ["vramq", "show", os.environ["VRAMQ_JOB_ID"], "--json"]
    return json.loads(subprocess.check_output(show))["peak_vram_mb"]


if error := cuda.cuInit(0):
    text = "system not yet initialized" if error == 802 else "no CUDA-capable device is detected"
    raise RuntimeError(f"Unexpected error from cudaGetDeviceCount(). Error {error}: {text}")
is_over_cap = "--capped" in sys.argv and size > int(os.environ["VRAMQ_VRAM_MB"])
if is_over_cap or cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(size << 20)):
    raise RuntimeError(f"CUDA out of memory. Tried to allocate {size} MiB")
print(cuda.first_visible_uuid().decode())

if until.isdigit():
    time.sleep(int(until))
else:
    while not (peak() if until == "measured" else Path(until).exists()):
        time.sleep(0.05)
