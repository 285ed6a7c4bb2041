import sys

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_train_end(self):
        total = int(self.all_gather(self.global_rank).sum())
        cluster = type(self.trainer.strategy.cluster_environment).__name__
        place = f"rank {self.global_rank} of {self.trainer.world_size} in {cluster}"
        sys.stdout.write(f"{place}: the ranks sum to {total}\n")


trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 1), batch_size=2))
