"""Runs kernels on CPU threads, through Numba."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any

import numba
import numpy as np

from tallyboost.devices.base import Device, GraphRunner, as_host_array
from tallyboost.devices.cpu.compiler import compile_kernel
from tallyboost.devices.kernel import flatten_arguments
from tallyboost.devices.primitives import Array, Function, Kernel

MIN_PARALLEL_COST = 40_000  # element count below which one thread is faster
# A compiled function, its arguments, and whether it uses the thread pool.
KernelCall = tuple[Function, tuple[Any, ...], bool]


class _NumbaThreadPool:
    """Some threading layers support neither concurrent callers nor use in a forked child."""

    lock = threading.Lock()
    owner_pid: int | None = None  # the process that started the pool

    @classmethod
    def is_usable(cls) -> bool:
        return cls.owner_pid in (None, os.getpid())


class CpuDevice(Device):
    """Up to `thread_count` CPU threads; by default, all that Numba has."""

    device_type = "cpu"
    xp = np
    is_async = is_simt = has_atomic_add = has_device_memory = has_thread_affinity = False
    batch_value_count = 1 << 23

    def __init__(self, thread_count: int | None = None) -> None:
        limit = numba.config.NUMBA_NUM_THREADS if _NumbaThreadPool.is_usable() else 1
        super().__init__(min(thread_count or limit, limit))
        self.accumulator_count = self.row_range_count = self.thread_count
        self._captured_calls: list[KernelCall] | None = None

    def run_kernel(self, kernel: Kernel, count: int, *args: Any, cost: int = 1) -> None:
        kernel, args = flatten_arguments(kernel, args)
        thread_count = min(self.thread_count, count)
        call: KernelCall
        if thread_count <= 1 or count * cost < MIN_PARALLEL_COST:
            call = compile_kernel(kernel, False, args), ((0, 1, int(count)), *args), False
        else:
            _NumbaThreadPool.owner_pid = os.getpid()
            call = compile_kernel(kernel, True, args), (int(thread_count), int(count), args), True
        if self._captured_calls is not None:
            self._captured_calls.append(call)
        else:
            self._execute_calls([call], call[2])

    def create_graph_runner(self) -> GraphRunner:
        """On small data, looking up a kernel and its arguments takes longer than running it."""
        graphs: dict[Hashable, tuple[list[KernelCall], bool]] = {}
        self._exit_stack.callback(graphs.clear)

        def run_graph(key: Hashable, work: Callable[[], None]) -> None:
            if self._captured_calls is not None:
                work()
                return
            if key not in graphs:
                self._captured_calls = calls = list[KernelCall]()
                try:
                    work()
                finally:
                    self._captured_calls = None
                graphs[key] = calls, any(is_parallel for *_, is_parallel in calls)
            self._execute_calls(*graphs[key])

        return run_graph

    def _execute_calls(self, calls: list[KernelCall], needs_pool: bool) -> None:
        if not needs_pool:
            for function, arguments, _ in calls:
                function(*arguments)
            return
        with _NumbaThreadPool.lock:
            if (previous_count := numba.get_num_threads()) == self.thread_count:
                self._execute_calls(calls, False)
                return
            numba.set_num_threads(self.thread_count)
            try:
                self._execute_calls(calls, False)
            finally:
                numba.set_num_threads(previous_count)

    def to_host(self, array: Array) -> np.ndarray:
        return array

    def to_host_async(self, array: Array) -> Callable[[], np.ndarray]:
        copy = array.copy()
        return lambda: copy

    def to_device(self, array: Array) -> Array:
        return as_host_array(array)

    def sort_rows(self, matrix: Array) -> Array:
        self._map_row_batches(lambda rows: rows.sort(axis=1), matrix)
        return matrix

    def argsort_rows(self, matrix: Array) -> Array:
        return np.concatenate(self._map_row_batches(lambda rows: rows.argsort(axis=1), matrix))

    def _map_row_batches[R](self, function: Callable[[Array], R], matrix: Array) -> list[R]:
        step = max(1, (1 << 17) // max(matrix.shape[1], 1))
        batches = [matrix[start : start + step] for start in range(0, len(matrix), step)]
        return self.map(function, batches, matrix.nbytes)

    def synchronize(self) -> None:
        """Do nothing: `run_kernel` is synchronous."""
