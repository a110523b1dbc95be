"""Sums device arrays between GPUs with NCCL, never waiting past the job's timeout."""

from __future__ import annotations

import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

import cupy
import numpy as np
from cupy.cuda import nccl

from tallyboost.collective.backend import GpuInfo
from tallyboost.collective.communicator import Communicator
from tallyboost.devices.primitives import Array
from tallyboost.exceptions import JobAbortedError

MIN_DOWNCAST_SIZE = 1 << 16  # values; below this, testing the int32 range costs more than it saves
SPIN_WAIT_SECONDS = 0.005


def get_gpu_info() -> GpuInfo:
    """Identify the current GPU and its host."""
    host = socket.gethostname(), os.environ.get("NCCL_HOSTID")
    properties = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)
    return GpuInfo(host, properties["uuid"], bool(nccl.available))


class NcclBackend:
    """Connects the current GPUs of the workers of `communicator`. Construction is collective."""

    def __init__(self, communicator: Communicator) -> None:
        self._transport, self._world_size = communicator.transport, communicator.world_size
        self._gpu = cupy.cuda.Device()
        self._done_event = cupy.cuda.Event(disable_timing=True)
        self._connected_sizes: set[int] = set()
        rank = communicator.rank
        unique_id = communicator.all_gather(None if rank else nccl.get_unique_id())[0]
        self._nccl_communicator = self._call_in_thread(
            lambda: nccl.NcclCommunicator(self._world_size, unique_id, rank)
        )

    def close(self) -> None:
        """Release the NCCL communicator."""
        # Every collective has finished or never will, and `destroy` could wait for a lost peer.
        self._nccl_communicator.abort()

    def allreduce(self, values: Array) -> int:
        """Sum the vector `values` in place; return the bytes per worker of a ring allreduce."""
        payload = values
        if values.dtype == np.int64 and len(values) >= MIN_DOWNCAST_SIZE:
            bound = cupy.maximum(values.max(), -values.min()).reshape(1)
            self._sum_in_place(bound)
            if int(bound[0]) < 2**31:
                payload = values.astype(np.int32)
        self._sum_in_place(payload)
        if payload is not values:
            values[...] = payload
        return 2 * payload.nbytes * (self._world_size - 1) // self._world_size

    def _sum_in_place(self, values: Array) -> None:
        stream, pointer = cupy.cuda.get_current_stream(), values.data.ptr
        nccl_dtype = getattr(nccl, f"NCCL_{values.dtype.name.upper()}")
        arguments = pointer, pointer, len(values), nccl_dtype, nccl.NCCL_SUM, stream.ptr
        # NCCL blocks to connect the first time that a size makes it pick a new algorithm.
        if values.nbytes.bit_length() in self._connected_sizes:
            self._nccl_communicator.allReduce(*arguments)
        else:
            self._call_in_thread(lambda: self._nccl_communicator.allReduce(*arguments))
            self._connected_sizes.add(values.nbytes.bit_length())
        self._done_event.record(stream)
        start_time = time.monotonic()
        while not self._done_event.done:
            if time.monotonic() - start_time > SPIN_WAIT_SECONDS:
                try:
                    self._nccl_communicator.check_async_error()
                except nccl.NcclError as error:
                    raise JobAbortedError(f"NCCL lost a worker: {error}") from error
                self._transport.check_aborted(start_time)
                time.sleep(0.0002)

    def _call_in_thread[R](self, function: Callable[[], R]) -> R:
        """Call the blocking `function` on a thread that is abandoned if a peer never responds."""
        future: Future[R] = Future()

        def run_function() -> None:
            try:
                with self._gpu:
                    future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run_function, daemon=True).start()
        start_time = time.monotonic()
        while not wait([future], 0.1).done:
            self._transport.check_aborted(start_time)
        return future.result()
