import shlex

import pytest

from vramq.service import kinds


def kind(line):
    return kinds.of(shlex.split(line)).text


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("python train.py --lr 0.1 --seed 1", "python -u ./train.py --lr 3e-4 --seed 2"),
        ("python -m lab.train --opt adam", "python -m lab.train --opt sgd"),
        ("torchrun --nproc 2 train.py a.py", "torchrun --nproc 4 train.py b.py"),
        ("./train.sh adam", "./train.sh sgd"),
        ("bash -c 'SEED=1 python train.py --opt a'", "bash -c 'SEED=2 python train.py --opt b'"),
        ("python -c 'train(lr=0.1)'", "python -c 'train(lr=3e-4)'"),
        ("uv run python -m lab.train", "env A=1 nice -n 5 python -um lab.train"),
        ("llm serve --port 1", "llm serve --port 2"),
    ],
)
def test_same_kind(first, second):
    assert kind(first) == kind(second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("python train.py", "python evaluate.py"),
        ("python -m lab.train", "python -m lab.evaluate"),
        ("bash -c 'python train.py'", "bash -c 'python evaluate.py'"),
        ("python -c 'train()'", "python -c 'evaluate()'"),
        ("uv run python -m lab.train", "uv run python -m lab.evaluate"),
        ("conda run -n a python -um lab.train", "conda run -n a python -um lab.evaluate"),
        ("python -u -c 'train()'", "python -u -c 'evaluate()'"),
        ("env A=1 nice -n 5 ./train", "env A=1 nice -n 5 ./evaluate"),
        ("make train", "make evaluate"),
    ],
)
def test_other_kind(first, second):
    assert kind(first) != kind(second)


@pytest.mark.parametrize(
    "command", [["env", "=" * 1_000_000 + "\n", "a"], ["env"] * 100_000 + ["a"]]
)
def test_a_huge_command_has_a_kind_too(command):
    assert kinds.of(command).name == "env"
