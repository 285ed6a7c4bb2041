"""Builds the stand-ins for NVML and CUDA, and sets what they show."""

import fcntl
import os
import subprocess
import sys

from tests.support.libraries import compiled
from tests.support.site import JOBS

LIBRARIES = {"libnvidia-ml.so.1": "nvml_stand_in.c", "libcuda.so.1": "cuda_stand_in.c"}


class StandIn:
    def __init__(self, folder, *, old_driver=False):
        self.folder = folder
        (folder / "held").mkdir(parents=True)
        (folder / "busy").mkdir()
        (folder / "open").mkdir()
        (folder / "xids").touch()
        (folder / "driver").write_text("580.0-stand-in")
        libraries = compiled(*(["-DOLD_DRIVER"] if old_driver else []), **LIBRARIES)
        (folder / "libcuda.so.1").symlink_to(libraries / "libcuda.so.1")
        self.variables = {"LD_LIBRARY_PATH": str(libraries), "NVML_STAND_IN": str(folder)}

    def set_cards(self, *cards):
        """In NVML's order. Unless a card has a `uuid`, that is GPU-<its bus>."""
        defaults = {
            "name": "NVIDIA GeForce RTX 4090",
            "total": 24564,
            "reserved": 400,
            "quirks": "",
        }
        lines = []
        for number, given in enumerate(cards, 1):
            card = defaults | {"bus": number} | given
            card.setdefault("uuid", f"GPU-{card['bus']}")
            (self.folder / "open" / card["uuid"]).touch()
            lines.append("{uuid}|{name}|{bus}|{total}|{reserved}|{quirks}\n".format(**card))
        (self.folder / "draft").write_text("".join(lines))
        (self.folder / "draft").rename(self.folder / "cards")

    def send_xid(self, uuid, xid, instance=-1):
        with (self.folder / "xids").open("a") as events:
            events.write(f"{uuid} {xid} {instance}\n")

    def can_reset(self, uuid):
        """Tells whether no process has the device open."""
        with (self.folder / "open" / uuid).open() as device:
            try:
                fcntl.flock(device, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True

    def command(self, mib, gate, *more):
        """Holds this much on the first visible card, until a file exists or for so many seconds."""
        return [sys.executable, "-S", str(JOBS / "allocate.py"), *map(str, [mib, gate, *more])]

    def trainer(self, mib, percent, work):
        """Keeps its card so busy, for so many seconds of work or until a file exists."""
        return [sys.executable, "-S", str(JOBS / "compute.py"), *map(str, [mib, percent, work])]

    def outsider(self, mib, gate, card=0):
        pinning = {"CUDA_VISIBLE_DEVICES": str(card), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        env = os.environ | self.variables | pinning
        return subprocess.Popen(self.command(mib, gate), env=env, stdout=subprocess.DEVNULL)
