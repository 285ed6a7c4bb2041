"""Waiting on conditions, and keeping track of every process that a test started."""

import contextlib
import os
import signal
import socket
import subprocess
import time

import psutil


def until(condition, timeout=60):
    """Polls for the first true value."""
    give_up = (asked := time.monotonic()) + timeout
    while not (value := condition()):
        code = getattr(condition, "__code__", None)
        where = f"{code.co_filename}:{code.co_firstlineno}" if code else condition
        assert time.monotonic() < give_up, f"still {value!r} after {timeout} s: {where}"
        # A costly question is asked less often, which leaves the CPU to what it waits for.
        time.sleep(min(max(0.03, 2 * (time.monotonic() - asked)), 0.5))
        asked = time.monotonic()
    return value


def alive(pid):
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def kill(*pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    until(lambda: not any(map(alive, pids)))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def descendants():
    return [child for child in psutil.Process().children(recursive=True) if alive(child.pid)]


def end_strays(spared=()):
    """Returns the command lines of the descendants that do not leave by themselves."""

    def others():
        return [each for each in descendants() if each.pid not in spared]

    with contextlib.suppress(AssertionError):
        until(lambda: not others(), timeout=15)
    found = []
    while strays := others():
        for stray in strays:
            with contextlib.suppress(psutil.NoSuchProcess):
                found.append(stray.cmdline())
                stray.kill()
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    return found


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
