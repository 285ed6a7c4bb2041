"""Dies of a device-side assert, as a label that is out of range makes a trainer do."""

import torch

table = torch.ones(4, device="cuda")
row = table[torch.tensor([9], device="cuda")]
torch.cuda.synchronize()
