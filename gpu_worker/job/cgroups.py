"""Puts a job in a cgroup that limits its RAM, its cores and the cards that it can open.

This runs as root, and uses only the standard library. It needs a cgroup v2 subtree that was
delegated to vramq, and changes nothing outside it.
"""

import contextlib
import ctypes
import os
import struct
from collections.abc import Sequence

_ROOT = "/sys/fs/cgroup"
# A cgroup that limits its children may hold no process itself, so ours move to this child.
_LEAF = "vramq"
_CONTROLLERS = {"memory", "cpu"}
_CPU_PERIOD_US = 100_000
_LEAST_CPU_QUOTA_US = 1000

# These numbers come from linux/bpf.h.
_BPF_SYSCALL = {"x86_64": 321, "aarch64": 280, "ppc64le": 361}
_PROG_LOAD, _PROG_ATTACH = 5, 8
_PROG_TYPE_CGROUP_DEVICE, _ATTACH_TYPE_CGROUP_DEVICE, _ALLOW_MULTI = 15, 6, 2
_LOAD, _AND, _MOVE, _EXIT = 0x61, 0x57, 0xB7, 0x95
_IF_EQUAL, _IF_DIFFERENT, _IF_AT_LEAST = 0x15, 0x55, 0x35
_CHARACTER_DEVICE = 2
_NVIDIA_MAJOR = 195
# The minor numbers from here on are nvidia-modeset and nvidiactl, which every job needs.
_FIRST_COMMON_MINOR = 254


class Subtree:
    def __init__(self, path: str) -> None:
        """Takes over a delegated cgroup, so that cgroups for jobs can be made in it."""
        self._path = path
        os.makedirs(f"{path}/{_LEAF}", exist_ok=True)
        for pid in _read(f"{path}/cgroup.procs").split():
            with contextlib.suppress(ProcessLookupError):
                _write(f"{path}/{_LEAF}/cgroup.procs", pid)
        offered = _read(f"{path}/cgroup.controllers").split()
        self.controllers = sorted(_CONTROLLERS.intersection(offered))
        for controller in self.controllers:
            _write(f"{path}/cgroup.subtree_control", f"+{controller}")

    @classmethod
    def find(cls, *, is_delegated: bool) -> "Subtree | None":
        """Returns this process's cgroup, if the caller or systemd's mark says it is delegated."""
        if not os.path.exists(f"{_ROOT}/cgroup.controllers"):
            return None
        own = _read("/proc/self/cgroup").rpartition("0::")[2].strip()
        path = _ROOT + own.removesuffix(f"/{_LEAF}")
        with contextlib.suppress(OSError):
            is_delegated = is_delegated or os.getxattr(path, "trusted.delegate") == b"1"
        return cls(path) if is_delegated else None

    def new_cgroup(self, mem_mb: int, millicores: int, minors: Sequence[int] | None) -> "Cgroup":
        """Makes a job's cgroup. An amount of 0 sets no limit, and `minors` of None no filter."""
        cgroup = Cgroup(f"{self._path}/job-{os.urandom(6).hex()}")
        os.mkdir(cgroup.path)
        if mem_mb and "memory" in self.controllers:
            _write(f"{cgroup.path}/memory.max", mem_mb << 20)
            _write(f"{cgroup.path}/memory.oom.group", 1)
            # A job that could swap would crawl on instead of failing. Some kernels have no swap.
            with contextlib.suppress(FileNotFoundError):
                _write(f"{cgroup.path}/memory.swap.max", 0)
        if millicores and "cpu" in self.controllers:
            quota_us = max(_LEAST_CPU_QUOTA_US, millicores * _CPU_PERIOD_US // 1000)
            _write(f"{cgroup.path}/cpu.max", f"{quota_us} {_CPU_PERIOD_US}")
        if minors is not None:
            _filter_devices(cgroup.path, minors)
        return cgroup


class Cgroup:
    def __init__(self, path: str) -> None:
        self.path = path

    def enter(self) -> None:
        _write(f"{self.path}/cgroup.procs", os.getpid())

    def passed_its_memory(self) -> bool:
        """Tells whether the kernel killed the job for reaching this cgroup's own limit."""
        with contextlib.suppress(FileNotFoundError):
            events = dict(map(str.split, _read(f"{self.path}/memory.events").splitlines()))
            return events["oom"] != "0" and events["oom_kill"] != "0"
        return False

    def kill(self) -> None:
        # Kernels before 5.14 lack this file. The supervisor signals each process as well.
        with contextlib.suppress(FileNotFoundError):
            _write(f"{self.path}/cgroup.kill", 1)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.path)


def _filter_devices(path: str, minors: Sequence[int]) -> None:
    """Attaches a BPF program that denies NVIDIA's cards, except those with these minor numbers."""

    def instruction(code: int, target: int, source: int, offset: int, value: int) -> bytes:
        return struct.pack("<BBhi", code, source << 4 | target, offset, value)

    kind, major, minor = 2, 3, 4
    # Register 1 points to three numbers. The kind of device is in the low half of the first.
    program = [instruction(_LOAD, r, 1, 4 * n, 0) for n, r in enumerate((kind, major, minor))]
    program.append(instruction(_AND, kind, 0, 0, 0xFFFF))
    allowed_if = [
        (_IF_DIFFERENT, kind, _CHARACTER_DEVICE),
        (_IF_DIFFERENT, major, _NVIDIA_MAJOR),
        (_IF_AT_LEAST, minor, _FIRST_COMMON_MINOR),
        *((_IF_EQUAL, minor, number) for number in minors),
    ]
    for position, (test, register, value) in enumerate(allowed_if):
        # The jump skips the remaining tests and the two instructions that deny.
        program.append(instruction(test, register, 0, len(allowed_if) - position + 1, value))
    for verdict in (0, 1):
        program += [instruction(_MOVE, 0, 0, 0, verdict), instruction(_EXIT, 0, 0, 0, 0)]

    code, no_licence = ctypes.create_string_buffer(b"".join(program)), ctypes.c_char()
    addresses = ctypes.addressof(code), ctypes.addressof(no_licence)
    with contextlib.ExitStack() as descriptors:
        cgroup = os.open(path, os.O_RDONLY)
        descriptors.callback(os.close, cgroup)
        loaded = _bpf(_PROG_LOAD, "IIQQ", _PROG_TYPE_CGROUP_DEVICE, len(program), *addresses)
        descriptors.callback(os.close, loaded)
        _bpf(_PROG_ATTACH, "IIII", cgroup, loaded, _ATTACH_TYPE_CGROUP_DEVICE, _ALLOW_MULTI)


def _bpf(command: int, layout: str, *fields: int) -> int:
    attributes = struct.pack(layout, *fields)
    number = _BPF_SYSCALL.get(os.uname().machine, -1)
    result = ctypes.CDLL(None, use_errno=True).syscall(number, command, attributes, len(attributes))
    if result < 0:
        raise OSError(ctypes.get_errno(), "", "the device filter")
    return int(result)


def _read(path: str) -> str:
    with open(path) as file:
        return file.read()


def _write(path: str, value: object) -> None:
    with open(path, "r+b", buffering=0) as file:
        file.write(str(value).encode())
