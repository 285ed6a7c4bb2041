"""Multiplies matrices until it is cancelled, and says its speed each second: steps.py PERCENT_BUSY.

It pauses after each step, as if to load data. The pause follows from its quickest step, so that the
percentage suits any card, and a neighbour does not lengthen the pause.
"""

import json
import sys
import time

import torch

pause_per_step = 100 / int(sys.argv[1]) - 1
matrix = torch.ones(4096, 4096, device="cuda")


def step():
    began = time.monotonic()
    for _ in range(4):
        torch.mm(matrix, matrix)
    torch.cuda.synchronize()
    return time.monotonic() - began


quickest_s = step()
while True:
    steps, since = 0, time.monotonic()
    while (passed_s := time.monotonic() - since) < 1:
        quickest_s = min(quickest_s, step())
        time.sleep(quickest_s * pause_per_step)
        steps += 1
    print(json.dumps({"steps_per_s": steps / passed_s}))
