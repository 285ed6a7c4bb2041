"""Queues twelve trials of train.py, of mixed sizes and priorities, and prints their ids."""

import argparse
import sys
from pathlib import Path

import vramq

# Learning rate, GiB of VRAM, priority.
TRIALS = [
    (0.01, 4, 1),
    (0.02, 8, 2),
    (0.03, 20, 3),
    (0.05, 6, 3),
    (0.07, 12, 5),
    (0.1, 16, 4),
    (0.15, 4, 3),
    (0.2, 10, 2),
    (0.3, 8, 5),
    (0.4, 14, 1),
    (0.5, 6, 4),
    (0.7, 12, 3),
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--card-mb", type=int, default=24576, help="scale the trials to such a card")
card_mb = min(parser.parse_args().card_mb, 24576)

jobs = vramq.Client().submit_many(
    {
        "command": [sys.executable, Path(__file__).with_name("train.py").resolve(), "--lr", lr],
        "vram": f"{gib * card_mb // 24}M",
        "priority": priority,
        "name": f"lr={lr}",
        "group": "sweep",
    }
    for lr, gib, priority in TRIALS
)
print(*(job.id for job in jobs))
