"""A PyTorch trainer with data loaders, which saves on SIGTERM and resumes, under torchrun too.

Usage: trainer.py [SECONDS_TO_SAVE]. It stays at half-way until it is stopped for the first time, or
until the file `go-on` appears.
"""

import itertools
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

STEPS = 200
device = "cuda" if torch.cuda.is_available() else "cpu"
checkpoint, stops = Path("checkpoint.pt"), []
signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
rank = int(os.environ.get("RANK", 0))
if "RANK" in os.environ:
    dist.init_process_group("gloo")

torch.manual_seed(0)
inputs = torch.randn(4096, 8)
loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), 16, num_workers=2)
batches = itertools.chain.from_iterable(itertools.repeat(loader))
model = torch.nn.Linear(8, 1).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
first_step = 0
if checkpoint.exists():
    saved = torch.load(checkpoint)
    first_step = saved["step"]
    model.load_state_dict(saved["model"])
    print(f"resumed at step {first_step}")


def save_and_exit(step):
    if dist.is_initialized():
        dist.barrier()
    if rank == 0:
        # The other ranks have left by now. A dead loader raises an exception in here.
        for _ in range(int(10 * float(sys.argv[1] if sys.argv[1:] else 1))):
            next(batches)
            time.sleep(0.1)
        torch.save({"step": step, "model": model.state_dict()}, checkpoint)
    sys.exit(128 + signal.SIGTERM)


for step in tqdm(range(first_step, STEPS), initial=first_step, total=STEPS, mininterval=0):
    if step == STEPS // 2 and not first_step:
        Path(f"half-way-{rank}").touch()
        while not (stops or Path("go-on").exists()):
            time.sleep(0.01)
        if stops:
            save_and_exit(step)
    x, y = (tensor.to(device) for tensor in next(batches))
    loss = torch.nn.functional.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"finished on {device} with loss {loss.item():.3f}")
