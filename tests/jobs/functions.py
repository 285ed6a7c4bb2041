"""Functions for `client.call`."""

import os
import sys


def describe(values, scale=1):
    print("describing")
    return {
        "total": sum(values) * scale,
        "card": os.environ["CUDA_VISIBLE_DEVICES"],
        "python": sys.executable,
        "empty": [],
        "large": 2**70,
    }


async def later(value):
    return value


def fail():
    raise KeyError("no such layer")


def unserialisable():
    return {1, 2}
