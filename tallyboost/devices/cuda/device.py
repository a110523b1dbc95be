"""Runs kernels on a GPU. CuPy provides arrays, streams and graphs, and numba-cuda compiles."""

from __future__ import annotations

import importlib.util
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

import cupy
import numpy as np
from cuda import core
from numpy.typing import DTypeLike

from tallyboost.devices.base import Device, GraphRunner, Stream
from tallyboost.devices.cuda import _compat
from tallyboost.devices.cuda.compiler import load_kernel
from tallyboost.devices.cuda.primitives import ACCUMULATOR_COUNT, WARP_SIZE, cuda
from tallyboost.devices.cuda.sort import argsort_rows, sort_rows
from tallyboost.devices.kernel import flatten_arguments, get_argument_types
from tallyboost.devices.primitives import Array, Kernel

THREADS_PER_BLOCK = 256
MEMORY_POOL_FRACTION = 0.8  # of the budget
_load_lock = threading.Lock()  # numba-cuda initializes and loads kernels without locking
# CuPy leaks the free blocks of a garbage-collected pool, so each is retained until it is empty.
_closed_devices: set[CudaDevice] = set()


class CudaStream(Stream):
    def __init__(self, stream: cupy.cuda.Stream) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        self._stream.__enter__()

    def __exit__(self, *exc_info: object) -> None:
        self._stream.__exit__(*exc_info)

    def fork(self) -> None:
        self._stream.wait_event(cupy.cuda.get_current_stream().record())

    def join(self) -> None:
        cupy.cuda.get_current_stream().wait_event(self._stream.record())

    def record_event(self) -> Callable[[], None]:
        return self._stream.record(cupy.cuda.Event(block=True, disable_timing=True)).synchronize


class CudaDevice(Device):
    """The current GPU, with `thread_count` host threads."""

    device_type = "cuda"
    xp = cupy
    accumulator_count = ACCUMULATOR_COUNT
    row_range_count = 1
    is_async = is_simt = has_atomic_add = has_device_memory = has_thread_affinity = True
    batch_value_count = 1 << 27
    has_cudf = importlib.util.find_spec("pylibcudf") is not None

    def __init__(self, thread_count: int) -> None:
        super().__init__(thread_count)
        self.gpu = cupy.cuda.Device()
        self.sm_count = self.gpu.attributes["MultiProcessorCount"]
        # Importing cuDF replaces CuPy's default pool, and a per-job pool can be released entirely.
        self._memory_pool = cupy.cuda.MemoryPool()
        self._streams = [cupy.cuda.get_current_stream()]  # the pool has a free list per stream
        self._is_capturing = False
        self.gpu.use()
        with _load_lock:
            cuda.current_context()

    def __enter__(self) -> Self:
        _release_closed_pools()
        self._exit_stack.callback(self.release_memory)
        self._exit_stack.callback(_closed_devices.add, self)
        self._exit_stack.enter_context(cupy.cuda.using_allocator(self._allocate))
        return self

    def get_thread_context(self) -> Callable[[], AbstractContextManager]:
        stream = cupy.cuda.get_current_stream()

        @contextmanager
        def use_device() -> Iterator[None]:
            self.gpu.use()
            with stream, cupy.cuda.using_allocator(self._allocate):
                yield

        return use_device

    def run_kernel(self, kernel: Kernel, count: int, *args: Any, cost: int = 1) -> None:
        thread_count = count * WARP_SIZE if kernel.is_per_warp else count
        if thread_count:
            grid = int(min(-(-thread_count // THREADS_PER_BLOCK), self.sm_count * 16)), 1
            self.launch_kernel(kernel, grid, THREADS_PER_BLOCK, 0, int(count), *args)

    def launch_kernel(
        self, kernel: Kernel, grid: tuple[int, ...], block_size: int, shared_bytes: int, *args: Any
    ) -> None:
        """Launch `kernel` on `args` with a `grid` of blocks of `block_size` threads.

        Each block has `shared_bytes` of dynamic shared memory. `args` may include argument groups.
        """
        kernel, args = flatten_arguments(kernel, args)
        argument_types = get_argument_types(args)
        with _load_lock:
            function = load_kernel(kernel, argument_types, block_size, shared_bytes, self.gpu.id)
        values = _compat.marshal_arguments(args, cupy.ndarray)
        stream = core.Stream.from_handle(cupy.cuda.get_current_stream().ptr)
        config = core.LaunchConfig(grid=grid, block=block_size, shmem_size=shared_bytes)
        core.launch(stream, config, _compat.get_core_kernel(function), *values)

    def create_graph_runner(self) -> GraphRunner:
        graphs: dict[Hashable, cupy.cuda.Graph] = {}
        self._exit_stack.callback(graphs.clear)

        def run_graph(key: Hashable, work: Callable[[], None]) -> None:
            if self._is_capturing:
                work()
                return
            if key not in graphs:
                graphs[key] = self._capture_graph(work)
            graphs[key].launch()

        return run_graph

    def _capture_graph(self, work: Callable[[], None]) -> cupy.cuda.Graph:
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            self._is_capturing = True
            try:
                work()
            finally:
                self._is_capturing = False
                graph = stream.end_capture()
        return graph

    def to_host(self, array: Array) -> np.ndarray:
        return cupy.asnumpy(array)

    def to_host_async(self, array: Array) -> Callable[[], np.ndarray]:
        memory = cupy.cuda.alloc_pinned_memory(array.nbytes)  # cupyx would import SciPy
        pinned = np.ndarray(array.shape, array.dtype, memory)
        array.get(out=pinned, blocking=False)
        copy_event = cupy.cuda.get_current_stream().record()

        def wait_for_copy() -> np.ndarray:
            copy_event.synchronize()
            return pinned

        return wait_for_copy

    def to_device(self, array: Array) -> Array:
        if isinstance(array, cupy.ndarray):
            return cupy.asarray(array)  # which copies from another GPU
        # `asarray` would pin a copy of it first, and pinning is slower than the transfer.
        device_array = cupy.empty(array.shape, array.dtype, "F" if np.isfortran(array) else "C")
        device_array.set(array)
        return device_array

    def sort_rows(self, matrix: Array) -> Array:
        return sort_rows(self, matrix)

    def argsort_rows(self, matrix: Array) -> Array:
        return argsort_rows(self, matrix)

    def allocate_scratch(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return cupy.empty(shape, dtype)

    def allocate_host_mapped(self, nbytes: int) -> tuple[np.ndarray, Array]:
        # CuPy's pool of pinned memory would round the size up to a power of two.
        try:
            pinned = cupy.cuda.PinnedMemory(max(nbytes, 1), cupy.cuda.runtime.hostAllocMapped)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise MemoryError(f"cannot pin {nbytes} bytes of host memory: {error}") from error
        mapped = cupy.cuda.UnownedMemory(pinned.ptr, nbytes, pinned, self.gpu.id)
        return (
            np.frombuffer(cupy.cuda.PinnedMemoryPointer(pinned, 0), np.uint8, nbytes),
            cupy.ndarray(nbytes, np.uint8, cupy.cuda.MemoryPointer(mapped, 0)),
        )

    def copy_ranges(self, target: Array, source: Array, ranges: Iterable[tuple[int, int]]) -> None:
        runtime, stream = cupy.cuda.runtime, cupy.cuda.get_current_stream().ptr
        for start, stop in ranges:
            pointers = target.data.ptr + start, source.data.ptr + start
            runtime.memcpyAsync(*pointers, stop - start, runtime.memcpyDefault, stream)

    def create_stream(self) -> Stream:
        self._streams.append(cupy.cuda.Stream(non_blocking=True))
        return CudaStream(self._streams[-1])

    def record_timestamp(self) -> cupy.cuda.Event:
        return cupy.cuda.get_current_stream().record()

    def get_elapsed_seconds(self, start: cupy.cuda.Event, end: cupy.cuda.Event) -> float:
        end.synchronize()
        return cupy.cuda.get_elapsed_time(start, end) / 1000

    def release_memory(self) -> None:
        super().release_memory()
        self.release_free_blocks()
        _release_closed_pools()
        cupy.get_default_pinned_memory_pool().free_all_blocks()

    def get_pool_bytes(self) -> int:
        """Return the size of this device's memory pool, including its free blocks."""
        return self._memory_pool.total_bytes()

    def _allocate(self, nbytes: int) -> cupy.cuda.MemoryPointer:
        """Free blocks of many sizes accumulate, so release them before they exceed the budget."""
        pool, limit = self._memory_pool, MEMORY_POOL_FRACTION * self.budget_bytes
        previous_bytes, memory = pool.total_bytes(), pool.malloc(nbytes)
        if pool.total_bytes() > max(previous_bytes, limit) and pool.free_bytes() > limit / 16:
            self.release_free_blocks()
        return memory

    def release_free_blocks(self) -> None:
        """Return the pool's free blocks to the driver."""
        for stream in self._streams:
            self._memory_pool.free_all_blocks(stream)

    def get_free_bytes(self) -> int:
        """Return the GPU's free memory plus the pool's free blocks."""
        return self.gpu.mem_info[0] + self._memory_pool.free_bytes()

    def synchronize(self) -> None:
        cupy.cuda.get_current_stream().synchronize()


def _release_closed_pools() -> None:
    for device in list(_closed_devices):
        with cupy.cuda.Device(device.gpu.id):
            device.release_free_blocks()
            if not device.get_pool_bytes():
                _closed_devices.discard(device)
