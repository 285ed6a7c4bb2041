"""Holds VRAM on the NVML stand-in: allocate.py MIB GATE_FILE|SECONDS|measured [--capped].

It runs out of memory as PyTorch would: when the card is full, or under --capped when it wants
more than its booking. With `measured`, it stays until vramq has recorded its peak.
"""

import fcntl
import json
import os
import subprocess
import sys
import time
from pathlib import Path

size, until = int(sys.argv[1]), sys.argv[2]
folder = Path(os.environ["NVML_STAND_IN"])

# As CUDA would: by bus when told to, and otherwise in an order of its own.
cards = [line.split("|") for line in (folder / "cards").read_text().splitlines()]
if os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
    cards.sort(key=lambda card: int(card[2]))
uuid, _, _, total, reserved, _ = cards[int(os.environ["CUDA_VISIBLE_DEVICES"].split(",")[0])]


def held_by(path):
    try:
        state = Path(f"/proc/{path.name}/stat").read_text().rpartition(") ")[2][0]
    except OSError:
        return 0
    card, mib = path.read_text().split()
    return int(mib) if card == uuid and state != "Z" else 0


def peak():
    show = ["vramq", "show", os.environ["VRAMQ_JOB_ID"], "--json"]
    return json.loads(subprocess.check_output(show))["peak_vram_mb"]


with (folder / "lock").open("w") as lock:
    fcntl.flock(lock, fcntl.LOCK_EX)
    free = int(total) - int(reserved) - sum(map(held_by, (folder / "held").iterdir()))
    if size > free or ("--capped" in sys.argv and size > int(os.environ["VRAMQ_VRAM_MB"])):
        raise RuntimeError(f"CUDA out of memory. Tried to allocate {size} MiB")
    (folder / "draft-held").write_text(f"{uuid} {size}")
    (folder / "draft-held").rename(folder / "held" / str(os.getpid()))
print(uuid)

if until.isdigit():
    time.sleep(int(until))
else:
    while not (peak() if until == "measured" else Path(until).exists()):
        time.sleep(0.05)
