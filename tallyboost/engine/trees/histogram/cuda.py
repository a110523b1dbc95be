"""Histogram building on a GPU.

A thread block accumulates 32 features of its work range in `shared` memory, as int32 with the
layout [gradient or hessian][bin][column]. Eight lanes process a row. Each loads four bins as one
word and visits them in a rotated order, so the 32 lanes of a warp always access 32 different banks.
With 16 features or fewer, a row takes fewer lanes (2**`lane_shift`), and the unused columns are
replicas of the histogram.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tallyboost.devices.cuda.primitives import cuda, types
from tallyboost.devices.primitives import Array, Scalar, kernel
from tallyboost.engine.trees.histogram.base import (
    NODE_COST,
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
from tallyboost.engine.trees.partitioner.cuda import (
    PARTITION_THREADS,
    ROWS_PER_THREAD,
    partition_rows_cuda,
)

if TYPE_CHECKING:
    from tallyboost.devices.cuda.device import CudaDevice

HISTOGRAM_THREADS = 512
UNROLL_ROWS = 8  # loads that each thread has in flight
# When short rows are gathered from a large page, fewer loads in flight improve cache reuse.
GATHER_UNROLL_ROWS, MIN_LARGE_PAGE_ROWS = {1: 2, 2: 2, 3: 4}, 3_000_000  # by `lane_shift`
ROWS_PER_PASS = 10_000_000
HESSIAN_OFFSET = 256 * 32  # in `shared`, after the gradients
i32, u32 = np.int32, np.uint32

# A node's global histogram, the features' bin offsets, and the columns in a replica in `shared`.
CarryTarget = tuple[Array, Array, int]
# How thread blocks share a node: the number of its blocks before this one, the number of its blocks
# minus 1, its start in the first block's work range, its stop in the last's, and the range size.
BlockLayout = tuple[Scalar, Scalar, Scalar, Scalar, Scalar]


def get_shared_index(word: Scalar, step: int) -> Scalar:
    """Return the index in `shared` of the gradient for the bin that `step` selects in `word`."""
    thread = u32(cuda.threadIdx.x)
    rotation = u32(thread & 24)
    rotated = u32(u32(word >> rotation) | u32(word << u32(u32(32 - rotation) & 31)))
    row_bin = u32(u32(rotated >> u32(8 * step)) & 255)
    return u32(u32(row_bin << 5) + u32(4 * (thread & 7) + (((thread >> u32(3)) + step) & 3)))


def add_with_overflow(shared: Array, index: Scalar, value: Scalar) -> Scalar:
    """Atomically add `value` to `shared`[`index`]. Return 1 on signed overflow, else 0."""
    previous = cuda.atomic.add(shared, index, value)
    total = i32(previous + value)
    return u32(u32((previous ^ total) & (value ^ total)) >> u32(31))


def accumulate_word(
    shared: Array, word: Scalar, pair: Scalar, carry: bool, target: CarryTarget
) -> None:
    """Add the gradient `pair` to the four bins of `word` in `shared`. With `carry`, overflows are
    added to `target`."""
    gradient, hessian, overflows = i32(pair), i32(pair >> 32), u32(0)
    for step in range(4):
        index = get_shared_index(word, step)
        hessian_index = u32(index + HESSIAN_OFFSET)
        if carry:
            overflows = u32(2 * overflows + add_with_overflow(shared, index, gradient))
            overflows = u32(2 * overflows + add_with_overflow(shared, hessian_index, hessian))
        else:
            cuda.atomic.add(shared, index, gradient)
            cuda.atomic.add(shared, hessian_index, hessian)
    histogram, offsets, column_count = target
    while overflows:
        addition = 8 - cuda.ffs(overflows)
        overflows = u32(overflows & u32(overflows - 1))
        index, component = get_shared_index(word, addition >> 1), addition & 1
        feature = u32(cuda.blockIdx.x * 32 + (index & (column_count - 1)))
        if feature < len(offsets) - 1:
            value = 1 << 32 if i32(pair >> 32 * component) > 0 else -1 << 32
            cuda.atomic.add(
                histogram, u32(2 * (offsets[feature] + (index >> 5)) + component), value
            )


def get_tile_offset(layout: BlockLayout, start: Scalar, stop: Scalar) -> Scalar:
    """Return the offset in a node's `row_indices` of the tile from `start` to `stop` in this
    block's work range, for the node's `layout`.

    `row_indices` are approximately in memory order. A node's thread blocks take tiles round-robin,
    so concurrent blocks read adjacent rows and share L2 cache lines.
    """
    block, last_block, node_start, node_stop, _ = layout
    earlier_rounds = last_block * start + min(start, node_stop) - min(start, node_start)
    earlier_blocks = block * (stop - start) - min(stop, node_start) + min(start, node_start)
    return u32(earlier_rounds + (earlier_blocks if block else 0))


def accumulate_row_range(
    shared: Array,
    rows: HistogramInput,
    layout: BlockLayout,
    segment: tuple[Scalar, Scalar, Scalar],
    lane_shift: int,
    carry: bool,
    target: CarryTarget,
) -> None:
    """Add a `segment` of `rows` to `shared`: the node's origin in `row_indices`, and a start and
    stop in this block's work range. See `accumulate_word` for `carry` and `target`."""
    (words, gradient_pairs, row_indices, is_identity), (origin, start, stop) = rows, segment
    row_ids = cuda.local.array(UNROLL_ROWS, types.uint32)
    loaded = cuda.local.array(UNROLL_ROWS, types.uint32)
    pairs = cuda.local.array(UNROLL_ROWS, types.int64)
    thread, rows_per_step = u32(cuda.threadIdx.x), u32(HISTOGRAM_THREADS >> lane_shift)
    word = u32(cuda.blockIdx.x * 8 + (thread & ((1 << lane_shift) - 1)))
    tile_size = UNROLL_ROWS * rows_per_step
    tile_start = i32(start & -i32(tile_size))
    while max(tile_start, start) < stop:
        tile_stop = i32(min(tile_start + tile_size, layout[4]))
        first = u32(origin + get_tile_offset(layout, tile_start, tile_stop))
        offset = u32(first + (thread >> u32(lane_shift)))
        end = u32(first + min(tile_stop, stop) - max(tile_start, start))
        for step in range(UNROLL_ROWS):
            index = u32(min(u32(offset + step * rows_per_step), u32(end - 1)))
            row_ids[step] = index if is_identity else row_indices[index]
        for step in range(UNROLL_ROWS):
            loaded[step], pairs[step] = words[row_ids[step], word], gradient_pairs[row_ids[step]]
        for step in range(UNROLL_ROWS):
            if u32(offset + step * rows_per_step) < end:
                accumulate_word(shared, loaded[step], pairs[step], carry, target)
        tile_start = tile_stop


def flush_shared_histogram(
    shared: Array, histogram: Array, offsets: Array, lane_shift: int, overwrite: bool
) -> None:
    """Add `shared` to (or `overwrite`) `histogram` at `offsets`, and zero it.

    Four adjacent lanes write one 32-byte sector.
    """
    thread, column_count = cuda.threadIdx.x, 4 << lane_shift
    component, column = thread & 1, (thread >> 2) & (column_count - 1)
    feature = min(cuda.blockIdx.x * 32 + column, len(offsets) - 1)
    first_bin = offsets[feature]
    bin_count = offsets[min(feature + 1, len(offsets) - 1)] - first_bin
    row_bin = 2 * (thread >> (4 + lane_shift)) + ((thread >> 1) & 1)
    cuda.syncthreads()
    while row_bin < bin_count:  # a range with a variable step would cost a division
        index = u32(component * HESSIAN_OFFSET + row_bin * 32 + column)
        total = np.int64(shared[index])
        shared[index] = 0
        for replica in range(1, 8 >> lane_shift):
            total += shared[u32(index + replica * column_count)]
            shared[u32(index + replica * column_count)] = 0
        target_index = u32(2 * (first_bin + row_bin) + component)
        if overwrite:
            histogram[target_index] = total
        elif total:
            cuda.atomic.add(histogram, target_index, total)
        row_bin += HISTOGRAM_THREADS >> (3 + lane_shift)
    cuda.syncthreads()


@kernel
def build_histograms_cuda(
    plan: WorkPlan,
    rows: HistogramInput,
    offsets: Array,
    pool: Array,
    quantization: Array,
    lane_shift: int,
    pass_index: int,
) -> None:
    """Add pass `pass_index` of `rows` to `pool`, int64 (slots, size), at the bin `offsets`
    (features + 1,). The grid is (groups of 32 features, work ranges of `plan`)."""
    batch, counters, node_ranges, work_offsets, work_range_size, is_exclusive = plan
    shared = cuda.shared.array(0, types.int32)
    pair_count, low = counters[0, PAIR_COUNT], cuda.blockIdx.y * work_range_size[0]
    high = min(low + work_range_size[0], work_offsets[pair_count])
    if low >= high:
        return
    for index in range(cuda.threadIdx.x, 2 * HESSIAN_OFFSET, HISTOGRAM_THREADS):
        shared[u32(index)] = 0
    cuda.syncthreads()
    size = i32(work_range_size[0])
    for pair in range(find_sibling_pair(work_offsets, 1, pair_count, low), pair_count):
        if work_offsets[pair] >= high:
            break
        slot, node_start = batch[pair, BUILT_SLOT], work_offsets[pair]
        length = work_offsets[pair + 1] - work_offsets[pair] - NODE_COST
        histogram, origin = pool[slot], u32(node_ranges[0, slot, RANGE_START] + pass_index * length)
        remaining = node_ranges[0, slot, RANGE_LENGTH] - pass_index * length
        node_stop = node_start + max(min(remaining, length), 0)
        start, stop = i32(max(node_start - low, 0)), i32(max(min(node_stop, high) - low, 0))
        first, last = u32(node_start) // u32(size), u32(node_stop) // u32(size)
        block, last_block = i32(cuda.blockIdx.y - first), i32(last - first)
        layout = (
            block,
            last_block,
            i32(node_start - first * size),
            i32(node_stop - last * size),
            size,
        )
        target = histogram, offsets, 4 << lane_shift
        # 16-bit values are flushed before they can overflow; for wider ones that is too frequent.
        carry = quantization[BIT_WIDTH] > 16 and stop - start > get_max_int32_rows(quantization)
        while True:
            limit = start + get_max_int32_rows(quantization)
            end = stop if carry or stop <= limit else i32(limit & -UNROLL_ROWS * HISTOGRAM_THREADS)
            segment = origin, start, end
            if carry:
                accumulate_row_range(shared, rows, layout, segment, lane_shift, True, target)
            else:
                accumulate_row_range(shared, rows, layout, segment, lane_shift, False, target)
            overwrite = is_exclusive[pair] != 0 and pass_index == 0
            flush_shared_histogram(shared, histogram, offsets, lane_shift, overwrite)
            start = end
            if start >= stop:
                break


@kernel
def build_wide_histograms_cuda(
    plan: WorkPlan, rows: HistogramInput, offsets: Array, pool: Array
) -> None:
    """Like `build_histograms_cuda`, for uint16 bins, which do not fit in shared memory and are
    accumulated in global memory. The grid is (features, work ranges of `plan`)."""
    batch, counters, node_ranges, work_offsets, work_range_size, is_exclusive = plan
    bins, gradient_pairs, row_indices, is_identity = rows
    feature, thread = cuda.blockIdx.x, cuda.threadIdx.x
    pair_count, low = counters[0, PAIR_COUNT], cuda.blockIdx.y * work_range_size[0]
    high = low + work_range_size[0]
    for pair in range(find_sibling_pair(work_offsets, 1, pair_count, low), pair_count):
        if work_offsets[pair] >= high or work_offsets[pair + 1] <= low:
            break
        slot = batch[pair, BUILT_SLOT]
        histogram = pool[slot, 2 * offsets[feature] : 2 * offsets[feature + 1]]
        if is_exclusive[pair]:
            for element in range(thread, len(histogram), HISTOGRAM_THREADS):
                histogram[element] = 0
            cuda.syncthreads()
        stop = min(high - work_offsets[pair], node_ranges[0, slot, RANGE_LENGTH])
        for index in range(max(low - work_offsets[pair], 0) + thread, stop, HISTOGRAM_THREADS):
            row = (
                index
                if is_identity
                else np.int64(row_indices[node_ranges[0, slot, RANGE_START] + index])
            )
            element = 2 * bins[row, feature]
            cuda.atomic.add(histogram, element, np.int64(i32(gradient_pairs[row])))
            cuda.atomic.add(histogram, element + 1, gradient_pairs[row] >> 32)


class CudaHistogramBuilder(HistogramBuilder):
    """Launches a thread block for each feature group and work range."""

    device: CudaDevice
    has_int32_accumulators = True

    def _configure_backend(self) -> None:
        self._partition = partition_rows_cuda.specialize(
            HAS_CATEGORICAL=self.has_categorical_splits
        )
        group_count = self.feature_count if self.has_wide_bins else -(-self.feature_count // 32)
        self._has_short_rows = group_count == 1 and not self.has_wide_bins  # they share cache lines
        self._lane_shift = min(self.get_row_stride(self.feature_count) // 4, 8).bit_length() - 1
        # Use the fewest work ranges whose thread blocks nearly fill their last wave.
        wave_size = self.device.sm_count * (1024 // HISTOGRAM_THREADS)
        range_count = max(wave_size // group_count, 1)
        while -range_count * group_count % wave_size > 0.1 * range_count * group_count:
            range_count += 1
        self.work_range_count, self._grid = range_count, (group_count, range_count)

    @staticmethod
    def get_row_stride(feature_count: int) -> int:
        return (
            -(-feature_count // 32) * 32 if feature_count > 16 else 16 if feature_count > 8 else 8
        )

    def get_pass_count(self, row_count: int, pair_count: int) -> int:
        """Thread blocks lose locality as they cross a large page; each launch realigns them."""
        return max(row_count // ROWS_PER_PASS, 1) if self._has_short_rows and pair_count > 1 else 1

    def partition_rows(self, context: PartitionContext, rows: PageRows) -> None:
        grid = -(-len(rows.row_node_ids) // (PARTITION_THREADS * ROWS_PER_THREAD)), 1
        launch, splits = self.device.launch_kernel, self.node_table.packed_splits
        launch(self._partition, grid, PARTITION_THREADS, 0, splits, context, rows)

    def accumulate_histograms(
        self, plan: WorkPlan, rows: HistogramInput, offsets: Array, pair_count: int
    ) -> None:
        launch, grid, pool = self.device.launch_kernel, self._grid, self.pool
        if self.has_wide_bins:
            launch(
                build_wide_histograms_cuda, grid, HISTOGRAM_THREADS, 0, plan, rows, offsets, pool
            )
            return
        rows, build = rows._replace(bins=rows.bins.view(np.uint32)), build_histograms_cuda
        if self._has_short_rows and pair_count > 1 and len(rows.bins) >= MIN_LARGE_PAGE_ROWS:
            build = build.specialize(UNROLL_ROWS=GATHER_UNROLL_ROWS[self._lane_shift])
        args = plan, rows, offsets, pool, self.node_table.quantization, self._lane_shift
        for pass_index in range(self.get_pass_count(len(rows.bins), pair_count)):
            launch(build, grid, HISTOGRAM_THREADS, 2 * HESSIAN_OFFSET * 4, *args, pass_index)
