"""Runs under the supervisor in place of an interactive job: `placeholder SOCKET`.

The command itself runs in the caller's terminal. The placeholder sends the caller the job's
variables, passes on a SIGTERM, and exits with the command's status, which frees the booking.
"""

import json
import os
import signal
import socket
import sys

SECRET_VARIABLE = "VRAMQ_RUN_SECRET"
STOP = b"stop\n"


def main(name: str) -> int:
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(f"\0{name}")
            connection.sendall(json.dumps(dict(os.environ)).encode() + b"\n")
            signal.signal(signal.SIGTERM, lambda *_: connection.sendall(STOP))
            print("This job is interactive. Its output goes to the terminal of `vramq run`.")
            return int(connection.makefile().readline())
        except (OSError, ValueError):
            print("`vramq run` is gone.")
            return 128 + signal.SIGHUP


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
