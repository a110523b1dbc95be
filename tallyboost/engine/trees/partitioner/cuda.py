"""Row partitioning on a GPU, with a thread block for each tile of rows."""

from __future__ import annotations

import functools

import numpy as np

from tallyboost.devices.cuda.primitives import cuda, types
from tallyboost.devices.primitives import Array, kernel
from tallyboost.engine.trees.capacity import MAX_BATCH_PAIRS
from tallyboost.engine.trees.node_table import (
    PAIR_COUNT,
    SIBLING_SLOT,
    get_left_child,
    get_next_node,
    get_split_feature,
    get_unsampled_node,
)
from tallyboost.engine.trees.partitioner.base import RANGE_START, PageRows, PartitionContext

PARTITION_THREADS = 512
ROWS_PER_THREAD = 4
u32 = np.uint32


@functools.partial(kernel, occupancy=2048)
def partition_rows_cuda(packed_splits: Array, context: PartitionContext, rows: PageRows) -> None:
    """Advance `rows` one level through `packed_splits`, and list the rows of the built nodes in
    `context`. A block counts its rows by pair, then reserves each output range with one atomic."""
    bitsets, pair_indices, batch, counters = context
    columns, row_node_ids, node_ranges, row_counts, row_indices = rows
    block_counts = cuda.shared.array(MAX_BATCH_PAIRS, types.int32)
    starts = cuda.shared.array(MAX_BATCH_PAIRS, types.int32)
    splits = cuda.local.array(ROWS_PER_THREAD, types.int64)
    loaded = cuda.local.array(ROWS_PER_THREAD, types.int32)  # node indices, then bins
    pairs = cuda.local.array(ROWS_PER_THREAD, types.int32)
    offsets = cuda.local.array(ROWS_PER_THREAD, types.int32)
    thread, row_count = cuda.threadIdx.x, u32(len(row_node_ids))
    first = u32(cuda.blockIdx.x * (PARTITION_THREADS * ROWS_PER_THREAD) + thread)
    # One loop for each dependent load overlaps the memory latency of a thread's rows.
    for step in range(ROWS_PER_THREAD):
        row = u32(first + step * PARTITION_THREADS)
        loaded[step] = row_node_ids[row] if row < row_count else get_unsampled_node(packed_splits)
    for pair in range(thread, counters[0, PAIR_COUNT], PARTITION_THREADS):
        parent_start = node_ranges[0, batch[pair, SIBLING_SLOT], RANGE_START]
        block_counts[u32(pair)], starts[u32(pair)] = 0, parent_start
    for step in range(ROWS_PER_THREAD):
        splits[step] = packed_splits[u32(loaded[step])]
    for step in range(ROWS_PER_THREAD):
        row, split = u32(first + step * PARTITION_THREADS), splits[step]
        loaded[step] = columns[u32(get_split_feature(split)), row] if get_left_child(split) else 0
    for step in range(ROWS_PER_THREAD):
        pairs[step] = -1
        if get_left_child(splits[step]):
            child = u32(get_next_node(splits[step], loaded[step], bitsets))
            row_node_ids[u32(first + step * PARTITION_THREADS)] = child
            pairs[step] = pair_indices[child]
    cuda.syncthreads()
    for step in range(ROWS_PER_THREAD):
        offsets[step] = (
            cuda.atomic.add(block_counts, u32(pairs[step]), 1) if pairs[step] >= 0 else 0
        )
    cuda.syncthreads()
    for pair in range(thread, counters[0, PAIR_COUNT], PARTITION_THREADS):
        if block_counts[u32(pair)]:
            starts[u32(pair)] += cuda.atomic.add(row_counts, (0, pair), block_counts[u32(pair)])
    cuda.syncthreads()
    for step in range(ROWS_PER_THREAD):
        if pairs[step] >= 0:
            index = u32(starts[u32(pairs[step])] + offsets[step])
            row_indices[index] = first + step * PARTITION_THREADS
