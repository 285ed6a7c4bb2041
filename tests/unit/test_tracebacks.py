import subprocess
import sys

import pytest

from vramq.gpu_worker.worker.outcomes import last_exception

NOISY_DESTRUCTOR = "class A:\n def __del__(self): 1 / 0\na = A()\n"
RECOVERS = "import traceback\ntry: 1 / 0\nexcept Exception: traceback.print_exc()\n"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("raise ValueError('no data')", "ValueError: no data"),
        ("assert False", "AssertionError"),
        ("raise OSError('first\\nsecond')", "OSError: first"),
        ("x = (", "SyntaxError: '(' was never closed"),
        ("try: 1 / 0\nexcept Exception: raise KeyError('k')", "KeyError: 'k'"),
        ("raise ExceptionGroup('two', [KeyError()])", "ExceptionGroup: two (1 sub-exception)"),
        (NOISY_DESTRUCTOR + "raise KeyError('k')", "KeyError: 'k'"),
        ("import sys; sys.stderr.write(' 5%|# |'); raise KeyError('k')", "KeyError: 'k'"),
        (RECOVERS + "print('step\\n' * 9000); exit(1)", None),
        ("print('Error: not a traceback'); exit(1)", None),
    ],
)
def test_what_python_prints(code, expected):
    command = [sys.executable, "-u", "-c", code]
    log = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout
    assert last_exception(log) == expected


def test_under_torchrun_the_ranks_exception_counts():
    log = b"""[rank1]: Traceback (most recent call last):
[rank1]:   File "train.py", line 3, in <module>
[rank1]: KeyError: 'lr'
Traceback (most recent call last):
  File "torch/distributed/launcher/api.py", line 264, in launch_agent
    raise ChildFailedError(
torch.distributed.elastic.multiprocessing.errors.ChildFailedError: 
train.py FAILED
"""  # noqa: W291
    assert last_exception(log) == "KeyError: 'lr'"
