"""Reads a worker's shard of one dataset within its memory budget, and writes it to pages.

Blocks are the same under every budget. If a block does not fit, its columns are read in several
passes. Each feature is decoded at most twice, and once if all blocks can be cached.
"""

from __future__ import annotations

import functools
import math
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tallyboost.collective.communicator import Communicator
from tallyboost.data.block import Block
from tallyboost.data.categories import Category
from tallyboost.data.column_statistics import ColumnStatistics
from tallyboost.data.labels import LabelStatistics
from tallyboost.data.row_ranges import merge_ranges
from tallyboost.data.schema import ColumnRoles, FeatureSchema
from tallyboost.devices import Device
from tallyboost.engine.dataset.query_segments import QuerySegmentIndex
from tallyboost.engine.dataset.shuffle import QueryShuffler, assign_queries
from tallyboost.engine.events import Event, emit
from tallyboost.engine.store.page_store import (
    BUFFER_GROUPS,
    Buffers,
    Page,
    PageStore,
    RowCosts,
    RowRanges,
    is_spilled,
)
from tallyboost.engine.store.writer import PageWriter
from tallyboost.exceptions import TallyboostError
from tallyboost.io.reader import BlockReader
from tallyboost.io.row_size import ROLE_BYTES, estimate_row_size, measure_schema_columns
from tallyboost.io.sharding import Shard

DECODE_COPY_COUNT = 4  # of a block's keys, while it is decoded and the previous block is freed
SORT_COPY_COUNTS = {"cpu": 1, "cuda": 6}
SCAN_MEMORY_FRACTION = 0.8
WEIGHTED_SORT_BYTES = 40  # extra bytes per value, to sort with weights
SUMMARY_MERGE_BYTES = 1 << 18  # per column, while its quantile summaries merge
DECODER_BYTES = 5 << 19  # Arrow's buffers per column of a long row group


@dataclass(frozen=True)
class ColumnPass:
    """One pass over the columns of `schema`, whose blocks `encode_block` converts to buffers."""

    schema: FeatureSchema
    encode_block: Callable[[Block], Buffers]
    first_feature: int = 0  # the index of its first encoded feature


class ShardLoader:
    """Reads the columns of `schema` from `shard`. Every worker must make the same calls."""

    def __init__(
        self,
        device: Device,
        communicator: Communicator,
        store: PageStore,
        schema: FeatureSchema,
        shard: Shard,
    ) -> None:
        self.device, self.communicator, self.store = device, communicator, store
        self.schema, self.shard = schema, shard
        self._column_sizes = measure_schema_columns(shard.fragments, schema)
        # Scans precede the allocation of pages, so they may use most of the budget.
        workspace_bytes = store.budget.workspace_bytes
        scan_bytes = max(int(SCAN_MEMORY_FRACTION * store.get_available_bytes()), workspace_bytes)
        widths = self._compute_width(scan_bytes, True), self._compute_width(workspace_bytes, False)
        self._scan_width, self._load_width = np.min(communicator.all_gather(widths), 0).tolist()
        # With spare memory, small blocks are read in batches, and threads prefetch.
        spare_blocks = min(widths) // max(2 * len(schema.features), 1)
        block_values = shard.max_block_rows * max(len(schema.columns), 1)
        max_blocks = 1 if schema.sparse_columns else device.batch_value_count // block_values
        self._blocks_per_batch = max(min(spare_blocks, max_blocks), 1)
        self._prefetch_bytes = store.budget.batch_bytes // 2 * (spare_blocks > 0)
        self._should_cache = False
        self._cache: deque[Block] | None = None
        self._segment_index = QuerySegmentIndex(store)
        self._label_statistics: LabelStatistics | None = None
        self._category_names: dict[str, set[Category]] = {}
        self._column_statistics: ColumnStatistics = {}
        self.reader_name: str | None = None
        self.shuffled_row_count = 0

    def enable_block_cache(self, max_bytes: int) -> None:
        """Read the files only once, if the blocks and their pages together fit in `max_bytes`."""
        row_bytes = sum(8 if dtype == "float32" else 12 for dtype in self.schema.dtypes) + 256
        is_single_pass = min(self._scan_width, self._load_width) >= len(self.schema.features)
        self._should_cache = is_single_pass and self.shard.row_count * row_bytes < max_bytes

    @property
    def mean_nonzero_count(self) -> float:
        """The mean number of sparse entries per row, in the row group where it is largest."""
        return estimate_row_size(self.schema, self._column_sizes).element_count / 2

    def compute_batch_size(self) -> int:
        """Return the number of rows that fit the budget with all of their columns."""
        row_size = estimate_row_size(self.schema, self._column_sizes)
        return self.store.budget.compute_batch_size(row_size)

    def create_empty_block(self, schema: FeatureSchema) -> Block:
        """Return a block of `schema` without rows, whose encoding is a template for buffers."""
        return BlockReader(self.device, schema).allocate_block()

    def split_features(self, features: Sequence[str], is_scan: bool = True) -> list[Sequence[str]]:
        """Split `features` into groups that fit in one scan, or without `is_scan` in one load."""
        width = self._scan_width if is_scan else self._load_width
        return [features[start : start + width] for start in range(0, len(features), width)]

    def scan_features(self, features: Sequence[str], with_labels: bool = False) -> Iterator[Block]:
        """Yield batches of entire blocks with `features` and weights, and optionally `with_labels`.

        The first scan also computes the label statistics and indexes the queries.
        """
        if self._cache is not None:
            yield from self._cache
            return
        roles, is_first = self.schema.roles, self._label_statistics is None
        if not (is_first or with_labels):
            roles = ColumnRoles(weight=roles.weight, group_weight=roles.group_weight)
        schema = self.schema if self._should_cache else self.schema.select_features(features, roles)
        cache = deque[Block]()
        for block in self._read_blocks(schema, is_scan=True):
            if is_first and block.query_ids is not None:
                self._segment_index.add_block(block.query_ids, block.first_row)
            if self._should_cache:
                cache.append(block)
            yield block
        self._cache = cache if self._should_cache else None

    def iter_blocks(
        self, schema: FeatureSchema, max_rows: int, keep_cache: bool = False
    ) -> Iterator[Block]:
        """Yield the columns of `schema` in blocks of up to `max_rows`, and drain the cache.

        With `keep_cache`, cached blocks are retained, and yielded entire.
        """
        if self._cache is None:
            yield from self._read_blocks(schema, max_rows)
        elif keep_cache:
            yield from self._cache
        else:
            while self._cache:
                emit(Event.COUNTER_INCREMENTED, "rows_read", self._cache[0].row_count)
                yield from self._cache.popleft().split_rows(max_rows)

    def gather_label_statistics(self) -> LabelStatistics:
        """Return the statistics of every worker's labels."""
        self._ensure_scanned()
        gathered = self.communicator.all_gather(self._label_statistics)
        return functools.reduce(LabelStatistics.merge, gathered)

    def gather_column_statistics(self) -> list[ColumnStatistics]:
        """Return each worker's statistics of the features that it has scanned."""
        return self.communicator.all_gather(self._column_statistics)

    def gather_category_names(self, features: Sequence[str]) -> list[set[Category]]:
        """Return the names that any worker has recorded for each of the scanned `features`."""
        gathered = self.communicator.all_gather([self._category_names[name] for name in features])
        return [set().union(*names) for names in zip(*gathered, strict=True)]

    def build_pages(
        self, passes: Sequence[ColumnPass], templates: Buffers, costs: RowCosts
    ) -> tuple[list[Page], RowRanges]:
        """Run `passes` into new pages of `costs`, whose buffers are like the empty `templates`.

        Returns the pages and the ranges of the dataset rows that they contain.
        """
        communicator, shard = self.communicator, self.shard
        max_rows = min(communicator.all_gather(self._limit_batch_rows(passes, templates)))
        create_writer = functools.partial(PageWriter, self.device, self.store, templates, costs)
        if not self.schema.roles.group:
            writer = create_writer(shard.row_count, None)
            for column_pass in passes:
                writer.begin_pass(column_pass.first_feature)
                offset = 0
                for block in self.iter_blocks(column_pass.schema, max_rows):
                    writer.write_range(offset, block.row_count, column_pass.encode_block(block))
                    offset += block.row_count
            return writer.finish(), [merge_ranges([b.row_range for b in shard.block_ranges])]
        self._ensure_scanned()
        index, self._segment_index = self._segment_index, QuerySegmentIndex(self.store)
        assignment = assign_queries(communicator, index, shard.loaded_ranges)
        self.shuffled_row_count = assignment.outgoing_row_count
        writer = create_writer(int(assignment.query_offsets[-1]), assignment.query_offsets)
        batch_rows = min(max_rows, shard.max_block_rows)
        for column_pass in passes:
            writer.begin_pass(column_pass.first_feature)
            shuffler = QueryShuffler(
                communicator, index, self.shuffled_row_count, writer, batch_rows
            )
            for block in self.iter_blocks(column_pass.schema, max_rows):
                shuffler.write_block(
                    block.first_row, block.row_count, column_pass.encode_block(block)
                )
                emit(Event.ROWS_SHUFFLED)
            shuffler.flush()
        pages = writer.finish()
        self._check_query_weights(pages)
        return pages, assignment.row_ranges

    def _limit_batch_rows(self, passes: Sequence[ColumnPass], templates: Buffers) -> int:
        """There is no limit if entire batches fit, with their text, sparse elements and margins."""
        schema = max((p.schema for p in passes), key=lambda schema: len(schema.features))
        margins = [a for name, a in templates.items() if a.ndim > 1 and name not in BUFFER_GROUPS]
        output_bytes = sum(array.itemsize * math.prod(array.shape[:-1]) for array in margins)
        row_size = estimate_row_size(schema, self._column_sizes, output_bytes)
        if self._cache is not None:  # the text has been hashed already
            row_size = replace(row_size, text_bytes=0)
        batch_rows = min(self._blocks_per_batch * self.shard.max_block_rows, self.shard.row_count)
        fits = batch_rows * row_size.variable_bytes <= self.store.budget.batch_bytes
        # A prediction needs all features of a row, so its pass may exceed the load width.
        if fits and len(schema.features) <= self._load_width:
            return sys.maxsize
        return self.store.budget.compute_batch_size(row_size)

    def _compute_width(self, max_bytes: int, is_sorted: bool) -> int:
        """Return the number of columns of a block that can be processed in `max_bytes`."""
        schema, row_count = self.schema, self.shard.max_block_rows
        itemsize = 4 if set(schema.dtypes) == {"float32"} and not schema.categorical_set else 8
        column_bytes = row_count * DECODE_COPY_COUNT * itemsize
        max_bytes -= row_count * ROLE_BYTES
        if is_sorted:
            is_weighted = bool(schema.roles.weight or schema.roles.group_weight)
            column_bytes += row_count * SORT_COPY_COUNTS[self.device.device_type] * itemsize
            column_bytes += row_count * WEIGHTED_SORT_BYTES * is_weighted
            column_bytes += min(SUMMARY_MERGE_BYTES, 64 * self.shard.total_row_count)
        max_group_rows = max((f.max_group_rows for f in self.shard.fragments), default=0)
        decoder_bytes = min(2 * itemsize * max_group_rows, DECODER_BYTES)
        if not self.device.has_device_memory:
            return max(max_bytes // (column_bytes + decoder_bytes), 1)
        host_column_bytes = decoder_bytes + 2 * itemsize * row_count
        host_width = self.store.budget.host_workspace_bytes // host_column_bytes
        return max(min(max_bytes // column_bytes, host_width), 1)

    def _ensure_scanned(self) -> None:
        if self._label_statistics is None:
            deque(self.scan_features(()), maxlen=0)

    def _read_blocks(
        self, schema: FeatureSchema, max_rows: int = sys.maxsize, is_scan: bool = False
    ) -> Iterator[Block]:
        budget, feature_count = self.store.budget, len(self.schema.features)
        reader = BlockReader(
            self.device,
            schema,
            budget.workspace_bytes // 2,
            self._prefetch_bytes,
            is_scan,
            host_bytes=budget.host_workspace_bytes // 2,
            column_sizes=self._column_sizes,
        )
        for block in reader.read_blocks(self.shard, max_rows, self._blocks_per_batch):
            self.communicator.transport.check_aborted()
            # A pass over some of the features counts as that fraction of the rows.
            row_count = block.row_count * (len(schema.features) if feature_count else 1)
            emit(Event.COUNTER_INCREMENTED, "rows_read", row_count // max(feature_count, 1))
            emit(Event.BLOCK_READ)
            yield block
        self._category_names |= reader.categories
        self._column_statistics |= reader.statistics
        self.reader_name = reader.library if schema.features else self.reader_name
        if schema.roles.label and self._label_statistics is None:
            self._label_statistics = reader.label_statistics
        if self._load_width < feature_count:
            self.device.release_memory()

    def _check_query_weights(self, pages: Sequence[Page]) -> None:
        for page in pages:
            if (weights := page.buffers.get("group_weight")) is None:
                return
            weights = weights.read() if is_spilled(weights) else self.device.to_host(weights)
            assert page.query_offsets is not None
            if not np.isin(np.flatnonzero(np.diff(weights)) + 1, page.query_offsets).all():
                raise TallyboostError(
                    f"group_weight={self.schema.roles.group_weight!r} differs between rows of one "
                    "query. Pass per-row weights as weight."
                )
