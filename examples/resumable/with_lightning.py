"""Lightning turns SIGTERM into an exception, on which OnExceptionCheckpoint saves the work."""

import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint

import vramq

STEPS = 300


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, x):
        return (self.layer(x) - 3 * x).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)

    def on_train_batch_end(self, *_):
        print(f"step {self.global_step}")
        vramq.progress(self.global_step / STEPS)
        time.sleep(0.05)  # Slow enough to interrupt.


saver = OnExceptionCheckpoint(".")
trainer = lightning.Trainer(max_steps=STEPS, callbacks=[saver], enable_progress_bar=False)
batches = torch.utils.data.DataLoader(torch.rand(8 * STEPS, 1), batch_size=8)
trainer.fit(Line(), batches, ckpt_path=saver.ckpt_path if Path(saver.ckpt_path).exists() else None)
