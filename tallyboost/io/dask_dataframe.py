"""Computes a Dask frame once, in this process or on its cluster, and spills what does not fit.

Recomputing a partition for each scan would repeat any shuffle, and might return different rows.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import dask
import distributed
import psutil
import pyarrow as pa
from distributed.system import MEMORY_LIMIT  # respects container limits

from tallyboost.data.dtypes import is_cudf
from tallyboost.io._compat import evict_worker_key
from tallyboost.io.dataframe import FrameFragment, SpillableFrame, describe_frame, to_arrow_table
from tallyboost.io.fragment import Fragment
from tallyboost.io.spill import SpillFile

MAX_IN_MEMORY_BYTES = MEMORY_LIMIT // 8  # of the partitions that are computed in this process
SPILL_FRACTION = 0.6  # of a worker's memory limit
JOB_RESERVE_BYTES = 150 << 20  # headroom under that fraction, for kernels and the first block
FUTURE_POLL_SECONDS = 1.0
SPILL_REMEDY = "set Dask's temporary-directory to another volume, or pass Parquet paths"


@dataclass(frozen=True)
class FutureFragment(FrameFragment):
    """Rows of a partition on a cluster. `frame` is its future, until the fragment is detached."""

    @property
    def future(self) -> distributed.Future:
        return self.frame

    def call_function[Result](self, function: Callable[..., Result], *args: object) -> Result:
        arguments = function, self.name, self.start, self.row_count, self.future, *args
        with secede_if_worker():
            return self.future.client.submit(_call_on_partition, *arguments, pure=False).result()


def _call_on_partition[Result](
    function: Callable[..., Result],
    name: str,
    start: int,
    row_count: int,
    frame: Any,
    *args: object,
) -> Result:
    return function(FrameFragment(name, start, row_count, frame), *args)


def compute_locally(frame: Any) -> list[tuple[Fragment, pa.Schema]]:
    """Compute the Dask `frame` on threads. Returns each partition's fragment and schema."""
    store = dask.delayed(_PartitionStore().store_partition, name="store-partition", pure=False)
    results = dask.compute(*map(store, frame.to_delayed()), scheduler="threads")
    return [
        (FrameFragment(f"partition {index}", 0, row_count, partition), schema)
        for index, (partition, row_count, schema) in enumerate(results)
    ]


class _PartitionStore:
    """Spills tables beyond MAX_IN_MEMORY_BYTES to one file, which lives as long as any of them."""

    def __init__(self) -> None:
        self._lock, self._available_bytes = threading.Lock(), MAX_IN_MEMORY_BYTES
        self._directory = dask.config.get("temporary-directory", None)
        self._spill_file: SpillFile | None = None

    def store_partition(self, partition: Any) -> tuple[Any, int, pa.Schema]:
        """The frame that replaces `partition`, with its row count and schema."""
        if is_cudf(partition):
            return partition, *describe_frame(partition)
        frame = table = to_arrow_table(partition)
        with self._lock:
            self._available_bytes -= table.nbytes
            if self._available_bytes < 0:
                self._spill_file = self._spill_file or SpillFile(self._directory, SPILL_REMEDY)
                map_table = self._spill_file.write_table(table)
                frame = SpillableFrame(lambda columns: map_table())
        return frame, len(table), table.schema


def compute_on_cluster(client: distributed.Client, frame: Any) -> list[tuple[Fragment, pa.Schema]]:
    """Compute the Dask `frame` with `client`. Returns each partition's fragment and schema."""
    partitions = frame.to_delayed()
    # In one graph, so that each partition is described before Dask spills it.
    describe = dask.delayed(_describe_partition, pure=False)
    futures = client.compute([*partitions, *map(describe, partitions)])
    description_futures = futures[len(partitions) :]
    with secede_if_worker():
        wait_for_futures(client, description_futures)
    descriptions, addresses = client.gather(description_futures), client.who_has(futures)
    results: list[tuple[Fragment, pa.Schema]] = []
    for index, (row_count, schema, task_address) in enumerate(descriptions):
        # A worker that steals the description task gets a replica, which Dask soon drops.
        future, name = futures[index], f"partition {index}"
        address = min({*addresses.get(future.key, ())} - {task_address}, default=task_address)
        results.append((FutureFragment(name, 0, row_count, future, worker_address=address), schema))
    return results


def _describe_partition(partition: Any) -> tuple[int, pa.Schema, str]:
    worker = distributed.get_worker()
    worker.loop.add_callback(spill_worker_data, worker)
    return *describe_frame(partition), worker.address


def wait_for_futures(
    client: distributed.Client, futures: list[distributed.Future], timeout: float = math.inf
) -> None:
    """Wait until all `futures` of `client` finish or one fails. Raise after `timeout` seconds."""
    deadline, pending, spill_request = time.monotonic() + timeout, futures, None
    while pending := [future for future in pending if future.status != "finished"]:
        if any(future.status == "error" for future in pending):
            return
        try:
            next((f for f in pending if f.cancelled()), pending[-1]).exception(FUTURE_POLL_SECONDS)
        except TimeoutError:
            if time.monotonic() > deadline:
                raise
            # A worker that is paused for memory runs no task, so no task can trigger its spilling.
            if spill_request is None or spill_request.done():
                call = client.run(spill_worker_data, on_error="ignore", asynchronous=True)
                loop: Any = client.loop  # declared without asyncio_loop
                spill_request = asyncio.run_coroutine_threadsafe(call, loop.asyncio_loop)


@contextlib.contextmanager
def secede_if_worker() -> Iterator[None]:
    """If the caller is a task, release its worker thread to the tasks that it waits for."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ValueError):
            distributed.get_worker()
            stack.enter_context(distributed.worker_client())
        yield


def spill_worker_data(dask_worker: distributed.Worker) -> None:
    """Make `dask_worker` spill now. Dask's threshold leaves a small worker no memory for a job."""
    limit = dask_worker.memory_manager.memory_limit or 0

    def is_over_threshold() -> bool:
        return psutil.Process().memory_info().rss + JOB_RESERVE_BYTES > SPILL_FRACTION * limit

    while limit and is_over_threshold():
        # Arrow's pool retains the memory of spilled partitions, which would make Dask pause.
        pa.default_memory_pool().release_unused()
        if not (is_over_threshold() and evict_worker_key(dask_worker)):
            break
