"""One of the tasks that add up their ranks, counted from 1, through NCCL: all_reduce.py FILE.

They meet in that file, since PyTorch's own server would listen on every interface.
"""

import json
import os
import sys

import torch
from torch import distributed

rank, size, card = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
torch.cuda.set_device(card)
distributed.init_process_group("nccl", f"file://{sys.argv[1]}", rank=rank, world_size=size)
total = torch.tensor([rank + 1], device="cuda")
distributed.all_reduce(total)
uuid = getattr(torch.cuda.get_device_properties(card), "uuid", "")
print(json.dumps({"rank": rank, "total": total.item(), "uuid": str(uuid)}))
distributed.destroy_process_group()
