"""Takes one step in each turn, and then waits to be stopped: counter.py STEPS."""

import sys
import time
from pathlib import Path

import vramq

steps, saved = int(sys.argv[1]), Path("count")
step = 1 + (int(saved.read_text()) if saved.exists() else 0)
vramq.should_stop()
print(f"step {step}")
vramq.progress(step / steps)
while step < steps and not vramq.should_stop():
    time.sleep(0.02)
saved.write_text(str(step))
