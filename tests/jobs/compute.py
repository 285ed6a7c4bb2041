"""Works on the CUDA stand-in: compute.py MIB PERCENT_BUSY SECONDS|GATE_FILE.

Its seconds of work take longer on a card whose load is over 100%, as on a real one.
"""

import ctypes
import os
import sys
import time
from pathlib import Path

size, percent, work = int(sys.argv[1]), sys.argv[2], sys.argv[3]
folder = Path(os.environ["NVML_STAND_IN"])
cuda = ctypes.CDLL(str(folder / "libcuda.so.1"))
(folder / "busy" / str(os.getpid())).write_text(percent)
cuda.cuInit(0)
if cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(size << 20)):
    raise RuntimeError(f"CUDA out of memory. Tried to allocate {size} MiB")

left_s, last = float(work) if work.isdigit() else float("inf"), time.monotonic()
while left_s > 0 and not Path(work).exists():
    time.sleep(0.05)
    now = time.monotonic()
    left_s -= (now - last) / max(1, cuda.first_visible_load() / 100)
    last = now
