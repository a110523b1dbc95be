"""Divides a dataset into blocks, and assigns them to workers.

Block boundaries depend only on the numbers of rows and columns, never on files, partitions or
workers, so the same rows in the same order always produce the same model.
"""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tallyboost.data import row_ranges
from tallyboost.data.schema import FeatureSchema
from tallyboost.io.fragment import Fragment
from tallyboost.io.source import DataSource

TARGET_BLOCK_VALUES = 1 << 25
MIN_BLOCK_ROWS = 4096
MAX_BLOCK_ROWS = 1 << 19  # one column of a block must fit the smallest worker
TARGET_BLOCK_COUNT = 24  # divisible by 1, 2, 3, 4, 6, 8 or 12 workers
SPARSE_ROW_WIDTH = 256  # the number of columns that a sparse row counts as


@dataclass(frozen=True)
class BlockRange:
    """Consecutive blocks, and the fragments that contain exactly their rows."""

    first_block: int
    offsets: list[int]  # each block's first row in the dataset, then the end of the last block
    fragments: list[Fragment]

    @property
    def row_range(self) -> tuple[int, int]:
        return self.offsets[0], self.offsets[-1]


@dataclass(frozen=True)
class Shard:
    """The blocks of a dataset that are assigned to one worker."""

    block_ranges: list[BlockRange]
    total_block_count: int
    total_row_count: int
    max_block_rows: int
    loaded_ranges: np.ndarray  # (range_count, 2): rows of these blocks that a worker already has

    @property
    def row_count(self) -> int:
        return sum(blocks.offsets[-1] - blocks.offsets[0] for blocks in self.block_ranges)

    @property
    def fragments(self) -> list[Fragment]:
        return [fragment for blocks in self.block_ranges for fragment in blocks.fragments]

    def map_fragments(self, transform: Callable[[Fragment], Fragment]) -> Shard:
        """A copy in which each fragment is replaced by `transform(fragment)`."""
        ranges = [replace(b, fragments=[*map(transform, b.fragments)]) for b in self.block_ranges]
        return replace(self, block_ranges=ranges)


def count_block_columns(schema: FeatureSchema, *, is_training: bool = False) -> int:
    """The `column_count` that determines the block boundaries for `schema`.

    Sparse rows count only if `is_training`. Changing the result changes models and output files.
    """
    return len(schema.features) + SPARSE_ROW_WIDTH * bool(is_training and schema.sparse_columns)


def compute_block_rows(column_count: int) -> int:
    """The maximum number of rows in a block of `column_count` columns."""
    return min(max(TARGET_BLOCK_VALUES // max(column_count, 1), MIN_BLOCK_ROWS), MAX_BLOCK_ROWS)


def assign_shards(
    dataset: DataSource,
    column_count: int,
    addresses: Sequence[str | None],
    loaded_ranges: Sequence[np.ndarray] = (),
) -> list[Shard]:
    """A shard of `dataset` for each worker in `addresses`, in blocks sized for `column_count`.

    A block goes to the worker that has the majority of its rows in memory, or else to the least
    loaded one. `loaded_ranges` has each worker's row ranges from an earlier attempt; blocks that
    they cover are not assigned.
    """
    row_count = dataset.row_count
    min_count = -(-row_count // compute_block_rows(column_count))
    block_count = max(min_count, min(TARGET_BLOCK_COUNT, row_count // MIN_BLOCK_ROWS), 1)
    offsets = [row_count * index // block_count for index in range(block_count + 1)]
    loaded_ranges = loaded_ranges or [row_ranges.EMPTY_RANGES] * len(addresses)
    return _assign_blocks(dataset, offsets, addresses, loaded_ranges)


def create_single_shard(dataset: DataSource, column_count: int) -> Shard:
    """All of `dataset` in the fewest blocks for `column_count`, where boundaries do not matter."""
    offsets = [*range(0, dataset.row_count, compute_block_rows(column_count)), dataset.row_count]
    return _assign_blocks(dataset, offsets, [None], [row_ranges.EMPTY_RANGES])[0]


def _assign_blocks(
    dataset: DataSource,
    offsets: list[int],
    addresses: Sequence[str | None],
    loaded_ranges: Sequence[np.ndarray],
) -> list[Shard]:
    starts = np.cumsum([0, *(fragment.row_count for fragment in dataset.fragments)])
    block_count, loaded = len(offsets) - 1, row_ranges.merge_ranges(loaded_ranges)
    ranks = {address: rank for rank, address in enumerate(addresses) if address}
    missing = np.flatnonzero(~row_ranges.contains_ranges(loaded, offsets[:-1], offsets[1:]))
    row_counts = map(row_ranges.count_range_rows, loaded_ranges)
    loads = [row_count * block_count / max(offsets[-1], 1) for row_count in row_counts]
    balanced_ranks = dict(zip(missing.tolist(), _balance_loads(loads, len(missing)), strict=True))

    def slice_fragments(start: int, stop: int) -> list[Fragment]:
        indices = range(np.searchsorted(starts, start, "right") - 1, np.searchsorted(starts, stop))
        return [
            dataset.fragments[i].slice_rows(
                int(max(start - starts[i], 0)), int(min(stop, starts[i + 1]) - starts[i])
            )
            for i in indices
        ]

    def select_rank(block_index: int) -> int | None:
        if block_index not in balanced_ranks:
            return None
        local_rows: Counter[int] = Counter()
        for fragment in slice_fragments(offsets[block_index], offsets[block_index + 1]):
            if fragment.worker_address in ranks:
                local_rows[ranks[fragment.worker_address]] += fragment.row_count
        return local_rows.most_common(1)[0][0] if local_rows else balanced_ranks[block_index]

    def create_shard(ranges: list[BlockRange]) -> Shard:
        overlaps = [row_ranges.find_overlapping(loaded, *blocks.row_range) for blocks in ranges]
        return Shard(ranges, block_count, offsets[-1], max_rows, row_ranges.merge_ranges(overlaps))

    max_rows = int(np.diff(offsets).max(initial=1))
    ranges_by_rank: list[list[BlockRange]] = [[] for _ in addresses]
    for rank, group in itertools.groupby(range(block_count), select_rank):
        indices = list(group)
        range_offsets = offsets[indices[0] : indices[-1] + 2]
        if rank is not None:
            fragments = slice_fragments(range_offsets[0], range_offsets[-1])
            ranges_by_rank[rank].append(BlockRange(indices[0], range_offsets, fragments))
    return list(map(create_shard, ranges_by_rank))


def _balance_loads(loads: list[float], block_count: int) -> list[int]:
    """A rank for each block, in ascending order, chosen to equalize `loads`."""
    heap, ranks = sorted((load, rank) for rank, load in enumerate(loads)), []
    for _ in range(block_count):
        load, rank = heap[0]
        heapq.heapreplace(heap, (load + 1, rank))
        ranks.append(rank)
    return sorted(ranks)
