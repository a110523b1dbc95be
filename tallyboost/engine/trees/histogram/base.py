"""The device-independent part of partitioning a page's rows and building their histograms.

Partitioning lists the rows of each built node. The lists are concatenated into one sequence of
work, which is divided into equal work ranges. A backend supplies only the kernels that partition
rows and accumulate a work range.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from tallyboost.devices.base import Device
from tallyboost.devices.primitives import (
    WARP_SIZE,
    Array,
    Scalar,
    WorkRange,
    get_lane_id,
    iter_warp_items,
    sync_warp,
    warp_broadcast_last,
    warp_kernel,
    warp_prefix_sum,
)
from tallyboost.engine.store.page_store import Buffers
from tallyboost.engine.trees.node_table import (
    BIT_WIDTH,
    BUILT_SLOT,
    PAIR_COUNT,
    SIBLING_NODE,
    SIBLING_SLOT,
    NodeTable,
)
from tallyboost.engine.trees.partitioner.base import (
    RANGE_LENGTH,
    RANGE_START,
    PageRows,
    PartitionContext,
    select_root_rows,
)

NODE_COST = 1024  # flushing a histogram takes about as long as accumulating this many rows
CLEAR_TILE_SIZE = 2048
ROOT_TILE_ROWS = 1024


class WorkPlan(NamedTuple):
    """The division of a batch into work ranges. Arrays are int64 unless stated."""

    batch: Array  # see `NodeTable`
    counters: Array
    node_ranges: Array  # see `PageRows`
    work_offsets: Array  # the rows of pair p in row range r start at [p * row ranges + r]
    work_range_size: Array  # (1,)
    is_exclusive: Array  # uint8 (pairs,): one flush writes the histogram, so it needs no clearing


class PlanParams(NamedTuple):
    """The scalar inputs of `plan_work_ranges`."""

    row_count: int
    work_range_count: int
    min_work_range_size: int
    pass_count: int  # a node's length in `work_offsets` is that of one pass
    has_int32_accumulators: bool
    has_unsampled_rows: bool
    is_only_page: bool


class HistogramInput(NamedTuple):
    """The rows to accumulate."""

    bins: Array  # (rows, row stride), row-major; for `build_histograms_cuda`, as uint32 words
    gradient_pairs: Array  # int64 (rows,): an int32 gradient in the low half, and a hessian
    row_indices: Array  # see `PageRows`
    is_identity: bool  # the node has all rows in order, and `row_indices` is not read


def get_max_int32_rows(quantization: Array) -> int:
    """Return how many rows of the width in `quantization` can be summed in int32."""
    return (1 << (32 - int(quantization[BIT_WIDTH]))) - 1


def get_rows_per_pass(row_count: Scalar, pass_count: int) -> Scalar:
    """Return `row_count` / `pass_count`, rounded up."""
    return np.int64(np.uint32(row_count + pass_count - 1) // np.uint32(pass_count))


@warp_kernel
def plan_work_ranges(
    span: WorkRange, plan: WorkPlan, params: PlanParams, quantization: Array, row_counts: Array
) -> None:
    """Divide each parent's node range between its children, and fill in the rest of `plan`.

    Consumes and resets `row_counts`, int32 (row ranges, pairs). Launched with one item.
    """
    batch, counters, node_ranges, work_offsets, work_range_size, is_exclusive = plan
    range_count, work_range_count = len(node_ranges), params.work_range_count
    for _ in iter_warp_items(span):
        pair_count, end = counters[0, PAIR_COUNT], 0
        for first in range(0, pair_count * range_count, WARP_SIZE):
            index, length = first + get_lane_id(), 0
            pair, row_range = index // range_count, index % range_count
            if pair < pair_count:
                built = node_ranges[row_range, batch[pair, BUILT_SLOT]]
                sibling = node_ranges[row_range, batch[pair, SIBLING_SLOT]]
                count = row_counts[row_range, pair]
                if batch[pair, SIBLING_NODE] < 0:
                    built[RANGE_START] = params.row_count * row_range // range_count
                    total = params.row_count * (row_range + 1) // range_count - built[RANGE_START]
                    built[RANGE_LENGTH] = count if params.has_unsampled_rows else total
                else:
                    built[RANGE_START], built[RANGE_LENGTH] = sibling[RANGE_START], count
                    sibling[RANGE_START] += built[RANGE_LENGTH]
                    sibling[RANGE_LENGTH] -= built[RANGE_LENGTH]
                row_counts[row_range, pair] = 0
                length = get_rows_per_pass(built[RANGE_LENGTH], params.pass_count)
                length += NODE_COST if row_range == range_count - 1 else 0
            end += warp_prefix_sum(length)
            if pair < pair_count:
                work_offsets[index + 1] = end
            end = warp_broadcast_last(end)
        sync_warp()
        size = max((end + work_range_count - 1) // work_range_count, params.min_work_range_size)
        work_range_size[0] = size
        for pair in range(get_lane_id(), pair_count, WARP_SIZE):
            start, stop = work_offsets[pair * range_count], work_offsets[(pair + 1) * range_count]
            fits_int32 = stop - start - NODE_COST <= get_max_int32_rows(quantization)
            is_one_flush = params.is_only_page and (fits_int32 or not params.has_int32_accumulators)
            is_exclusive[pair] = is_one_flush and start // size == (stop - 1) // size


@warp_kernel
def clear_histograms(
    span: WorkRange, batch: Array, counters: Array, is_exclusive: Array, pool: Array
) -> None:
    """Zero the built histograms in `pool`, int64 (slots, size), except the exclusive ones.

    An item is a tile of one pair's histogram. `WorkPlan` documents the other arrays.
    """
    tile_count = (pool.shape[1] + CLEAR_TILE_SIZE - 1) // CLEAR_TILE_SIZE
    for item in iter_warp_items(span):
        pair, start = item // tile_count, item % tile_count * CLEAR_TILE_SIZE
        if pair < counters[0, PAIR_COUNT] and not is_exclusive[pair]:
            tile = pool[batch[pair, BUILT_SLOT], start : start + CLEAR_TILE_SIZE]
            for index in range(get_lane_id(), len(tile), WARP_SIZE):
                tile[np.uint64(index)] = 0


def find_sibling_pair(work_offsets: Array, range_count: int, pair_count: int, offset: int) -> int:
    """Binary search `work_offsets`, of `pair_count` pairs of `range_count` row ranges, for the
    pair that contains `offset`."""
    low, high = 0, pair_count
    while high - low > 1:
        middle = (low + high) >> 1
        if work_offsets[middle * range_count] <= offset:
            low = middle
        else:
            high = middle
    return low


class HistogramBuilder(ABC):
    """Adds pages of up to `max_rows` rows, with bins of `bin_dtype`, to the histograms in `pool`.

    `offsets` (layers, features + 1) has each feature's first bin. A page has its bins twice:
    column-major, since partitioning reads one feature of many rows, and row-major, since
    accumulation reads many features of one row.
    """

    work_range_count: int
    min_work_range_size = 1024
    has_int32_accumulators: bool

    def __init__(
        self,
        device: Device,
        table: NodeTable,
        pool: Array,
        offsets: Array,
        has_categorical_splits: bool,
        max_rows: int,
        bin_dtype: np.dtype,
    ) -> None:
        xp, pair_count = device.xp, len(table.batch)
        self.device, self.node_table, self.pool = device, table, pool
        self._layer_offsets, self.feature_count = list(offsets), offsets.shape[1] - 1
        self.has_categorical_splits = has_categorical_splits
        self.has_wide_bins = bin_dtype != np.uint8
        self.row_indices = xp.zeros(max_rows, np.uint32)
        # Gradient pairs with a hessian of 1, from which the second layer counts rows.
        self._unit_pairs = xp.full(max_rows * (len(offsets) - 1), 1 << 32, np.int64)
        self.row_counts = xp.zeros((device.row_range_count, pair_count), np.int32)
        self.work_offsets = xp.zeros(pair_count * device.row_range_count + 1, np.int64)
        self.work_range_size = xp.zeros(1, np.int64)
        self.is_exclusive = xp.zeros(pair_count, np.uint8)
        self._configure_backend()

    def select_rows(self, page: Buffers, is_root: bool, has_unsampled_rows: bool) -> None:
        """List the rows of `page` that are in built nodes. With `is_root`, a list is needed only
        if `has_unsampled_rows`."""
        row_count, table = len(page["gradient_pairs"]), self.node_table
        outputs, range_count = (self.row_counts, self.row_indices), self.device.row_range_count
        if row_count and not is_root:
            self.partition_rows(
                PartitionContext(table.bitsets, table.pair_indices, table.batch, table.counters),
                PageRows(
                    page["column_major_bins"], page["row_node_ids"], page["node_ranges"], *outputs
                ),
            )
        elif row_count and has_unsampled_rows:
            tile_count = -(-row_count // ROOT_TILE_ROWS) if self.device.is_simt else 1
            args, cost = (page["row_node_ids"], tile_count, *outputs), row_count // range_count
            self.device.run_kernel(select_root_rows, range_count * tile_count, *args, cost=cost)

    def build_histograms(
        self,
        page: Buffers,
        pair_count: int,
        is_root: bool,
        has_unsampled_rows: bool,
        is_only_page: bool,
        is_cleared: bool,
    ) -> None:
        """Accumulate the rows that `select_rows` listed for `page`, for up to `pair_count` pairs.

        Unless `is_only_page`, the caller clears the histograms before the first page. `is_cleared`
        states that they are already zero.
        """
        table, row_count = self.node_table, len(page["gradient_pairs"])
        work = self.work_offsets, self.work_range_size, self.is_exclusive
        plan = WorkPlan(table.batch, table.counters, page["node_ranges"], *work)
        sizes = row_count, self.work_range_count, self.min_work_range_size
        flags = self.has_int32_accumulators, has_unsampled_rows, is_only_page
        params = PlanParams(*sizes, self.get_pass_count(row_count, pair_count), *flags)
        self.device.run_kernel(
            plan_work_ranges, 1, plan, params, table.quantization, self.row_counts
        )
        if is_only_page and not is_cleared:
            self.clear_histograms(pair_count)
        is_identity = is_root and not has_unsampled_rows
        layer_pairs = (page["gradient_pairs"], self._unit_pairs)
        for offsets, gradient_pairs in zip(self._layer_offsets, layer_pairs, strict=False):
            rows = HistogramInput(
                page["row_major_bins"], gradient_pairs, self.row_indices, is_identity
            )
            self.accumulate_histograms(plan, rows, offsets, pair_count)

    def clear_histograms(self, pair_count: int) -> None:
        """Zero the built histograms of up to `pair_count` pairs, except the exclusive ones."""
        table, item_count = self.node_table, pair_count * -(-self.pool.shape[1] // CLEAR_TILE_SIZE)
        args = table.batch, table.counters, self.is_exclusive, self.pool
        self.device.run_kernel(clear_histograms, item_count, *args, cost=CLEAR_TILE_SIZE // 4)

    def get_pass_count(self, row_count: int, pair_count: int) -> int:
        """Return the number of launches for a page of `row_count` rows and `pair_count` pairs."""
        return 1

    @staticmethod
    @abstractmethod
    def get_row_stride(feature_count: int) -> int:
        """Return the row-major row length for `feature_count`, padded to a multiple of 8."""

    @abstractmethod
    def _configure_backend(self) -> None:
        """Specialize the kernels, allocate their scratch arrays and set `work_range_count`."""

    @abstractmethod
    def partition_rows(self, context: PartitionContext, rows: PageRows) -> None:
        """Advance `rows` one level, and list and count those of the built nodes in `context`."""

    @abstractmethod
    def accumulate_histograms(
        self, plan: WorkPlan, rows: HistogramInput, offsets: Array, pair_count: int
    ) -> None:
        """Add `rows` to the layer with `offsets`, following the `plan` for `pair_count` pairs."""
