import deepspeed
import torch
from meeting import meet

deepspeed.init_distributed("gloo")
layer = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
engine, *_ = deepspeed.initialize(model=layer, optimizer=optimizer, config={"train_batch_size": 4})
x = torch.rand(4, 1)
engine.backward((engine(x) - 3 * x).square().mean())
engine.step()
meet()
