"""Parsl with its Slurm provider as it comes, which asks for --exclusive."""

import parsl
from parsl.executors import HighThroughputExecutor
from parsl.providers import SlurmProvider


@parsl.python_app
def square(number):
    import os

    return number**2, os.environ["SLURM_JOB_ID"], os.environ["CUDA_VISIBLE_DEVICES"]


if __name__ == "__main__":
    executor = HighThroughputExecutor(address="127.0.0.1", provider=SlurmProvider())
    with parsl.load(parsl.Config(executors=[executor])):
        print(*(each.result() for each in map(square, range(3))))
