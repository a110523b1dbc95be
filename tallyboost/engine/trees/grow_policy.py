"""Schedules the next batch of nodes, depthwise or best-first.

Pending nodes are on a stack, so a pool that is too small for an entire level of histograms changes
the evaluation order but never the tree. A single warp schedules, so that all workers order the
nodes identically.

Best-first growth is batched, yet gives exactly the tree that one split at a time would. The
relative order of two known splits does not depend on later ones, so a split with too many
predecessors is discarded permanently, and all others are expanded speculatively. The final tree is
pruned to its first `max_splits` splits.

`NodeTable` documents the shapes and dtypes of the arrays.
"""

from __future__ import annotations

import numpy as np

from tallyboost.devices.primitives import (
    WARP_SIZE,
    Array,
    WorkRange,
    get_lane_id,
    iter_thread_items,
    iter_warp_items,
    kernel,
    sync_warp,
    warp_broadcast_last,
    warp_kernel,
    warp_prefix_sum,
    warp_reduce_sum,
)
from tallyboost.engine.trees.node_table import (
    BEST_SPLIT,
    BUILT_NODE,
    BUILT_SLOT,
    FREE_LIST_HEAD,
    FREE_LIST_TAIL,
    LEAF_VALUE,
    MIN_PRIORITY,
    NODE_COUNT,
    NODE_DEPTH,
    PACKED_SPLIT,
    PAIR_COUNT,
    PAIR_INDEX,
    PARENT,
    PENDING_COUNT,
    PRIORITY,
    RANK,
    SIBLING_NODE,
    SIBLING_SLOT,
    SLOT,
    SPLIT_GAIN,
    SUM_HESSIAN,
    NodeQueue,
    get_left_child,
)

NODES_PER_LEAF = 16  # the table's capacity in best-first growth
RESERVED_NODES_PER_LEAF = 4  # of those, the nodes that growth without speculation can allocate
PERMUTATION_PRIME = 2654435761  # exceeds any node count


def warp_push(ring: Array, length: int, value: int, predicate: bool) -> int:
    """Append `value` from each lane with `predicate` to `ring`, and return the new `length`."""
    length += warp_prefix_sum(np.int64(predicate))
    if predicate:
        ring[(length - 1) % len(ring)] = value
    return warp_broadcast_last(length)


def close_batch(queue: NodeQueue) -> tuple[int, int]:
    """Push the batch's nodes whose children need histograms onto the stack of `queue`, and free
    the others' slots. Returns the new PENDING_COUNT and FREE_LIST_TAIL."""
    nodes, batch, counters, pending, free_slots = queue
    pending_count, tail = counters[0, PENDING_COUNT], counters[0, FREE_LIST_TAIL]
    entry_count = 2 * counters[0, PAIR_COUNT]
    for start in range(0, entry_count, WARP_SIZE):
        entry = start + get_lane_id()
        node = batch[entry >> 1, entry & 1] if entry < entry_count else -1
        is_split = node >= 0 and nodes[BEST_SPLIT, node] != 0
        is_pending = is_split and get_left_child(nodes[PACKED_SPLIT, node]) == 0
        pending_count = warp_push(pending, pending_count, node, is_pending)
        tail = warp_push(free_slots, tail, nodes[SLOT, max(node, 0)], node >= 0 and not is_pending)
    sync_warp()
    return pending_count, tail


def open_batch(queue: NodeQueue, pending_count: int, tail: int, pair_count: int) -> None:
    """Expand the top `pair_count` of the `pending_count` pending nodes of `queue` into its batch,
    and store the counters, with `tail` as FREE_LIST_TAIL."""
    nodes, batch, counters, pending, free_slots = queue
    head = counters[0, FREE_LIST_HEAD]
    for pair in range(get_lane_id(), pair_count, WARP_SIZE):
        parent = pending[pending_count - pair_count + pair]
        left = get_left_child(nodes[BEST_SPLIT, parent])
        is_right_smaller = np.int64(nodes[SUM_HESSIAN, left + 1] < nodes[SUM_HESSIAN, left])
        built, sibling = left + is_right_smaller, left + 1 - is_right_smaller
        slot = free_slots[(head + pair) % len(free_slots)]
        nodes[PACKED_SPLIT, parent], nodes[PAIR_INDEX, built] = nodes[BEST_SPLIT, parent], pair
        nodes[SLOT, built], nodes[SLOT, sibling] = slot, nodes[SLOT, parent]
        batch[pair, BUILT_NODE], batch[pair, SIBLING_NODE] = built, sibling
        batch[pair, BUILT_SLOT], batch[pair, SIBLING_SLOT] = slot, nodes[SLOT, parent]
    sync_warp()
    if get_lane_id() == 0:
        counters[0, PAIR_COUNT], counters[0, PENDING_COUNT] = pair_count, pending_count - pair_count
        counters[0, FREE_LIST_HEAD], counters[0, FREE_LIST_TAIL] = head + pair_count, tail


@warp_kernel
def schedule_next_batch(span: WorkRange, queue: NodeQueue) -> None:
    """Batch the children of the top pending nodes of `queue`. Launched with one item."""
    for _ in iter_warp_items(span):
        pending_count, tail = close_batch(queue)
        open_batch(queue, pending_count, tail, min(pending_count, len(queue.batch)))


def is_expanded_before(nodes: Array, node: int, other: int) -> bool:
    """Return whether best-first growth expands `node` before `other`: whether, below their lowest
    common ancestor in `nodes`, its path has the higher minimum priority."""
    node_minimum = other_minimum = 1 << 62
    wins_tie = False
    while node != other:
        wins_tie = node < other  # a parent's index is below its children's
        if nodes[NODE_DEPTH, node] > nodes[NODE_DEPTH, other]:
            node_minimum, node = min(node_minimum, nodes[PRIORITY, node]), nodes[PARENT, node]
        else:
            other_minimum, other = min(other_minimum, nodes[PRIORITY, other]), nodes[PARENT, other]
            if nodes[PARENT, node] == other and node:  # they were siblings: the left wins a tie
                node_minimum, node = min(node_minimum, nodes[PRIORITY, node]), other
    return node_minimum > other_minimum or (node_minimum == other_minimum and wins_tie)


@warp_kernel
def rank_splits(
    span: WorkRange, nodes: Array, counters: Array, max_splits: int, is_final: bool
) -> None:
    """Set the RANK, capped at `max_splits`, of the pending splits in `nodes`, or of all splits if
    `is_final`. A rank never decreases. An item is a node.

    A CPU visits the nodes in a pseudorandom order, and tracks the nearest node on each side of
    `max_splits`. Nearly all others then need one or two comparisons instead of a count.
    """
    retained = pruned = -1
    for item in iter_warp_items(span):
        node = item * PERMUTATION_PRIME % nodes.shape[1] if WARP_SIZE == 1 else item
        if node >= counters[0, NODE_COUNT] or nodes[BEST_SPLIT, node] == 0:
            continue
        if not is_final and get_left_child(nodes[PACKED_SPLIT, node]):
            continue
        if WARP_SIZE == 1 and pruned >= 0 and is_expanded_before(nodes, pruned, node):
            nodes[RANK, node] = max_splits
            continue
        if (
            WARP_SIZE == 1
            and is_final
            and retained >= 0
            and is_expanded_before(nodes, node, retained)
        ):
            nodes[RANK, node] = 0
            continue
        priority, priorities = nodes[MIN_PRIORITY, node], nodes[MIN_PRIORITY]
        splits, rank, ties = nodes[BEST_SPLIT], 0, 0
        for index in range(get_lane_id(), counters[0, NODE_COUNT], WARP_SIZE):
            rank += (splits[np.uint64(index)] != 0) & (priorities[np.uint64(index)] > priority)
            ties += (splits[np.uint64(index)] != 0) & (priorities[np.uint64(index)] == priority)
        min_rank, ties = warp_reduce_sum(rank), warp_reduce_sum(ties)
        # Breaking ties is slow, and the final pass only needs to know which splits are retained.
        is_ambiguous = (
            ties > 1 and min_rank < max_splits and not (is_final and min_rank + ties <= max_splits)
        )
        for index in range(get_lane_id(), counters[0, NODE_COUNT] * is_ambiguous, WARP_SIZE):
            if priorities[np.uint64(index)] == priority and splits[np.uint64(index)]:
                rank += is_expanded_before(nodes, index, node)
        nodes[RANK, node] = rank = min(warp_reduce_sum(rank), max_splits)
        retained, pruned = (node, pruned) if rank < max_splits else (retained, node)


@warp_kernel
def schedule_best_first_batch(
    span: WorkRange, queue: NodeQueue, nodes_by_rank: Array, speculation_limit: int
) -> None:
    """Sort the pending nodes of `queue` by rank, and expand the first. Launched with one item.

    `nodes_by_rank` is int64 scratch, -1 between calls, with an element for each rank whose children
    can still be split. The first pending split is certain to be retained; the others are expanded
    while the node count is below `speculation_limit`.
    """
    nodes, batch, counters, pending, free_slots = queue
    for _ in iter_warp_items(span):
        pending_count, tail = close_batch(queue)
        for start in range(0, pending_count, WARP_SIZE):
            node = pending[start + get_lane_id()] if start + get_lane_id() < pending_count else -1
            is_live = node >= 0 and nodes[RANK, node] < len(nodes_by_rank)
            if is_live:
                nodes_by_rank[nodes[RANK, node]] = node
            tail = warp_push(free_slots, tail, nodes[SLOT, max(node, 0)], node >= 0 and not is_live)
        sync_warp()
        pending_count = 0
        for start in range(0, len(nodes_by_rank), WARP_SIZE):
            rank, node = len(nodes_by_rank) - 1 - start - get_lane_id(), -1
            if rank >= 0:
                node, nodes_by_rank[rank] = nodes_by_rank[rank], -1
            pending_count = warp_push(pending, pending_count, node, node >= 0)
        sync_warp()
        max_pairs = max((speculation_limit - counters[0, NODE_COUNT]) >> 2, 1)
        open_batch(queue, pending_count, tail, min(pending_count, len(batch), max_pairs))


@kernel
def prune_tree(span: WorkRange, nodes: Array, counters: Array, max_splits: int) -> None:
    """Turn the splits in `nodes` of rank `max_splits` or more into leaves. An item is a node.

    Their descendants, which rows may already have reached, take that leaf's value.
    """
    for node in iter_thread_items(span):
        if node < counters[0, NODE_COUNT]:
            leaf = node
            while leaf and nodes[RANK, nodes[PARENT, leaf]] >= max_splits:
                leaf = nodes[PARENT, leaf]
            if leaf == node and nodes[BEST_SPLIT, node] != 0 and nodes[RANK, node] < max_splits:
                nodes[PACKED_SPLIT, node] = nodes[BEST_SPLIT, node]
            else:
                nodes[PACKED_SPLIT, node] = nodes[LEAF_VALUE, leaf] & 0xFFFFFFFF
                nodes[BEST_SPLIT, node], nodes[SPLIT_GAIN, node] = 0, 0
