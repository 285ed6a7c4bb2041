"""Private networks, disks and hostnames, each kept alive by a process that only sleeps."""

import shutil
import subprocess

import pytest


class Namespace:
    def __init__(self, *kinds, setup="true"):
        """`kinds` are flags of unshare. Skips the test where they cannot be made."""
        if not all(map(shutil.which, ["unshare", "nsenter", "ip", "mount"])):
            pytest.skip("namespaces need util-linux and iproute2")
        command = ["unshare", *kinds, "sh", "-ec", f"{setup}; echo ready; exec sleep 3600"]
        self.holder = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        if (answer := self.holder.stdout.readline()) != b"ready\n":
            self.close()
            pytest.skip(f"cannot make a namespace here: {answer.decode().strip()}")
        self.prefix = ["nsenter", "--target", str(self.holder.pid), *kinds]

    def run(self, script):
        subprocess.run([*self.prefix, "sh", "-ec", script], check=True)

    def connect(self, other):
        """A cable from 10.7.0.1 here to 10.7.0.2 there, and to nowhere else."""
        self.run(f"ip link add cable type veth peer name cable netns {other.holder.pid}")
        for number, end in enumerate((self, other), 1):
            end.run(f"ip link set lo up; ip addr add 10.7.0.{number}/24 dev cable")
            end.run("ip link set cable up")

    def close(self):
        self.holder.kill()
        self.holder.communicate()
