"""Stands in for an interactive job under its supervisor: `python stand_in.py SOCKET`.

The command itself runs in the caller's terminal. This hands the caller the job's variables, passes
on a SIGTERM, and exits as the command did, which frees the booking. It uses only the standard
library.
"""

import json
import os
import signal
import socket
import sys

SECRET_VARIABLE = "VRAMQ_RUN_SECRET"
STOP = b"stop\n"


def main(name: str) -> int:
    with socket.socket(socket.AF_UNIX) as line:
        try:
            line.connect(f"\0{name}")
            line.sendall(json.dumps(dict(os.environ)).encode() + b"\n")
            signal.signal(signal.SIGTERM, lambda *_: line.sendall(STOP))
            print("This job is interactive. Its output goes to the terminal of `vramq run`.")
            return int(line.makefile().readline())
        except (OSError, ValueError):
            print("`vramq run` is gone.")
            return 128 + signal.SIGHUP


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
