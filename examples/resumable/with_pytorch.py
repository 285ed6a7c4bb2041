"""A training loop that saves its work when vramq tells it to stop, and goes on from there."""

import time
from pathlib import Path

import torch

import vramq

STEPS = 300
CHECKPOINT = Path("checkpoint.pt")

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
step = 0
if CHECKPOINT.exists():
    saved = torch.load(CHECKPOINT)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    step = saved["step"]

while step < STEPS and not vramq.should_stop():
    x = torch.rand(8, 1)
    loss = (model(x) - 3 * x).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    step += 1
    print(f"step {step}")
    vramq.progress(step / STEPS)
    time.sleep(0.05)  # Slow enough to interrupt.

# Renaming keeps the last checkpoint whole, should the job be killed while it saves.
state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
torch.save(state, "draft.pt")
Path("draft.pt").replace(CHECKPOINT)
