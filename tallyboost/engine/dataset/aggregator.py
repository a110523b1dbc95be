"""A distributed, out-of-core group-by that sums integers for each key.

Keys are hashes, so key ranges divide the work evenly, both among workers and into partitions that
fit in memory.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tallyboost.collective.communicator import Communicator
from tallyboost.devices import Device
from tallyboost.devices.primitives import Array
from tallyboost.engine.events import Event, emit
from tallyboost.engine.store.page_store import PageStore
from tallyboost.io.spill import SpilledArray

KEY_RANGE_COUNT = 1 << 10
KEY_RANGE_STARTS = np.arange(-KEY_RANGE_COUNT // 2, KEY_RANGE_COUNT // 2) * (
    2**64 // KEY_RANGE_COUNT
)
MERGE_COPY_COUNT = 6  # copies of the entries that exist while they are exchanged and merged


def sum_by_key(entries: Array) -> Array:
    """Sum the rows of the matrix `entries` that have the same key in column 0; sort by key."""
    entries = entries.take(entries[:, 0].argsort(), axis=0)  # indexing short rows is far slower
    ends = np.flatnonzero(np.concatenate([entries[1:, 0] != entries[:-1, 0], entries[:1, 0] | 1]))
    sums = entries.cumsum(axis=0)[ends]
    sums[1:] -= sums[:-1].copy()
    sums[:, 0] = entries[ends, 0]
    return sums


class GroupByAggregator:
    """An entry is a key and `sum_count` sums. Entries beyond `max_bytes` spill to `store`."""

    def __init__(self, device: Device, store: PageStore, sum_count: int, max_bytes: int) -> None:
        self._device, self._store, self._max_bytes = device, store, max_bytes // MERGE_COPY_COUNT
        self._pending = [np.empty((0, 1 + sum_count), np.int64)]
        self._sorted_runs: list[tuple[SpilledArray, np.ndarray]] = []  # with key range offsets

    def add_entries(self, entries: Array) -> None:
        """Add int64 `entries` of shape (entry_count, 1 + sum_count)."""
        self._pending.append(self._device.to_host(sum_by_key(entries)))
        pending_bytes = sum(array.nbytes for array in self._pending)
        if pending_bytes > min(self._max_bytes, 4 * self._pending[0].nbytes):
            merged = sum_by_key(np.concatenate(self._pending))
            self._pending = [merged]
            if merged.nbytes > self._max_bytes // 2:
                run = self._store.spill_file.write_array(merged)
                self._sorted_runs.append((run, _find_range_offsets(merged)))
                self._pending = [merged[:0].copy()]
        emit(Event.ENTRIES_AGGREGATED)

    def reduce_partitions(self, communicator: Communicator) -> Iterator[np.ndarray]:
        """Yield this rank's key range of each partition, summed over `communicator`'s workers."""
        pending, self._pending = sum_by_key(np.concatenate(self._pending)), []
        pending_offsets, world_size = _find_range_offsets(pending), communicator.world_size
        nbytes = pending.nbytes + sum(run.nbytes for run, _ in self._sorted_runs)
        partition_count = max(communicator.all_gather(nbytes // max(self._max_bytes, 1) + 1))
        slice_count = min(partition_count, KEY_RANGE_COUNT) * world_size
        bounds = np.arange(slice_count + 1) * KEY_RANGE_COUNT // slice_count

        def read_slice(index: int) -> np.ndarray:
            ranges = bounds[index : index + 2]
            spilled = [run.read(*offsets[ranges]) for run, offsets in self._sorted_runs]
            return np.concatenate([pending[slice(*pending_offsets[ranges])], *spilled])

        for first in range(0, slice_count, world_size):
            messages = [read_slice(first + rank) for rank in range(world_size)]
            yield sum_by_key(np.concatenate(communicator.all_to_all(messages)))


def _find_range_offsets(entries: np.ndarray) -> np.ndarray:
    return np.append(np.searchsorted(entries[:, 0], KEY_RANGE_STARTS), len(entries))
