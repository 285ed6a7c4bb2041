"""Builds the NVML stand-in, and sets what it shows."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.site import JOBS


class StandIn:
    def __init__(self, folder, *, old_driver=False):
        if not shutil.which("cc"):
            pytest.skip("the NVML stand-in needs a C compiler")
        self.folder = folder
        (folder / "held").mkdir(parents=True)
        source = Path(__file__).with_name("nvml_stand_in.c")
        flags = ["-shared", "-fPIC", "-Wall", *(["-DOLD_DRIVER"] if old_driver else [])]
        subprocess.run(["cc", *flags, "-o", folder / "libnvidia-ml.so.1", source], check=True)
        self.variables = {"LD_LIBRARY_PATH": str(folder), "NVML_STAND_IN": str(folder)}

    def set_cards(self, *cards):
        """In NVML's order. The UUID of each is GPU-<its bus>."""
        defaults = {
            "name": "NVIDIA GeForce RTX 4090",
            "total": 24564,
            "reserved": 400,
            "quirks": "",
        }
        lines = [
            "GPU-{bus}|{name}|{bus}|{total}|{reserved}|{quirks}\n".format(
                **defaults | {"bus": n} | card
            )
            for n, card in enumerate(cards, 1)
        ]
        (self.folder / "draft").write_text("".join(lines))
        (self.folder / "draft").rename(self.folder / "cards")

    def command(self, mib, gate, *more):
        """Holds this much on the first visible card, until a file exists or for so many seconds."""
        return [sys.executable, "-S", str(JOBS / "allocate.py"), *map(str, [mib, gate, *more])]

    def outsider(self, mib, gate, card=0):
        pinning = {"CUDA_VISIBLE_DEVICES": str(card), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        env = os.environ | self.variables | pinning
        return subprocess.Popen(self.command(mib, gate), env=env, stdout=subprocess.DEVNULL)
