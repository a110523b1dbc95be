"""The memory that a worker may use for a job."""

from __future__ import annotations

from dataclasses import dataclass

import psutil

from tallyboost.collective.communicator import Transport
from tallyboost.devices import Device
from tallyboost.engine.store._compat import get_system_memory_limit
from tallyboost.io.row_size import RowSize, count_batch_rows
from tallyboost.params.definitions import Params

MEMORY_LIMIT_FRACTION = 0.72  # of a worker's memory limit: Dask pauses it at 0.8
FREE_MEMORY_FRACTION = 0.8
COMPILER_BYTES = 224 << 20  # memory that compiling the kernels adds to a process
MIN_DEFAULT_HOST_BYTES = 40 << 20
MAX_WORKSPACE_BYTES = 8 << 30


@dataclass(frozen=True)
class MemoryBudget:
    device_bytes: int  # the memory that kernels use: the GPU's, or the host's on a CPU
    host_bytes: int
    parameter_name: str  # the parameter that sets `device_bytes`

    @staticmethod
    def from_params(device: Device, transport: Transport, params: Params) -> MemoryBudget:
        """Use the limits in `params`, or else this worker's fraction of the free memory."""
        host_bytes = params.host_memory or _estimate_free_host_bytes(transport)
        if not device.has_device_memory:
            return MemoryBudget(host_bytes, host_bytes, "host_memory")
        gpu_bytes = params.gpu_memory or int(
            device.get_free_bytes() * FREE_MEMORY_FRACTION / transport.workers_per_gpu  # type: ignore[attr-defined]
        )
        return MemoryBudget(gpu_bytes, host_bytes, "gpu_memory")

    @property
    def workspace_bytes(self) -> int:
        """The part of `device_bytes` for blocks being decoded, and later for page transfers."""
        return min(self.device_bytes // 4, MAX_WORKSPACE_BYTES)

    @property
    def host_workspace_bytes(self) -> int:
        return min(self.host_bytes // 3, MAX_WORKSPACE_BYTES)

    @property
    def batch_bytes(self) -> int:
        """The limit for rows that are read on the host and then processed on the device."""
        return min(self.workspace_bytes, self.host_workspace_bytes)

    def compute_batch_size(self, row_size: RowSize) -> int:
        """Return the number of rows of `row_size` that fit in `batch_bytes`."""
        return count_batch_rows(self.batch_bytes, row_size.total_bytes)


def _estimate_free_host_bytes(transport: Transport) -> int:
    system_limit, worker_count = get_system_memory_limit(), transport.workers_per_host
    limit = min(transport.memory_limit or system_limit // worker_count, system_limit)
    headroom = MEMORY_LIMIT_FRACTION * limit - psutil.Process().memory_info().rss - COMPILER_BYTES
    available = FREE_MEMORY_FRACTION * psutil.virtual_memory().available / worker_count
    return max(int(min(headroom, available)), MIN_DEFAULT_HOST_BYTES)
