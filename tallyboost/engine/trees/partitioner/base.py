"""The partitioners' arguments, and portable kernels that transpose, gather and traverse rows.

Rows never move: `row_node_ids` records each row's node. A page is divided into row ranges, one for
each CPU thread or one in total on a GPU, which are partitioned independently.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tallyboost.devices.math import bits_to_float
from tallyboost.devices.primitives import (
    WARP_SIZE,
    Array,
    WorkRange,
    atomic_add,
    get_accumulator_index,
    get_lane_id,
    iter_thread_items,
    iter_warp_items,
    kernel,
    warp_broadcast_last,
    warp_kernel,
    warp_prefix_sum,
    warp_reduce_sum,
)
from tallyboost.engine.trees.node_table import (
    get_left_child,
    get_next_node,
    get_split_feature,
    get_unsampled_node,
)

TRANSPOSE_TILE_ROWS = 256
RANGE_START, RANGE_LENGTH = 0, 1  # the last axis of `node_ranges`
HAS_WIDE_BINS = False  # compile-time flag: bins are uint16, not uint8
u64 = np.uint64


class PartitionContext(NamedTuple):
    """The arrays of `NodeTable` that a partitioner reads, besides the splits."""

    bitsets: Array
    pair_indices: Array
    batch: Array
    counters: Array


class PageRows(NamedTuple):
    """The rows of a page, and the output of partitioning them."""

    column_major_bins: Array  # uint8 or uint16 (features, rows)
    row_node_ids: Array  # uint16 or uint32 (rows,)
    node_ranges: Array  # int64 (row ranges, slots, 2): each node's range in `row_indices`
    row_counts: Array  # int32 (row ranges, pairs): the rows of each built node
    row_indices: Array  # uint32 (rows,): those rows, from the start of the parent's range


@warp_kernel
def transpose_bins(span: WorkRange, columns: Array, features: Array, words: Array) -> None:
    """Pack the bins of `features` from `columns` (all features, rows) into `words`, uint64
    (rows, words). The last feature is repeated as padding. An item is a tile of rows."""
    bits, last = 16 if HAS_WIDE_BINS else 8, len(features) - 1
    for tile in iter_warp_items(span):
        start = u64(tile * TRANSPOSE_TILE_ROWS + get_lane_id())
        stop = u64(min((tile + 1) * TRANSPOSE_TILE_ROWS, len(words)))
        for word in range(words.shape[1]):
            first = word * (64 // bits)
            word_features = (
                features[min(first, last)],
                features[min(first + 1, last)],
                features[min(first + 2, last)],
                features[min(first + 3, last)],
                features[min(first + 4, last)],
                features[min(first + 5, last)],
                features[min(first + 6, last)],
                features[min(first + 7, last)],
            )
            for row in range(start, stop, u64(WARP_SIZE)):
                packed = u64(0)
                for index in range(64 // bits):
                    packed |= u64(columns[u64(word_features[index]), row]) << u64(bits * index)
                words[row, u64(word)] = packed


@warp_kernel
def gather_smaller_sibling_rows(
    span: WorkRange,
    row_node_ids: Array,
    pair_indices: Array,
    target_rows: Array,
    source: Array,
    target: Array,
    byte_counts: Array,
) -> None:
    """Copy the rows of built nodes from `source` to `target`, both uint64 (rows, words).

    `target_rows`, int64 (rows,), has their destinations, or is empty to keep their indices. The
    bytes copied are added to `byte_counts`, int64 (accumulators, 1). An item is a row, which a warp
    reads in one coalesced access, as host-mapped memory requires.
    """
    row_count = 0
    for row in iter_warp_items(span):
        if pair_indices[row_node_ids[row]] >= 0:
            target_row = u64(target_rows[row]) if target_rows.size else u64(row)
            for word in range(get_lane_id(), source.shape[1], WARP_SIZE):
                target[target_row, u64(word)] = source[u64(row), u64(word)]
            row_count += 1
    if row_count and get_lane_id() == 0:
        atomic_add(byte_counts, get_accumulator_index(span), 0, row_count * 8 * source.shape[1])


@warp_kernel
def select_root_rows(
    span: WorkRange, row_node_ids: Array, tile_count: int, row_counts: Array, row_indices: Array
) -> None:
    """List the sampled rows of each row range; `PageRows` documents the arrays.

    An item is one of the `tile_count` tiles of a row range. On a CPU, `tile_count` must be 1.
    """
    row_count, range_count = len(row_node_ids), len(row_counts)
    for item in iter_warp_items(span):
        row_range, item_count = item // tile_count, range_count * tile_count
        start, stop = row_count * item // item_count, row_count * (item + 1) // item_count
        count, offset = 0, 0
        for row in range(start + get_lane_id(), stop, WARP_SIZE):
            count += row_node_ids[u64(row)] == 0
        count = warp_reduce_sum(count)
        if get_lane_id() == 0:
            offset = row_count * row_range // range_count + atomic_add(
                row_counts, row_range, 0, count
            )
        offset = warp_reduce_sum(offset)
        for first in range(start, stop, WARP_SIZE):
            row = first + get_lane_id()
            is_sampled = row < stop and row_node_ids[u64(row)] == 0
            offset += warp_prefix_sum(np.int64(is_sampled))
            if is_sampled:
                row_indices[u64(offset - 1)] = row
            offset = warp_broadcast_last(offset)


@kernel
def add_leaf_values(
    span: WorkRange, splits: Array, bitsets: Array, columns: Array, node_ids: Array, margins: Array
) -> None:
    """Add each row's leaf value to `margins`, float32 (rows,), or if that is empty, store its leaf
    in `node_ids` (rows,). The packed `splits` and `bitsets` test `columns` (features, rows).

    Traversal starts from `node_ids`, or from the root if that is empty or the row is unsampled.
    """
    for index in iter_thread_items(span):
        row, node = u64(index), u64(0)
        if node_ids.size:
            node = u64(node_ids[row]) * u64(node_ids[row] != get_unsampled_node(splits))
        split = splits[node]
        while get_left_child(split):
            node = u64(get_next_node(split, columns[u64(get_split_feature(split)), row], bitsets))
            split = splits[node]
        if margins.size:
            margins[row] += bits_to_float(split)
        else:
            node_ids[row] = node
