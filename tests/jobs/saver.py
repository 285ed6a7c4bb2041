"""Like a trainer with data loaders: on SIGTERM it saves, and needs its workers to do so.

Usage: saver.py FOLDER START_METHOD
"""

import multiprocessing
import signal
import subprocess
import sys
import time
from pathlib import Path


def serve(pipe):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    while True:
        pipe.send(pipe.recv() + 1)


def main(folder, method):
    stops = []
    signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    context.Process(target=serve, args=[theirs], daemon=True).start()
    theirs.close()
    ours.send(0)
    ours.recv()
    (folder / "ready").touch()
    while not stops:
        time.sleep(0.01)
    # Saving takes a while, starts other programs, prints, and uses the worker.
    subprocess.run(["sleep", "0.5"], check=True)
    print("saving", flush=True)
    ours.send(41)
    (folder / "checkpoint").write_text(f"{ours.recv()} after {len(stops)} signal")
    sys.exit(143)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
