"""Runs under the supervisor in place of an interactive job.

    placeholder call SOCKET               the command runs in the caller's terminal
    placeholder await SOCKET WRAPPER...   the caller comes later, as `vramq exec` does

With `call`, the placeholder sends the caller the job's variables, and passes on a SIGTERM. Either
way it exits with the command's status, which frees the booking.
"""

import json
import os
import signal
import socket
import sys

from vramq.broker.host import accounts
from vramq.gpu_worker.job import exec_socket

SECRET_VARIABLE = "VRAMQ_RUN_SECRET"
STOP = b"stop\n"

# ssh may first ask for a password and a second factor.
_CALLER_TIMEOUT_S = 120


def call(name: str) -> int:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(f"\0{name}")
        connection.sendall(json.dumps(dict(os.environ)).encode() + b"\n")
        signal.signal(signal.SIGTERM, lambda *_: connection.sendall(STOP))
        return int(connection.makefile().readline())


def await_caller(name: str, wrapper: list[str]) -> int:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{name}")
        listener.listen()
        listener.settimeout(_CALLER_TIMEOUT_S)
        while accounts.peer_uid(connection := listener.accept()[0]) != os.getuid():
            connection.close()
    return exec_socket.serve(connection, wrapper)


def main(action: str, name: str, *wrapper: str) -> int:
    print("This job is interactive. Its output goes to the terminal of `vramq run`.", flush=True)
    try:
        return call(name) if action == "call" else await_caller(name, [*wrapper])
    except (OSError, ValueError):
        print("`vramq run` is gone.", flush=True)
        return 128 + signal.SIGHUP


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))
