"""Makes cuDF allocate from the driver's memory pool while files are read.

By default cuDF requests each buffer from the driver, and each deallocation synchronizes the GPU.
With several decoding threads, that takes half of the time.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

MAX_RELEASE_THRESHOLD = (1 << 64) - 1
_lock = threading.RLock()  # the garbage collector may close a reader at any moment


class _PoolOverride:
    """Shared by the jobs of a process: creating and destroying a pool per job crashes cuDF."""

    def __init__(self, gpu_id: int) -> None:
        import cupy
        from cuda.bindings.runtime import cudaMemPool_t
        from rmm import mr

        self._gpu_id, self._mr, self._runtime = gpu_id, mr, cupy.cuda.runtime
        pool = self._runtime.deviceGetDefaultMemPool(gpu_id)
        self._threshold = pool, self._runtime.cudaMemPoolAttrReleaseThreshold
        self._resource = mr.CudaAsyncViewMemoryResource(cudaMemPool_t(pool))
        self._reader_count = 0
        self._saved_state: tuple[Any, int] | None = None

    def acquire(self) -> None:
        """Add a reader, and install the pool if RMM has its default memory resource."""
        self._reader_count += 1
        current = self._mr.get_per_device_resource(self._gpu_id)
        if type(current) is self._mr.CudaMemoryResource:  # keep a user-selected allocator
            self._saved_state = current, self._runtime.memPoolGetAttribute(*self._threshold)
            self._runtime.memPoolSetAttribute(*self._threshold, MAX_RELEASE_THRESHOLD)
            self._mr.set_per_device_resource(self._gpu_id, self._resource)

    def release(self) -> None:
        """Remove a reader. After the last, the pool shrinks at the next stream synchronization."""
        self._reader_count -= 1
        if self._saved_state and not self._reader_count:
            (resource, threshold), self._saved_state = self._saved_state, None
            self._runtime.memPoolSetAttribute(*self._threshold, threshold)
            if self._mr.get_per_device_resource(self._gpu_id) is self._resource:
                self._mr.set_per_device_resource(self._gpu_id, resource)


_get_pool_override = functools.cache(_PoolOverride)


@contextmanager
def use_memory_pool() -> Iterator[None]:
    """Make RMM allocate from the current GPU's default pool inside this context."""
    import cupy

    gpu = cupy.cuda.Device()
    if not gpu.attributes["MemoryPoolsSupported"]:
        yield
        return
    with _lock:
        (override := _get_pool_override(gpu.id)).acquire()
    try:
        yield
    finally:
        with _lock:
            override.release()
