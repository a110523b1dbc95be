"""The CPU and the GPU behind one interface. GPU packages are imported only when one is used."""

from __future__ import annotations

import os

from tallyboost.devices.base import Device
from tallyboost.devices.cpu.device import CpuDevice
from tallyboost.exceptions import TallyboostError


def get_gpu_error() -> str | None:
    """Return the reason why this process cannot use a GPU, or None if it can."""
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
        import tallyboost.devices.cuda.device  # noqa: F401
    except ImportError as error:
        return f"{error}. Install tallyboost with the cuda12 or cuda13 extra"
    except RuntimeError as error:
        return str(error)
    return None


def open_device(device_type: str, thread_count: int | None = None) -> Device:
    """Create a device with `thread_count` host threads (by default, one per core).

    `device_type` is "cpu", "cuda" (which never falls back to the CPU) or "auto".
    """
    if device_type == "cpu":
        return CpuDevice(thread_count)
    if (gpu_error := get_gpu_error()) is None:
        from tallyboost.devices.cuda.device import CudaDevice

        return CudaDevice(thread_count or os.cpu_count() or 1)
    if device_type == "cuda":
        raise TallyboostError(f"device='cuda' needs a GPU on every worker: {gpu_error}.")
    return CpuDevice(thread_count)
