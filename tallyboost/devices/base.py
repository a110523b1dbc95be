"""The interface of a CPU or a GPU."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from tallyboost.devices.primitives import Array, Kernel

MIN_PARALLEL_BYTES = 1 << 20  # below this, dispatching to threads costs more than it saves
GraphRunner = Callable[[Hashable, Callable[[], None]], None]


class Stream:
    """Work submitted inside `with stream` may overlap other streams. On a CPU it is synchronous."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass

    def fork(self) -> None:
        """Make this stream wait for the work submitted so far to the current stream."""

    def join(self) -> None:
        """Make the current stream wait for the work submitted so far to this stream."""

    def record_event(self) -> Callable[[], None]:
        """Return a thread-safe function that waits for the work submitted so far to this stream."""
        return lambda: None


class Device(ABC):
    """One worker's processor for the duration of a job. Use it as a context manager."""

    device_type: str
    xp: Any  # the array module: NumPy or CuPy
    accumulator_count: int  # the upper bound of `get_accumulator_index`
    row_range_count: int  # row ranges of a page that are partitioned independently
    batch_value_count: int  # the preferred number of dataset values per batch
    budget_bytes = math.inf
    # Capabilities. Test the one that matters, rather than `device_type`.
    is_async: bool  # `run_kernel` returns before the kernel completes
    is_simt: bool  # thousands of threads, in warps: kernels need many small work items
    has_atomic_add: bool  # `atomic_add` is atomic, so threads may share an accumulator row
    has_device_memory: bool  # its memory is separate from the host's
    has_thread_affinity: bool  # other host threads may use it only in `get_thread_context`
    has_cudf = False

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self._exit_stack = ExitStack()
        self._pool = self._exit_stack.enter_context(ThreadPoolExecutor(thread_count, "tallyboost"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    @abstractmethod
    def run_kernel(self, kernel: Kernel, count: int, *args: Any, cost: int = 1) -> None:
        """Run `kernel` on `count` work items. `args` are arrays, scalars and argument groups.

        `cost` estimates the elements accessed per item. With 0, a CPU uses one thread.
        """

    @abstractmethod
    def create_graph_runner(self) -> GraphRunner:
        """Return a function of `(key, work)` that captures `work` once per `key` and replays it.

        For a given key, `work` must run the same kernels on the same arrays, and do nothing else.
        """

    @abstractmethod
    def to_host(self, array: Array) -> np.ndarray:
        """Return `array` in host memory. It may be the same array."""

    @abstractmethod
    def to_host_async(self, array: Array) -> Callable[[], np.ndarray]:
        """Start copying a snapshot of the contiguous `array`; return a function that awaits it."""

    @abstractmethod
    def to_device(self, array: Array) -> Array:
        """Return a NumPy or CuPy `array` on this device, in the same layout; it may be `array`."""

    @abstractmethod
    def sort_rows(self, matrix: Array) -> Array:
        """Return the integer `matrix` with each row sorted. `matrix` may be overwritten."""

    @abstractmethod
    def argsort_rows(self, matrix: Array) -> Array:
        """Return the indices that sort each row of the integer `matrix`."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the work submitted to the current stream."""

    def allocate_scratch(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Return an uninitialized temporary array of `shape` and `dtype` from a memory pool.

        With NumPy's allocator, the operating system would zero a large array on every call.
        """
        memory = pa.allocate_buffer(math.prod(shape) * np.dtype(dtype).itemsize)
        return np.frombuffer(memory, dtype).reshape(shape)

    def allocate_host_mapped(self, nbytes: int) -> tuple[np.ndarray, Array]:
        """Allocate `nbytes` of device-accessible host memory; return its host and device views."""
        memory = np.empty(nbytes, np.uint8)
        return memory, memory

    def copy_ranges(self, target: Array, source: Array, ranges: Iterable[tuple[int, int]]) -> None:
        """Copy byte `ranges` from `source` to `target`: contiguous, and possibly host-mapped."""
        target, source = (array.reshape(-1).view(np.uint8) for array in (target, source))
        for start, stop in ranges:
            target[start:stop] = source[start:stop]

    def get_thread_context(self) -> Callable[[], AbstractContextManager]:
        """Return a context manager factory that gives another thread this one's device state."""
        return nullcontext

    def create_stream(self) -> Stream:
        """Create a stream whose work may overlap that of the current stream."""
        return Stream()

    def record_timestamp(self) -> Any:
        """Mark the current stream's position for `get_elapsed_seconds`."""
        return None

    def get_elapsed_seconds(self, start: Any, end: Any) -> float:
        """Wait for timestamp `end`; return the time since `start` that asynchronous work took."""
        return 0.0

    def release_memory(self) -> None:
        """Release the free memory that allocators have cached."""
        pa.default_memory_pool().release_unused()

    def map[T, R](self, function: Callable[[T], R], items: Iterable[T], nbytes: int) -> list[R]:
        """Apply a host `function` that releases the GIL to `items`, which total about `nbytes`."""
        if self.thread_count == 1 or nbytes < MIN_PARALLEL_BYTES:
            return [function(item) for item in items]
        return list(self._pool.map(function, items))


def as_host_array(array: Array) -> np.ndarray:
    """Return a NumPy or CuPy `array` as a NumPy array."""
    return array if isinstance(array, np.ndarray) else array.get()
