"""Like PyTorch before 2.10, this reads no variable, so only the shim can limit it."""

import contextlib
import functools
import time
import weakref
from types import SimpleNamespace

import stand_in_card as card

queued_s = 0
_queued_calls, _cached = [], []
_lazy_call = _queued_calls.append
_fractions = {}
_most_mb = 0
_idle_since = time.monotonic()
device = contextlib.nullcontext


@functools.cache
def _lazy_init():
    for call in _queued_calls:
        call()


def device_count():
    return len(card.VISIBLE)


def set_device(index):
    _lazy_init()
    card.current = index


def get_device_properties(index):
    return SimpleNamespace(uuid=card.uuid().removeprefix("GPU-"))


def set_per_process_memory_fraction(fraction, index):
    _fractions[index] = fraction


def max_memory_reserved():
    return _most_mb << 20


def allocate(tensor, size_mb):
    """Keeps the blocks of freed tensors until the pool cannot grow, and never reuses one."""
    global _most_mb
    _lazy_init()
    limit_mb = _fractions.get(card.current, 1) * card.total_mb()
    if not (card.grow(size_mb, limit_mb) or card.grow(size_mb - _empty_cache(), limit_mb)):
        raise RuntimeError(f"CUDA out of memory. Tried to allocate {size_mb} MiB")
    weakref.finalize(tensor, _cached.append, size_mb)
    _most_mb = max(_most_mb, card.pool_mb)


def _empty_cache():
    return sum(_cached.pop() for _ in range(len(_cached)))


def synchronize():
    """Does the queued work, and takes the pause before it to tell how busy the card is."""
    global queued_s, _idle_since
    card.set_busy(100 * queued_s / (queued_s + time.monotonic() - _idle_since))
    time.sleep(queued_s * card.slowdown())
    queued_s, _idle_since = 0, time.monotonic()
