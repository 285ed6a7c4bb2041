"""Runs distilgpt2 with its six layers split over cards, passing activations from each to the next.

submit --shard-layers 6 --model-size 30G --model distilgpt2 -- python examples/shards.py OUT.pt

The size is made up, so that this small model is split.
"""

import os
import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
start, end = int(os.environ["VRAMQ_LAYER_START"]), int(os.environ["VRAMQ_LAYER_END"])
device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("gloo")
rank, last = dist.get_rank(), dist.get_world_size() - 1

tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
body = model.transformer
# Only this shard's layers go to the card. A model too large for RAM would load only those.
body.h = body.h[start:end]
model.to(device).eval()
tokens = tokenizer("The quick brown fox", return_tensors="pt").input_ids.to(device)

with torch.no_grad():
    if rank == 0:
        hidden = body.wte(tokens) + body.wpe(torch.arange(tokens.shape[1], device=device))
    else:
        hidden = torch.empty(*tokens.shape, model.config.n_embd)
        dist.recv(hidden, rank - 1)
        hidden = hidden.to(device)
    for layer in body.h:
        output = layer(hidden)
        hidden = output[0] if isinstance(output, tuple) else output
    print(f"ran layers {start} to {end - 1}")
    if rank < last:
        dist.send(hidden.cpu(), rank + 1)
    else:
        logits = model.lm_head(body.ln_f(hidden)).cpu()
        print("next word:", tokenizer.decode(logits[0, -1].argmax()))
        for path in sys.argv[1:]:
            torch.save(logits, path)
dist.barrier()
dist.destroy_process_group()
