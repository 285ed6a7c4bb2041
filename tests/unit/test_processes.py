import functools
import os
import signal
import subprocess

from vramq.gpu_worker.job import processes


def test_a_child_starts_only_if_the_parent_that_it_ends_with_is_still_there():
    def status_under(parent):
        end = functools.partial(processes.end_with_parent, parent, signal.SIGKILL)
        return subprocess.run(["true"], preexec_fn=end).returncode

    assert status_under(os.getpid()) == 0
    assert status_under(os.getppid()) == 128 + signal.SIGKILL
