import os

import lightning
import torch
from meeting import meet


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, x):
        return (self.layer(x) - 3 * x).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_train_end(self):
        meet()


hosts = int(os.environ.get("VRAMQ_WORLD_SIZE", 1))
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=2 // hosts,
    num_nodes=hosts,
    max_epochs=1,
    barebones=True,
)
trainer.fit(Line(), torch.utils.data.DataLoader(torch.rand(16, 1), batch_size=4))
