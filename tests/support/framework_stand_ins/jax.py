import contextlib
import os
from types import SimpleNamespace

import stand_in_card as card


def devices(backend):
    return card.VISIBLE


def _ones(size, dtype):
    if not card.grow(
        size >> 20, float(os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"]) * card.total_mb()
    ):
        raise RuntimeError(
            f"RESOURCE_EXHAUSTED: Out of memory while trying to allocate {size} bytes."
        )
    return SimpleNamespace(block_until_ready=lambda: None)


default_device = contextlib.nullcontext
numpy = SimpleNamespace(ones=_ones)
