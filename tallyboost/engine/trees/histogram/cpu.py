"""Histogram building on CPU threads, each with a private, cache-resident histogram.

A private histogram is int64. If `is_packed`, both sums of a bin fit in 32 bits and share one
element; otherwise a bin has two elements.
"""

from __future__ import annotations

import numpy as np

from tallyboost.devices.cpu.intrinsics import add_int64_pair, atomic_exchange, llvm_prefetch
from tallyboost.devices.primitives import (
    Array,
    Function,
    Scalar,
    WorkRange,
    iter_thread_items,
    kernel,
)
from tallyboost.engine.trees.histogram.base import (
    HistogramBuilder,
    HistogramInput,
    WorkPlan,
    find_sibling_pair,
    get_max_int32_rows,
)
from tallyboost.engine.trees.node_table import BIT_WIDTH, BUILT_SLOT, PAIR_COUNT
from tallyboost.engine.trees.partitioner.base import (
    RANGE_LENGTH,
    RANGE_START,
    PageRows,
    PartitionContext,
)
from tallyboost.engine.trees.partitioner.cpu import (
    PARTITION_CHUNK_ROWS,
    partition_rows_cpu,
    unpack_splits,
)

FEATURE_BLOCK_SIZE = 192  # features in a private histogram
FEATURE_TILE_SIZE = 32  # features accumulated in one pass over a chunk of rows
MIN_GROUP_FEATURES = 96  # for each thread group, if features are divided among threads
MIN_ROW_PARALLEL_ROWS = 1 << 16  # per thread; from this size, threads divide only the rows
HISTOGRAM_CHUNK_ROWS = 2048
HISTOGRAM_PREFETCH_ROWS = 16
LOCK_COUNT = 2048
# Bins from one feature to the next in a private histogram; specialized for 16-bit bins. A constant
# makes each offset an immediate, and the extra cache line avoids cache set conflicts between
# features with few bins.
FEATURE_STRIDE, WIDE_FEATURE_STRIDE = 256 + 8, 4097 + 7
u64: Function = np.uint64  # unsigned indices skip Numba's negative index handling
Range = tuple[int, int]  # start, stop
Locking = tuple[Array, int, int]  # the locks, feature 0's lock, and the feature to flush first


def accumulate_row(
    histogram: Array, row: tuple[Array, Scalar, Scalar], first: int, count: int, is_packed: bool
) -> None:
    """Add a `row` (flat bins, its offset, its gradient pair) to `count` features from `first`."""
    bins, offset, pair = row
    for feature in range(first, first + count):
        index = u64(feature * FEATURE_STRIDE) + bins[offset + u64(feature)]
        if is_packed:  # one addition updates both sums; the flush corrects any borrow
            histogram[index] += (pair >> 32 << 32) + np.int32(pair)
        else:
            add_int64_pair(histogram, u64(2) * index, np.int64(np.int32(pair)), pair >> 32)


def accumulate_feature_tile(
    rows: HistogramInput, chunk: Range, first: int, width: int, histogram: Array, is_packed: bool
) -> None:
    """Add a `chunk` of `rows` to `histogram`, for the `width` features from `first`."""
    matrix, gradient_pairs, row_indices, is_identity = rows
    bins, stride, tail = matrix.reshape(-1)[first:], u64(matrix.shape[1]), width & ~3
    for index in range(u64(chunk[0]), u64(chunk[1])):
        row, prefetch_row = index, index + u64(HISTOGRAM_PREFETCH_ROWS)
        if not is_identity:
            row, prefetch_row = u64(row_indices[index]), u64(row_indices[prefetch_row])
        llvm_prefetch(gradient_pairs, prefetch_row)
        llvm_prefetch(bins, prefetch_row * stride)
        llvm_prefetch(bins, prefetch_row * stride + u64(width - 1))
        row_data = bins, row * stride, gradient_pairs[row]
        for quad in range(FEATURE_TILE_SIZE // 4):  # constant trip counts are unrolled
            if 4 * quad + 4 <= width:
                accumulate_row(histogram, row_data, 4 * quad, 4, is_packed)
        for extra in range(3):
            if extra < width & 3:
                accumulate_row(histogram, row_data, tail + extra, 1, is_packed)


def accumulate_feature_block(
    rows: HistogramInput, start: int, stop: int, block: Range, histogram: Array, is_packed: bool
) -> None:
    """Add `rows` from `start` to `stop` to `histogram`, for the features in `block`.

    Each chunk of rows stays in cache while all feature tiles are accumulated.
    """
    first, last = block
    tile_count = (last - first + FEATURE_TILE_SIZE - 1) // FEATURE_TILE_SIZE
    width = (last - first + 4 * tile_count - 1) // (4 * tile_count) * 4
    for chunk_start in range(start, stop, HISTOGRAM_CHUNK_ROWS):
        chunk = chunk_start, min(chunk_start + HISTOGRAM_CHUNK_ROWS, stop)
        for feature in range(first, last, width):
            offset, count = (feature - first) * FEATURE_STRIDE, min(width, last - feature)
            if is_packed:
                accumulate_feature_tile(rows, chunk, feature, count, histogram[offset:], True)
            else:
                accumulate_feature_tile(rows, chunk, feature, count, histogram[2 * offset :], False)


def flush_thread_histogram(
    private: Array,
    shared: Array,
    offsets: Array,
    is_packed: bool,
    overwrite: bool,
    locking: Locking,
) -> None:
    """Add the `private` histogram to (or `overwrite`) the `shared` one at `offsets`, and zero it.

    Each feature has a spinlock in `locking`. Threads start at different features, which reduces
    contention.
    """
    (locks, first_lock, start), feature_count = locking, len(offsets) - 1
    mask = 0 if overwrite else -1
    for step in range(start, start + feature_count):
        feature = step - feature_count * (step >= feature_count)
        target = shared[2 * offsets[feature] : 2 * offsets[feature + 1]]
        source = private[feature * FEATURE_STRIDE * (1 if is_packed else 2) :]
        lock = 8 * ((first_lock + feature) & (LOCK_COUNT - 1))
        while not overwrite and atomic_exchange(locks, lock, 1):
            pass
        if is_packed:
            for index in range(len(target) >> 1):
                sums, even, odd = source[u64(index)], u64(2 * index), u64(2 * index) + u64(1)
                target[even] = (target[even] & mask) + np.int32(sums)
                target[odd] = (target[odd] & mask) + ((sums - np.int32(sums)) >> 32)
                source[u64(index)] = 0
        else:
            for index in range(len(target)):
                total = (target[u64(index)] & mask) + source[u64(index)]
                target[u64(index)], source[u64(index)] = total, 0
        if not overwrite:
            atomic_exchange(locks, lock, 0)


@kernel
def build_histograms_cpu(
    span: WorkRange,
    plan: WorkPlan,
    rows: HistogramInput,
    offsets: Array,
    pool: Array,
    quantization: Array,
    thread_histograms: Array,
    locks: Array,
    group_count: int,
) -> None:
    """Add `rows` to `pool`, int64 (slots, size), at the bin `offsets` (features + 1,).

    An item is a thread, which takes one work range of `plan` for one of `group_count` feature
    groups. `thread_histograms` (threads, size) and `locks` are int64, and zero between calls.
    """
    batch, counters, node_ranges, work_offsets, work_range_size, is_exclusive = plan
    range_count, pair_count = len(node_ranges), counters[0, PAIR_COUNT]
    feature_count = len(offsets) - 1
    is_packed, thread_count = quantization[BIT_WIDTH] == 16, len(thread_histograms)
    max_rows = get_max_int32_rows(quantization) if is_packed else 1 << 32
    for thread in iter_thread_items(span):
        private, (work_range, group) = thread_histograms[thread], divmod(thread, group_count)
        group_stop = feature_count * (group + 1) // group_count
        low, high = work_range * work_range_size[0], (work_range + 1) * work_range_size[0]
        for pair in range(
            find_sibling_pair(work_offsets, range_count, pair_count, low), pair_count
        ):
            pair_offsets = work_offsets[pair * range_count :]
            if pair_offsets[0] >= high or pair_offsets[range_count] <= low:
                break
            slot = batch[pair, BUILT_SLOT]
            for first in range(
                feature_count * group // group_count, group_stop, FEATURE_BLOCK_SIZE
            ):
                last = min(first + FEATURE_BLOCK_SIZE, group_stop)
                first_flushed = (last - first) * thread // thread_count
                locking = locks, pair * feature_count + first, first_flushed
                shared, bin_offsets = pool[slot], offsets[first : last + 1]
                overwrite, capacity = is_exclusive[pair] != 0, max_rows
                for row_range in range(range_count):
                    origin = node_ranges[row_range, slot, RANGE_START]
                    count = node_ranges[row_range, slot, RANGE_LENGTH]
                    offset = pair_offsets[row_range]
                    start, stop = origin + max(low - offset, 0), origin + min(high - offset, count)
                    while start < stop:
                        if capacity == 0:
                            flush_thread_histogram(
                                private, shared, bin_offsets, is_packed, overwrite, locking
                            )
                            overwrite, capacity = False, max_rows
                        end = min(stop, start + capacity)
                        accumulate_feature_block(
                            rows, start, end, (first, last), private, is_packed
                        )
                        start, capacity = end, capacity - (end - start)
                flush_thread_histogram(private, shared, bin_offsets, is_packed, overwrite, locking)


class CpuHistogramBuilder(HistogramBuilder):
    """Divides the rows, and for short, wide pages also the features, among threads."""

    has_int32_accumulators = False

    def _configure_backend(self) -> None:
        self.row_indices = np.zeros(len(self.row_indices) + HISTOGRAM_PREFETCH_ROWS, np.uint32)
        # Threads that share a node's rows each flush all its bins, which dominates on wide data.
        thread_count, table = self.device.thread_count, self.node_table
        is_short = len(self.row_indices) < MIN_ROW_PARALLEL_ROWS * thread_count
        max_groups = min(max(self.feature_count // MIN_GROUP_FEATURES * is_short, 1), thread_count)
        self._group_count = max(n for n in range(1, max_groups + 1) if thread_count % n == 0)
        self.work_range_count = thread_count // self._group_count
        stride = WIDE_FEATURE_STRIDE if self.has_wide_bins else FEATURE_STRIDE
        self._build = build_histograms_cpu.specialize(FEATURE_STRIDE=stride)
        self._unpack = unpack_splits.specialize(HAS_CATEGORICAL=self.has_categorical_splits)
        self._partition = partition_rows_cpu.specialize(HAS_CATEGORICAL=self.has_categorical_splits)
        self._splits = np.zeros(4 * len(table.packed_splits), np.uint32)
        size = 2 * stride * min(self.feature_count, FEATURE_BLOCK_SIZE)
        self._histograms = np.zeros((thread_count, size), np.int64)
        self._locks = np.zeros(8 * LOCK_COUNT, np.int64)  # a cache line for each lock
        self._cursors = np.zeros((thread_count, len(table.batch) + 16), np.int64)
        self._selections = np.zeros((thread_count, PARTITION_CHUNK_ROWS), np.uint32)

    @staticmethod
    def get_row_stride(feature_count: int) -> int:
        return -(-feature_count // 8) * 8

    def partition_rows(self, context: PartitionContext, rows: PageRows) -> None:
        run, range_count = self.device.run_kernel, self.device.row_range_count
        run(self._unpack, 1, self.node_table.packed_splits, context.counters, self._splits)
        args = self._splits, context, rows, self._cursors, self._selections
        run(self._partition, range_count, *args, cost=2 * len(rows.row_node_ids))

    def accumulate_histograms(
        self, plan: WorkPlan, rows: HistogramInput, offsets: Array, pair_count: int
    ) -> None:
        run, thread_count = self.device.run_kernel, self.device.thread_count
        args = offsets, self.pool, self.node_table.quantization, self._histograms, self._locks
        cost = rows.bins.size // thread_count // 4
        run(self._build, thread_count, plan, rows, *args, self._group_count, cost=cost)
