"""Stands in for NVIDIA's driver on a cluster node, and shows one card of 8 GiB."""

from types import SimpleNamespace

NVMLError = OSError
_ANSWERS = {
    "nvmlDeviceGetCount": 1,
    "nvmlDeviceGetHandleByIndex": "card",
    "nvmlDeviceGetMemoryInfo": SimpleNamespace(total=8 << 30, free=8 << 30),
}


def __getattr__(name):
    if not name.startswith("nvml"):
        raise AttributeError(name)
    return lambda *_: _ANSWERS.get(name)
