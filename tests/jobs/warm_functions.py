"""Warm functions. Each load is noted in the file `loads`, in the job's folder."""

import os
import subprocess
import time
from pathlib import Path

import vramq

WORD = "old"


def load():
    with open("loads", "a") as file:
        print(os.environ["CUDA_VISIBLE_DEVICES"], file=file)
    if Path("broken").exists():
        raise OSError("no weights")
    return os.getpid()


@vramq.warm(setup=load)
def work(pid, what="pid"):
    if what == "crash":
        Path("child").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        os._exit(9)
    if what == "raise":
        raise ValueError("bad input")
    if what.startswith("until "):
        Path("busy").touch()
        while not Path(what.removeprefix("until ")).exists():
            time.sleep(0.02)
    return WORD if what == "word" else pid
