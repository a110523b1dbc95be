"""Row partitioning on CPU threads, one for each row range.

No loop branches on a row's data, since such branches are unpredictable.
"""

from __future__ import annotations

import numpy as np

from tallyboost.devices.cpu.intrinsics import llvm_prefetch
from tallyboost.devices.primitives import Array, WorkRange, iter_thread_items, kernel
from tallyboost.engine.trees.node_table import (
    NODE_COUNT,
    PAIR_COUNT,
    SIBLING_SLOT,
    get_left_child,
    get_split_feature,
    get_unsampled_node,
    select_child,
    unpack_split,
)
from tallyboost.engine.trees.partitioner.base import RANGE_START, PageRows, PartitionContext

PARTITION_CHUNK_ROWS = 2048
PARTITION_PREFETCH_ROWS = 256  # a level reads more columns than a hardware prefetcher tracks
u64 = np.uint64


@kernel
def unpack_splits(span: WorkRange, packed_splits: Array, counters: Array, unpacked: Array) -> None:
    """Expand `packed_splits` into `unpacked`, uint32 (4 * nodes,): each node's `UnpackedSplit` and
    feature. A leaf maps to itself. Launched with one item."""
    for index in range(counters[0, NODE_COUNT] + 1):
        node = index if index < counters[0, NODE_COUNT] else get_unsampled_node(packed_splits)
        entry, split = unpacked[4 * node : 4 * node + 4], packed_splits[node]
        if get_left_child(split):
            (entry[0], entry[1], entry[2]), entry[3] = unpack_split(split), get_split_feature(split)
        else:
            entry[0], entry[1], entry[2], entry[3] = node, 0, 0xFFFFFFFF, 0


@kernel
def partition_rows_cpu(
    span: WorkRange,
    splits: Array,
    context: PartitionContext,
    rows: PageRows,
    thread_cursors: Array,
    thread_selections: Array,
) -> None:
    """Advance `rows` one level through `splits`, the output of `unpack_splits`, and list the rows
    of the built nodes in `context`. An item is a row range, which owns one row of the scratch
    arrays `thread_cursors`, int64 (ranges, pairs), and `thread_selections`, uint32 (ranges, chunk).
    """
    bitsets, pair_indices, batch, counters = context
    columns, row_node_ids, node_ranges, row_counts, row_indices = rows
    range_count, row_count = len(node_ranges), len(row_node_ids)
    stride = u64(columns.strides[0] // columns.itemsize)
    for row_range in iter_thread_items(span):
        cursors, selected = thread_cursors[row_range], thread_selections[row_range]
        end = row_count * (row_range + 1) // range_count
        for pair in range(counters[0, PAIR_COUNT]):
            cursors[pair] = node_ranges[row_range, batch[pair, SIBLING_SLOT], RANGE_START]
        for first in range(row_count * row_range // range_count, end, PARTITION_CHUNK_ROWS):
            start, stop, count = u64(first), u64(min(first + PARTITION_CHUNK_ROWS, end)), u64(0)
            for row in range(start, stop):
                offset = u64(4) * row_node_ids[row]
                split = splits[offset], splits[offset + u64(1)], splits[offset + u64(2)]
                feature = splits[offset + u64(3)]
                llvm_prefetch(columns, feature * stride + row + u64(PARTITION_PREFETCH_ROWS))
                row_node_ids[row] = select_child(split, columns[feature, row], bitsets)
            for row in range(start, stop):  # branchless compaction: always store, then advance
                selected[count] = row
                count += u64(pair_indices[row_node_ids[row]] >= 0)
            for row in selected[:count]:
                row_pair = u64(pair_indices[row_node_ids[row]])
                row_indices[u64(cursors[row_pair])] = row
                cursors[row_pair] += 1
        for pair in range(counters[0, PAIR_COUNT]):
            parent_start = node_ranges[row_range, batch[pair, SIBLING_SLOT], RANGE_START]
            row_counts[row_range, pair] = cursors[pair] - parent_start
