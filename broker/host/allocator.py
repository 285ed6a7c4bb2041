"""Tunes the C library's allocator for a process that runs for long."""

import contextlib
import ctypes

_M_ARENA_MAX = -8


def use_one_arena() -> None:
    """Makes all threads allocate from one heap. Call it before the first thread starts.

    glibc would give each thread a heap of its own, up to eight for each core, and each would keep
    the most that its thread ever needed. Python runs one thread at a time, so they gain nothing.
    """
    # musl has no such function, and only one heap. MALLOC_ARENA_MAX would be passed on to children.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
