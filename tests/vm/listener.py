"""Runs in the guest. Takes commands from a virtio port, one JSON line each, and answers in kind."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

PORT = Path("/dev/virtio-ports/commands")


def run(command, user):
    # A daemon that the command starts could hold a pipe open for ever, so output goes to files.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        words = ["timeout", "--verbose", "600", "runuser", "--login", user, "--command", command]
        status = subprocess.call(words, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr)
        return [status, text_of(stdout), text_of(stderr)]


def text_of(file):
    file.seek(0)
    return file.read().decode(errors="replace")


def main():
    while not PORT.exists():
        time.sleep(0.1)
    # The port can be opened only once.
    port = os.open(PORT, os.O_RDWR)
    with open(port, closefd=False) as requests, open(port, "w") as answers:
        print("ready", file=answers, flush=True)
        for line in requests:
            print(json.dumps(run(*json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main()
