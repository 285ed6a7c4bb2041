"""A callback has Hugging Face's Trainer save its work and end when vramq tells it to stop."""

import time
from pathlib import Path

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

import vramq

STEPS = 300


class SaveWhenStopped(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        print(f"step {state.global_step}")
        vramq.progress(state.global_step / state.max_steps)
        if vramq.should_stop():
            control.should_save = control.should_training_stop = True


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def forward(self, x):
        time.sleep(0.05)  # Slow enough to interrupt.
        return {"loss": (self.layer(x) - 3 * x).square().mean()}


trainer = Trainer(
    Line(),
    TrainingArguments("output", max_steps=STEPS, save_total_limit=2, disable_tqdm=True),
    train_dataset=[{"x": x} for x in torch.rand(8 * STEPS, 1)],
    callbacks=[SaveWhenStopped()],
)
trainer.train(resume_from_checkpoint=any(Path("output").glob("checkpoint-*")))
