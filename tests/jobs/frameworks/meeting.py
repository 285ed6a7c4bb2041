"""Keeps a trainer's process group open until all the processes of a test have theirs."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed


def meet():
    """Reads FOLDER and the number of processes from the end of the command line."""
    folder, expected = Path(sys.argv[-2]), int(sys.argv[-1])
    (folder / str(os.getpid())).touch()
    while len(os.listdir(folder)) < expected:
        time.sleep(0.1)
    total = torch.ones(1)
    torch.distributed.all_reduce(total)
    rank, port = torch.distributed.get_rank(), os.environ["MASTER_PORT"]
    print(f"rank {rank} of {total.item():.0f} on port {port}\n", end="")
