"""Fits a line by gradient descent: a stand-in for training that needs nothing installed."""

import argparse
import os
import random
import time

import vramq

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--epochs", type=int, default=20)
options = parser.parse_args()

print(f"GPU {os.environ.get('CUDA_VISIBLE_DEVICES')}, {os.environ.get('VRAMQ_VRAM_MB')} MiB booked")
rng = random.Random(0)
points = [(x, 3 * x + 1 + rng.gauss(0, 0.1)) for x in (rng.uniform(-1, 1) for _ in range(500))]
slope = intercept = 0.0

for epoch in range(1, options.epochs + 1):
    errors = [(slope * x + intercept - y, x) for x, y in points]
    slope -= options.lr * 2 * sum(error * x for error, x in errors) / len(points)
    intercept -= options.lr * 2 * sum(error for error, _ in errors) / len(points)
    loss = sum(error**2 for error, _ in errors) / len(points)
    print(f"epoch {epoch}: loss {loss:.4f}")
    vramq.progress(epoch / options.epochs, f"loss {loss:.3f}")
    vramq.report(loss=loss, slope=slope)
    time.sleep(0.2)  # Slow enough to watch.
