"""Indexes a worker's query segments, the runs of consecutive rows that have one query id.

Scattered queries make nearly every row a segment, so a large index spills block by block.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tallyboost.engine.store.page_store import PageStore
from tallyboost.io.spill import SpilledArray

UNASSIGNED_RANK = -1
SEGMENT_PLANNING_BYTES = 200  # per segment, while queries are assigned to workers
MIN_RESIDENT_SEGMENTS = 4096
SpilledSegments = tuple[pa.Schema, SpilledArray, SpilledArray]  # Arrow IPC ids, `stacked_fields`


@dataclass(frozen=True)
class QuerySegments:
    query_ids: pa.Array
    first_rows: np.ndarray  # dataset row indices
    lengths: np.ndarray
    owner_ranks: np.ndarray  # or UNASSIGNED_RANK
    target_offsets: np.ndarray  # the index of each segment's first row on its owner

    @property
    def stacked_fields(self) -> np.ndarray:
        return np.stack([self.first_rows, self.lengths, self.owner_ranks, self.target_offsets])

    @staticmethod
    def from_query_ids(query_ids: pa.Array, first_row: int) -> QuerySegments:
        """Run-length encode the `query_ids` of the dataset rows from `first_row`."""
        encoded = pc.run_end_encode(query_ids, run_end_type=pa.int64())
        ends = encoded.run_ends.to_numpy()
        lengths = np.diff(ends, prepend=0)
        unassigned = np.full(len(ends), UNASSIGNED_RANK, np.int32), np.zeros_like(lengths)
        return QuerySegments(encoded.values, first_row + ends - lengths, lengths, *unassigned)


class QuerySegmentIndex:
    """The `QuerySegments` of each block, in row order."""

    def __init__(self, store: PageStore) -> None:
        self.store, self.segment_count = store, 0
        capacity = store.budget.host_workspace_bytes // SEGMENT_PLANNING_BYTES
        self.max_resident_segments = max(capacity, MIN_RESIDENT_SEGMENTS)
        self._blocks: list[QuerySegments | SpilledSegments] = []
        self._first_rows: list[int] = []

    def add_block(self, query_ids: pa.Array, first_row: int) -> None:
        """Index the `query_ids` of the block that starts at dataset row `first_row`."""
        segments = QuerySegments.from_query_ids(query_ids, first_row)
        self.segment_count += len(segments.lengths)
        self._first_rows.append(first_row)
        if self.segment_count <= self.max_resident_segments:
            self._blocks.append(segments)
            return
        batch, spill = pa.record_batch([segments.query_ids], ["id"]), self.store.spill_file
        ids = spill.write_array(np.frombuffer(batch.serialize(), np.uint8))
        self._blocks.append((batch.schema, ids, spill.write_array(segments.stacked_fields)))

    def __iter__(self) -> Iterator[QuerySegments]:
        return map(_load_segments, self._blocks)

    def iter_mutable(self) -> Iterator[QuerySegments]:
        """Yield each block's segments, and save changes to `owner_ranks` and `target_offsets`."""
        for block in self._blocks:
            yield (segments := _load_segments(block))
            if isinstance(block, tuple):
                block[2].write(segments.stacked_fields)

    def find_segments(self, row: int) -> QuerySegments:
        """Return the segments of the block that contains the dataset's `row`."""
        return _load_segments(self._blocks[bisect.bisect(self._first_rows, row) - 1])


def _load_segments(block: QuerySegments | SpilledSegments) -> QuerySegments:
    if isinstance(block, QuerySegments):
        return block
    schema, ids, fields = block
    return QuerySegments(pa.ipc.read_record_batch(ids.read().data, schema)[0], *fields.read())
