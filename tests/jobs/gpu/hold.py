"""Takes VRAM through a framework, a block at a time, and says so in JSON."""

import argparse
import json
import time
from pathlib import Path

BLOCK_MB = 256


def with_torch(blocks):
    import torch

    held = [torch.empty(BLOCK_MB << 20, dtype=torch.uint8, device="cuda") for _ in range(blocks)]
    # Early releases of PyTorch 2 do not give the UUID.
    uuid = getattr(torch.cuda.get_device_properties(0), "uuid", "")
    return held, {"cards": torch.cuda.device_count(), "uuid": str(uuid)}


def with_jax(blocks):
    import jax
    from jax import numpy

    # Without this, JAX would go on with the CPU if it could not open the card.
    with jax.default_device(jax.devices("gpu")[0]):
        return [numpy.ones(BLOCK_MB << 20, "uint8").block_until_ready() for _ in range(blocks)], {}


def with_cupy(blocks):
    import cupy

    # Filling an array would compile a kernel, for which the host may lack the headers.
    return [cupy.empty(BLOCK_MB << 20, "uint8") for _ in range(blocks)], {}


def wait_for(gate):
    while gate and not gate.exists():
        time.sleep(0.05)


FRAMEWORKS = {"torch": with_torch, "jax": with_jax, "cupy": with_cupy}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("mib", type=int)
parser.add_argument("--framework", choices=FRAMEWORKS, default="torch")
parser.add_argument("--after", type=Path, help="take only one block until this file exists")
parser.add_argument("--until", type=Path, help="keep the VRAM until this file exists")
options = parser.parse_args()

take = FRAMEWORKS[options.framework]
first, facts = take(1)
wait_for(options.after)
rest, _ = take(options.mib // BLOCK_MB - 1)
print(json.dumps({"held_mb": BLOCK_MB * len(first + rest)} | facts))
wait_for(options.until)
