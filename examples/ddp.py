"""Trains one model over several hosts with DistributedDataParallel.

submit --nodes 2 --gpus 1 -- torchrun examples/ddp.py
"""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

on_gpu = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")

# Each rank starts from its own weights and sees its own data. They end up with the same model.
torch.manual_seed(int(os.environ["RANK"]))
layer = torch.nn.Linear(1, 1).to(device)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)

dist.init_process_group("nccl" if on_gpu else "gloo")
model = DistributedDataParallel(layer)
for _ in range(100):
    x = torch.randn(64, 1, device=device)
    loss = (model(x) - (3 * x + 1)).pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

weight, bias = (parameter.item() for parameter in model.parameters())
print(f"{dist.get_rank()} of {dist.get_world_size()}: y = {weight:.3f} x + {bias:.3f}")

# Gloo's threads can abort Python as it exits, and they stop only when nothing refers to the group.
# The model refers to it, and so would the modules that the optimizer loads, had it come later.
del model
dist.destroy_process_group()
