"""Prints the UUID of each device that CUDA shows, in its order. The gateway runs this as a child process."""

import ctypes
import uuid


def _checked(status: int) -> None:
    if status:
        raise SystemExit(f"CUDA error {status}")


def main() -> None:
    cuda = ctypes.CDLL("libcuda.so.1")
    count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    _checked(cuda.cuInit(0))
    _checked(cuda.cuDeviceGetCount(ctypes.byref(count)))
    for ordinal in range(count.value):
        _checked(cuda.cuDeviceGet(ctypes.byref(device), ordinal))
        # The second version gives a MIG instance's own UUID.
        _checked(cuda.cuDeviceGetUuid_v2(raw, device))
        print(uuid.UUID(bytes=raw.raw))


if __name__ == "__main__":
    main()
