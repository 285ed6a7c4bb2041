import accelerate
import torch
from meeting import meet

accelerator = accelerate.Accelerator(cpu=True)
layer = torch.nn.Linear(1, 1)
layer, optimizer = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), lr=0.1))
x = torch.rand(4, 1)
accelerator.backward((layer(x) - 3 * x).square().mean())
optimizer.step()
meet()
