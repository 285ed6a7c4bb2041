"""A QEMU guest without a network, which runs shell commands, reboots and loses power."""

import json
import socket
import subprocess
from pathlib import Path

TIMEOUT_S = 900
"""This is longer than the listener gives a command, so that a slow command fails by itself."""


def _accelerators():
    # Inside another guest, /dev/kvm may open although the processor cannot run anything with it.
    capable = {"vmx", "svm"} & set(Path("/proc/cpuinfo").read_text().split())
    return "kvm:tcg" if capable else "tcg"


class Guest:
    def __init__(self, folder):
        """`folder` holds what `image.build` wrote, and gets the console's output."""
        self._folder = folder
        self._console = folder / "console.log"
        self._qemu = self._port = None

    def boot(self):
        """Returns once systemd has started every unit, or given up on it."""
        ours, theirs = socket.socketpair()
        ours.settimeout(TIMEOUT_S)
        options = f"""
            -machine accel={_accelerators()} -m 3G -smp 2
            -nodefaults -display none -serial stdio -nic none -no-reboot
            -kernel vmlinuz -initrd initrd.img -drive file=disk,if=virtio,format=raw
            -chardev socket,id=port,fd={theirs.fileno()}
            -device virtio-serial -device virtserialport,chardev=port,name=commands
        """
        kernel_options = "root=/dev/vda rw console=ttyS0 panic=-1 quiet systemd.show_status=1"
        with ours, theirs, self._console.open("a") as console:
            self._qemu = subprocess.Popen(
                ["qemu-system-x86_64", *options.split(), "-append", kernel_options],
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                pass_fds=[theirs.fileno()],
            )
            self._port = ours.makefile("rw")
        assert self._receive() == "ready\n"
        self.until("systemctl is-system-running --wait | grep -Ex 'running|degraded'")

    def run(self, command, user="root", status=0):
        """Runs the command in the user's login shell and home. A status of None accepts any."""
        self._send(command, user)
        done = subprocess.CompletedProcess(command, *json.loads(self._receive()))
        assert status in (None, done.returncode), (
            f"`{command}` exited with {done.returncode}:\n{done.stdout}{done.stderr}"
        )
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def until(self, command, user="root"):
        """Repeats the command until it succeeds."""
        self.run(f"until {command}; do sleep 0.2; done", user)

    def reboot(self):
        # The answer may never come. With -no-reboot, QEMU exits where a machine would restart.
        self._send("systemctl reboot", "root")
        self._qemu.wait(TIMEOUT_S)
        self.close()
        self.boot()

    def cut_power(self):
        """Loses all that the guest has not yet written to its disk, and boots it again."""
        self.close()
        self.boot()

    def close(self):
        if self._qemu:
            self._qemu.kill()
            self._qemu.wait()
            self._port.close()

    def _send(self, command, user):
        print(json.dumps([command, user]), file=self._port, flush=True)

    def _receive(self):
        line = self._port.readline()
        assert line, f"QEMU exited. See {self._console}."
        return line
