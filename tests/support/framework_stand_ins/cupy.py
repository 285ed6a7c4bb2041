import os

import stand_in_card as card


class OutOfMemoryError(MemoryError):
    pass


def empty(size, dtype):
    if not card.grow(size >> 20, int(os.environ["CUPY_GPU_MEMORY_LIMIT"]) >> 20):
        raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
