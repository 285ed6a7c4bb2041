"""Tells the NVML stand-in that this process holds VRAM: allocate.py MIB GATE_FILE."""

import os
import sys
import time
from pathlib import Path

size, gate = int(sys.argv[1]), Path(sys.argv[2])
folder = Path(os.environ["NVML_STAND_IN"])

# As CUDA would: by bus when told to, and otherwise in an order of its own.
cards = [line.split("|") for line in (folder / "cards").read_text().splitlines()]
if os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
    cards.sort(key=lambda card: int(card[2]))
uuid = cards[int(os.environ["CUDA_VISIBLE_DEVICES"].split(",")[0])][0]

(folder / f"draft-{os.getpid()}").write_text(f"{uuid} {size}")
(folder / f"draft-{os.getpid()}").rename(folder / "held" / str(os.getpid()))
print(uuid)
while not gate.exists():
    time.sleep(0.05)
