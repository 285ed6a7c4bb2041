"""A script whose calls need its names and objects. It has no guard against being imported."""

import dataclasses
import enum
import functools
import multiprocessing
import pickle
import threading
from pathlib import Path

import vramq

LOCK = threading.Lock()
model = {"weights": [0]}
steps = 0


class Optimizer:
    def __init__(self, weights):
        self.weights = weights


class Net:
    @dataclasses.dataclass
    class Config:
        depth: int

    def __init__(self):
        self.config, self.mode = Net.Config(3), Mode.FAST

    def state(self):
        return self.config.depth, self.mode.name, model, steps


class Mode(enum.Enum):
    FAST = 1


class CannotBeSent:
    def hold(self):
        return LOCK


def train(optimizer, callback):
    optimizer.weights[0] += 1
    callback()
    return model["weights"][0], steps


def count_step():
    global steps
    steps += 1


def doubling(function):
    @functools.wraps(function)
    def wrapper(x):
        return 2 * function(x)

    return wrapper


@doubling
def main(x):
    return x


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def spread(method, given):
    with multiprocessing.get_context(method).Pool(1) as workers:
        found = [workers.apply(helper, [7]) for helper in (main, fibonacci, given)]
        return *found, type(workers.apply(Net)) is Net


def negate(x):
    return -x


def save(path):
    Path(path).write_bytes(pickle.dumps(Net()))


def restore(path):
    global steps
    steps = 5
    *state, its_model, its_steps = pickle.loads(Path(path).read_bytes()).state()
    return *state, its_model is model, its_steps


with vramq.Executor(vram="1G") as pool:
    optimizer = Optimizer(model["weights"])
    trained = pool.submit(train, optimizer, count_step)
    mapped = pool.map(train, [optimizer, Optimizer(model["weights"])], [count_step] * 2)
    spreads = [pool.submit(spread, how, negate) for how in ("fork", "spawn", "forkserver")]
    pool.submit(save, "net.pickle").result()
    restored = pool.submit(restore, "net.pickle")
assert [trained.result(), *mapped] == [(1, 1)] * 3
assert [each.result() for each in spreads] == [(14, 13, -7, True)] * 3
assert restored.result() == restore("net.pickle") == (3, "FAST", True, 5)
print("All is well.")
