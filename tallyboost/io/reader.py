"""Reads a worker's shard as blocks of keys on its device."""

from __future__ import annotations

import functools
import sys
from collections.abc import Generator, Iterator
from contextlib import closing

import numpy as np
import pyarrow as pa

from tallyboost.data.block import Block
from tallyboost.data.categories import MAX_CATEGORY_NAMES, Category, to_categories
from tallyboost.data.keys import write_keys
from tallyboost.data.labels import LabelStatistics
from tallyboost.data.schema import FeatureSchema
from tallyboost.data.sparse_rows import SparseRows
from tallyboost.devices.base import Device
from tallyboost.io.encoder import BatchEncoder, EncodedBatch
from tallyboost.io.role_columns import NUMERIC_ROLES
from tallyboost.io.row_size import ColumnSizes, measure_schema_columns
from tallyboost.io.scanner import DEFAULT_HOST_BYTES, ScanLimits, scan_fragments
from tallyboost.io.sharding import BlockRange, Shard
from tallyboost.process_settings import override_arrow_threads

MAX_PREFETCH_BYTES = 4 << 30
MIN_MEASURED_ROWS = 4096  # of a frame: measuring would increase a small prediction's latency


class BlockReader:
    """Reads the columns of `schema` onto `device`: with cuDF within `cudf_bytes`, or with Arrow.

    It prefetches up to `prefetch_bytes`. With `collects_statistics`, it fills `statistics`. One
    batch's text and sparse elements use at most `host_bytes`, according to `column_sizes`, which
    are measured by default.
    """

    def __init__(
        self,
        device: Device,
        schema: FeatureSchema,
        cudf_bytes: int = sys.maxsize,
        prefetch_bytes: int = 0,
        collects_statistics: bool = False,
        *,
        host_bytes: int = DEFAULT_HOST_BYTES,
        column_sizes: ColumnSizes | None = None,
    ) -> None:
        self._device, self._schema, self._column_sizes = device, schema, column_sizes
        self._budgets = cudf_bytes, min(prefetch_bytes, MAX_PREFETCH_BYTES), host_bytes
        self._encoder = BatchEncoder(device, schema, collects_statistics)
        self._upload_indices = functools.cache(lambda indices: device.xp.asarray(indices, np.int64))
        self.library: str | None = None  # that decoded the last batch
        self.label_statistics = LabelStatistics()
        self.statistics = self._encoder.collector.statistics
        # Each categorical feature's categories, until there are over MAX_CATEGORY_NAMES.
        self.categories: dict[str, set[Category]] = {n: set() for n in schema.categorical_features}

    def read_blocks(
        self, shard: Shard, max_rows: int = sys.maxsize, blocks_per_batch: int = 1
    ) -> Generator[Block]:
        """Yield the rows of `shard`, at most `max_rows` at a time.

        `blocks_per_batch` blocks are concatenated if they fit, and otherwise each block is split.
        So for any `max_rows`, no result crosses a multiple of `blocks_per_batch` blocks.
        """
        if blocks_per_batch * shard.max_block_rows > max_rows:
            blocks_per_batch = 1
        if (sizes := self._column_sizes) is None:
            is_large = shard.row_count >= MIN_MEASURED_ROWS
            fragments = [fragment for fragment in shard.fragments if is_large or fragment.is_file]
            sizes = measure_schema_columns(fragments, self._schema)
        block_rows = min(shard.max_block_rows, max_rows)
        limits = ScanLimits(block_rows, blocks_per_batch * block_rows, *self._budgets, sizes)
        with override_arrow_threads(self._device.thread_count):
            for block_range in shard.block_ranges:
                scan = scan_fragments(self._device, self._encoder, block_range.fragments, limits)
                with closing(scan):
                    batches = map(self._merge_statistics, scan)
                    yield from self._rebatch_rows(batches, block_range, max_rows, blocks_per_batch)

    def allocate_block(self, row_count: int = 0) -> Block:
        """A block of `row_count` rows whose keys are uninitialized."""
        xp, schema = self._device.xp, self._schema
        keys = [xp.empty((len(g), row_count), schema.get_group_dtype(g)) for g in schema.key_groups]
        category_keys = xp.empty((len(schema.categorical_features), row_count), np.int64)
        roles = [role for role in NUMERIC_ROLES if getattr(schema.roles, role)]
        role_values = {role: xp.empty(0, NUMERIC_ROLES[role]) for role in roles}
        query_ids = pa.array([], pa.int64()) if schema.roles.group else None
        return Block(0, 0, row_count, keys, category_keys, role_values, query_ids)

    def _merge_statistics(self, batch: EncodedBatch) -> EncodedBatch:
        self.library = batch.library
        if batch.label_statistics:
            self.label_statistics = self.label_statistics.merge(batch.label_statistics)
        for name, distinct in batch.categories.items():
            if len(self.categories[name]) <= MAX_CATEGORY_NAMES:
                self.categories[name].update(to_categories(distinct))
        batch.categories.clear()  # a block's batches stay alive together, and would retain the text
        self._encoder.counts_classes = self.label_statistics.class_counts is not None
        return batch

    def _rebatch_rows(
        self, batches: Iterator[EncodedBatch], blocks: BlockRange, max_rows: int, block_count: int
    ) -> Iterator[Block]:
        batch, start = next(batches), 0
        for index in range(0, len(blocks.offsets) - 1, block_count):
            offsets = blocks.offsets[index : index + block_count + 1]
            for first_row in range(offsets[0], offsets[-1], max_rows):
                slices, remaining = [], min(offsets[-1] - first_row, max_rows)
                while remaining:
                    if start == batch.row_count:
                        batch, start = next(batches), 0
                    length = min(remaining, batch.row_count - start)
                    slices.append((batch, start, start + length))
                    start, remaining = start + length, remaining - length
                block = self._concatenate_slices(slices)
                block.index, block.first_row = blocks.first_block + index, first_row
                block.offsets = [offset - first_row for offset in offsets]
                yield block

    def _concatenate_slices(self, slices: list[tuple[EncodedBatch, int, int]]) -> Block:
        xp, first, offset = self._device.xp, slices[0][0], 0
        block = self.allocate_block(sum(stop - start for _, start, stop in slices))
        matrices = *block.keys, block.category_keys
        for batch, start, stop in slices:
            for matrix_index, feature_indices, bits, is_float in batch.features:
                target = matrices[matrix_index], self._upload_indices(feature_indices), offset
                write_keys(self._device, bits, start, stop - start, is_float, *target)
            offset += stop - start
        block.role_values = {
            role: xp.concatenate([b.role_values[role][start:stop] for b, start, stop in slices])
            for role in first.role_values
        }
        ids = [b.query_ids[start:stop] for b, start, stop in slices if b.query_ids is not None]
        block.query_ids = pa.concat_arrays(ids) if ids else None
        sparse = [(batch.sparse, start, stop) for batch, start, stop in slices if batch.sparse]
        block.sparse = first.sparse and SparseRows.concatenate(sparse)
        return block
