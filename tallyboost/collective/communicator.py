"""Collectives between the workers of a job. All must make the same calls in the same order."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np

from tallyboost.collective.bit_packing import pack_columns, unpack_columns
from tallyboost.devices import Device
from tallyboost.devices.primitives import Array

MAX_FANOUT = 8  # peers per step, if the world size has such a factor
SMALL_MESSAGE_BYTES = 1 << 14  # up to this size, latency matters more than volume


class Transport(Protocol):
    """A worker's connection to the other workers and to the client."""

    rank: int
    world_size: int
    thread_count: int | None
    memory_limit: int | None
    is_encrypted: bool
    is_single_host: bool
    workers_per_host: int  # the job's workers on this host, including this one
    workers_per_gpu: int
    local_directory: str | None  # for spilling
    store: Any  # the `PageStore`, which may outlive an attempt
    uses_nccl: bool

    def send(self, rank: int, tag: int, message: Any) -> int:
        """Start sending `message` to worker `rank` under `tag`; return its size in bytes."""

    def receive(self, rank: int, tag: int) -> Any:
        """Wait for the message that worker `rank` sent under `tag`."""

    def check_aborted(self, waiting_since: float | None = None) -> None:
        """Raise if the job has ended, or a wait since monotonic time `waiting_since` timed out."""

    def send_to_client(self, message: Any) -> None:
        """Send `message` to the client."""

    def is_stop_requested(self) -> bool:
        """Return whether the client has requested that training stop."""


class DeviceCollective(Protocol):
    """A direct connection between the workers' devices, such as `NcclBackend`."""

    def allreduce(self, values: Array) -> int:
        """Sum the vector `values` over all workers in place; return the bytes sent."""

    def close(self) -> None: ...


class Communicator:
    """Sends host objects over `transport`, and device arrays too unless `nccl` is set."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.rank, self.world_size = transport.rank, transport.world_size
        self.device: Device
        self.nccl: DeviceCollective | None = None
        self.bytes_sent = 0
        self.elapsed_seconds = 0.0  # in reductions, including waits
        self._tag = 0

    def all_to_all(self, messages: Sequence[Any]) -> list[Any]:
        """Send `messages[r]` to worker r; return the received messages in rank order."""
        return self._exchange(dict(enumerate(messages)))

    def all_gather(self, message: Any) -> list[Any]:
        """Return every worker's `message` in rank order."""
        return self.all_to_all([message] * self.world_size)

    def allreduce(self, array: Array) -> None:
        """Replace a contiguous int64 or float device `array` with its sum over all workers."""
        if self.world_size == 1 or not array.size:
            return
        with self._measure_time():
            if self.nccl:
                self.bytes_sent += self.nccl.allreduce(array.reshape(-1))
            elif array.nbytes <= SMALL_MESSAGE_BYTES:
                total = self._merge_objects(self.device.to_host(array).copy(), np.add)
                array[...] = self.device.xp.asarray(total)
            else:
                offsets = self._partition_range(array.size)
                self._reduce_columns(array.reshape(1, -1), offsets, self.world_size, gather=True)

    @property
    def uses_reduce_scatter(self) -> bool:
        """Whether `reduce_scatter` sums only each worker's local range. NCCL sums everything."""
        return self.world_size > 1 and not self.nccl

    def get_local_range(self, count: int) -> range:
        """Return the items, out of `count`, that `reduce_scatter` sums on this worker."""
        if not self.uses_reduce_scatter:
            return range(count)
        return range(*self._partition_range(count)[self.rank : self.rank + 2])

    def reduce_scatter(self, matrix: Array, column_offsets: Array) -> None:
        """Sum a contiguous int64 `matrix` over all workers, at least for this one's local range.

        Item i has the columns from `column_offsets[i]` to `column_offsets[i + 1]`.
        """
        if not self.uses_reduce_scatter:
            self.allreduce(matrix)
            return
        with self._measure_time():
            items = self.device.xp.asarray(self._partition_range(len(column_offsets) - 1))
            offsets = column_offsets[items].tolist()
            self._reduce_columns(matrix, offsets, self.world_size, gather=False)

    def allreduce_object(self, value: Any, merge: Callable[[Any, Any], Any]) -> Any:
        """Reduce every worker's small host `value` with `merge`, in rank order on all workers."""
        with self._measure_time():
            return self._merge_objects(value, merge)

    def allreduce_mean(self, values: Sequence[float]) -> list[float]:
        """Return the mean over workers of each of a few `values`, identical on all workers."""
        if self.world_size == 1:
            return list(values)
        array = self.device.xp.asarray(values, np.float64)
        self.allreduce(array)
        return (self.device.to_host(array) / self.world_size).tolist()

    @contextmanager
    def _measure_time(self) -> Iterator[None]:
        self.device.synchronize()
        start_time = time.perf_counter()
        yield
        self.elapsed_seconds += time.perf_counter() - start_time

    def _partition_range(self, count: int) -> list[int]:
        return [count * rank // self.world_size for rank in range(self.world_size + 1)]

    def _get_peers(self, size: int) -> tuple[list[int], int]:
        """Split this worker's block of `size` ranks into equal groups.

        Returns the rank in each group that has this worker's position, and the group size.
        """
        group_size = size // next((n for n in range(MAX_FANOUT, 1, -1) if size % n == 0), size)
        first = self.rank // size * size
        return list(range(first + self.rank % group_size, first + size, group_size)), group_size

    def _merge_objects[T](self, value: T, merge: Callable[[T, T], T], size: int = 0) -> T:
        peers, group_size = self._get_peers(size or self.world_size)
        if group_size > 1:
            value = self._merge_objects(value, merge, group_size)
        return functools.reduce(merge, self._exchange(dict.fromkeys(peers, value)))

    def _reduce_columns(self, matrix: Array, offsets: list[int], size: int, gather: bool) -> None:
        """Sum the columns from `offsets[r]` to `offsets[r + 1]` on rank r; on all if `gather`.

        Each step sends the other groups their columns. For any world size, a worker therefore sends
        less than one `matrix` in total, and as much again to gather the sums.
        """
        peers, group_size = self._get_peers(size)
        group_offsets = offsets[::group_size]
        columns = {r: group_offsets[r // group_size : r // group_size + 2] for r in peers}
        local_columns = columns.pop(self.rank)
        outgoing = {rank: self._encode_columns(matrix, bounds) for rank, bounds in columns.items()}
        for message in self._exchange(outgoing):
            self._decode_columns(message, matrix, local_columns, add=True)
        if group_size > 1:
            self._reduce_columns(matrix, offsets, group_size, gather)
        if gather:
            outgoing = dict.fromkeys(columns, self._encode_columns(matrix, local_columns))
            for message, bounds in zip(self._exchange(outgoing), columns.values(), strict=True):
                self._decode_columns(message, matrix, bounds, add=False)

    def _encode_columns(self, matrix: Array, bounds: list[int]) -> Any:
        begin, end = bounds
        if matrix.dtype == np.int64:
            return pack_columns(self.device, matrix, begin, end)
        return self.device.to_host(matrix[:, begin:end]).copy()

    def _decode_columns(self, message: Any, matrix: Array, bounds: list[int], add: bool) -> None:
        begin, end = bounds
        if matrix.dtype == np.int64:
            unpack_columns(self.device, message, matrix, begin, end, add)
        else:
            received = self.device.xp.asarray(message)
            matrix[:, begin:end] = matrix[:, begin:end] + received if add else received

    def _exchange(self, outgoing: Mapping[int, Any]) -> list[Any]:
        """Send `outgoing[rank]` to each rank in it, and receive from the same ranks."""
        self._tag += 1
        for rank, message in outgoing.items():
            if rank != self.rank:
                self.bytes_sent += self.transport.send(rank, self._tag, message)
        return [
            message if rank == self.rank else self.transport.receive(rank, self._tag)
            for rank, message in outgoing.items()
        ]
