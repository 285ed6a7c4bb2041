"""Needs one tensor at a time, and then waits to be cancelled: cache.py MIB...

If the sizes rise, no tensor fits a block that PyTorch has kept, so its cache grows to their sum.
"""

import json
import signal
import sys

import torch

for size in map(int, sys.argv[1:]):
    tensor = torch.empty(size << 20, dtype=torch.uint8, device="cuda")
    del tensor
print(json.dumps({"most_cached_mb": torch.cuda.max_memory_reserved() >> 20}))
signal.pause()
