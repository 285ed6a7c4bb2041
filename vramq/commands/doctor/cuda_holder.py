"""Holds VRAM through the CUDA driver alone, for `doctor --gpu`: cuda_holder.py MIB SECONDS.

It prints one line of JSON, with the UUIDs of the cards that it sees or with CUDA's error.
It uses only the standard library.
"""

import ctypes
import json
import sys
import time
import uuid


class CudaError(Exception):
    pass


class Driver:
    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self._call("cuInit", 0)

    def uuids(self) -> list[str]:
        """Returns each visible card's UUID, without NVML's prefix GPU- or MIG-."""
        count = ctypes.c_int()
        self._call("cuDeviceGetCount", ctypes.byref(count))
        found = []
        for ordinal in range(count.value):
            raw = ctypes.create_string_buffer(16)
            self._call("cuDeviceGetUuid_v2", raw, self._device(ordinal))
            found.append(str(uuid.UUID(bytes=raw.raw)))
        return found

    def allocate(self, size_mb: int) -> None:
        context, address = ctypes.c_void_p(), ctypes.c_uint64()
        size = ctypes.c_size_t(size_mb << 20)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self._device(0))
        self._call("cuCtxSetCurrent", context)
        self._call("cuMemAlloc_v2", ctypes.byref(address), size)
        self._call("cuMemsetD8_v2", address, ctypes.c_ubyte(1), size)

    def _device(self, ordinal: int) -> ctypes.c_int:
        device = ctypes.c_int()
        self._call("cuDeviceGet", ctypes.byref(device), ordinal)
        return device

    def _call(self, function: str, *arguments: object) -> None:
        if code := getattr(self._library, function)(*arguments):
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(code, ctypes.byref(name))
            raise CudaError(f"{function} gave error {code} ({(name.value or b'unknown').decode()})")


def main(size_mb: int, seconds: float) -> None:
    try:
        driver = Driver()
        uuids = driver.uuids()
        if size_mb:
            driver.allocate(size_mb)
    except (OSError, AttributeError, CudaError) as error:
        print(json.dumps({"error": str(error)}))
        sys.exit(1)
    print(json.dumps({"uuids": uuids}), flush=True)
    time.sleep(seconds)


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
