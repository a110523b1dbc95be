"""Initializes a tree's root, and applies the best split of each node in the batch."""

from __future__ import annotations

import math

import numpy as np

from tallyboost.devices.math import float_to_bits, hash_uint32
from tallyboost.devices.primitives import (
    WARP_SIZE,
    Array,
    WorkRange,
    atomic_add,
    get_lane_id,
    iter_thread_items,
    iter_warp_items,
    kernel,
    warp_kernel,
    warp_reduce_max,
)
from tallyboost.engine.trees.node_table import (
    BEST_SPLIT,
    BUILT_NODE,
    BUILT_SLOT,
    FREE_LIST_HEAD,
    FREE_LIST_TAIL,
    GRADIENT_STEP,
    HESSIAN_STEP,
    LEAF_VALUE,
    LOWER_BOUND,
    MIN_PRIORITY,
    NODE_COUNT,
    NODE_DEPTH,
    PACKED_SPLIT,
    PAIR_COUNT,
    PAIR_INDEX,
    PARENT,
    PATH_HASH,
    PENDING_COUNT,
    PRIORITY,
    SIBLING_NODE,
    SIBLING_SLOT,
    SLOT,
    SPLIT_GAIN,
    SUM_HESSIAN,
    UPPER_BOUND,
    NodeQueue,
    pack_leaf,
    pack_split,
)
from tallyboost.engine.trees.params import (
    GAMMA,
    IS_LOSSGUIDE,
    LEARNING_RATE,
    MAX_DELTA_STEP,
    MAX_DEPTH,
    MAX_LEAF_VALUE,
    MONOTONE_SIGN,
)
from tallyboost.engine.trees.split_gain import (
    MAX_WEIGHT,
    MIN_HESSIAN,
    MIN_WEIGHT,
    NO_SPLIT,
    SPLIT_SIGN,
    GainParams,
    Sums,
    apply_node_bounds,
    compute_node_score,
    compute_node_weight,
    quantize_params,
    replace_bounds,
)
from tallyboost.engine.trees.split_search import (
    BITSET,
    LEFT_GRADIENT,
    LEFT_HESSIAN,
    PACKED_THRESHOLD,
    TOTAL_GRADIENT,
    TOTAL_HESSIAN,
    SplitContext,
    is_active_entry,
)

MIN_RELATIVE_GAIN = 1e-10  # relative to the score; a smaller gain is rounding error
LeafScale = tuple[float, float]  # the factor from weight to leaf value, and the maximum |value|


def set_bounds(nodes: Array, node: int, lower: float, upper: float) -> None:
    """Store the weight bounds `lower` and `upper` of `node` in `nodes`."""
    nodes[LOWER_BOUND, node] = np.float64(lower).view(np.int64)
    nodes[UPPER_BOUND, node] = np.float64(upper).view(np.int64)


@kernel
def initialize_root(span: WorkRange, queue: NodeQueue, params: Array, quantization: Array) -> None:
    """Reset `queue` to a batch of only the root, bounded by `params`. An item is a pool slot."""
    nodes, batch, counters, _, free_slots = queue
    for slot in iter_thread_items(span):
        free_slots[slot] = slot
        if slot == 0:
            bound = (
                params[MAX_DELTA_STEP] * quantization[HESSIAN_STEP] / quantization[GRADIENT_STEP]
            )
            set_bounds(nodes, 0, -bound if bound else -math.inf, bound if bound else math.inf)
            nodes[SLOT, 0], nodes[PAIR_INDEX, 0], nodes[PATH_HASH, 0] = 0, 0, 1 << 30
            batch[0, BUILT_NODE], batch[0, SIBLING_NODE] = 0, -1
            batch[0, BUILT_SLOT], batch[0, SIBLING_SLOT] = 0, 0
            counters[0, NODE_COUNT], counters[0, PAIR_COUNT], counters[0, PENDING_COUNT] = 1, 1, 0
            counters[0, FREE_LIST_HEAD], counters[0, FREE_LIST_TAIL] = 1, len(free_slots)


def initialize_leaf(
    nodes: Array, node: int, sums: Sums, params: GainParams, scale: LeafScale
) -> None:
    """Make `node` in `nodes` a leaf, whose value is the weight of `sums` under `params`, scaled
    and clipped by `scale`."""
    factor, max_value = scale
    value = min(max(compute_node_weight(sums, params) * factor, -max_value), max_value)
    nodes[PACKED_SPLIT, node], nodes[LEAF_VALUE, node] = pack_leaf(value), float_to_bits(value)
    nodes[BEST_SPLIT, node], nodes[SPLIT_GAIN, node], nodes[PAIR_INDEX, node] = 0, 0, -1
    nodes[SUM_HESSIAN, node] = sums[1]


def initialize_children(
    nodes: Array,
    node: int,
    left: int,
    sums: tuple[Sums, Sums],
    params: GainParams,
    scale: LeafScale,
) -> None:
    """Make `left` and `left` + 1 the leaves below `node`, with `sums` and `scale`. If `params` has
    a monotone sign, the midpoint of their weights bounds both subtrees."""
    middle = (compute_node_weight(sums[0], params) + compute_node_weight(sums[1], params)) / 2
    for side in range(2):
        child, sign = left + side, params[SPLIT_SIGN] * (2 * side - 1)
        lower = middle if sign > 0 else params[MIN_WEIGHT]
        upper = middle if sign < 0 else params[MAX_WEIGHT]
        set_bounds(nodes, child, lower, upper)
        initialize_leaf(nodes, child, sums[side], replace_bounds(params, lower, upper, 0.0), scale)
        nodes[NODE_DEPTH, child], nodes[PARENT, child] = nodes[NODE_DEPTH, node] + 1, node
        parent_hash = np.int64(hash_uint32(nodes[PATH_HASH, node]))
        nodes[PATH_HASH, child] = hash_uint32(parent_hash + side + 1)


def set_priority(nodes: Array, node: int, is_lossguide: bool) -> None:
    """Prioritize `node` in `nodes` by depth (unless `is_lossguide`), gain, then path hash."""
    priority = nodes[SPLIT_GAIN, node] << 15 | nodes[PATH_HASH, node] & 0x7FFF
    priority -= 0 if is_lossguide else nodes[NODE_DEPTH, node] << 46
    path_minimum = nodes[MIN_PRIORITY, nodes[PARENT, node]] if node else priority
    nodes[PRIORITY, node], nodes[MIN_PRIORITY, node] = priority, min(priority, path_minimum)


def find_best_feature(scores: Array) -> tuple[float, int]:
    """Return the maximum of `scores`, and its lowest position."""
    best, best_position = NO_SPLIT - 1, 0
    for position in range(get_lane_id(), len(scores), WARP_SIZE):
        score = scores[np.uint64(position)]
        best, best_position = max(score, best), position if score > best else best_position
    warp_best = warp_reduce_max(best)
    return warp_best, -warp_reduce_max(-best_position if best == warp_best else -len(scores))


@warp_kernel
def apply_splits(
    span: WorkRange, context: SplitContext, counters: Array, bitsets: Array, best_scores: Array
) -> None:
    """Apply each entry's best split in `context` if its gain suffices, and reset `best_scores`,
    float64 (entries,). An item is an entry. See `NodeTable` for `counters` and `bitsets`."""
    batch, nodes, quantization, params, constraints, feature_indices, _, scores, splits = context
    step_ratio = quantization[GRADIENT_STEP] / quantization[HESSIAN_STEP]
    scale = step_ratio * params[LEARNING_RATE], params[MAX_LEAF_VALUE]
    for entry in iter_warp_items(span):
        if not is_active_entry(batch, counters, entry):
            continue
        score, position = find_best_feature(scores[entry])
        if get_lane_id():
            continue
        node, split = batch[entry >> 1, entry & 1], splits[entry, position]
        feature, tree_params = feature_indices[position], quantize_params(params, quantization)
        node_params = apply_node_bounds(
            tree_params, nodes, node, constraints[feature, MONOTONE_SIGN]
        )
        total = split[TOTAL_GRADIENT], split[TOTAL_HESSIAN]
        nodes[PAIR_INDEX, node], best_scores[entry] = -1, 0.0
        if node == 0:
            initialize_leaf(nodes, 0, total, node_params, scale)
        quantized_gain = score - compute_node_score(total, node_params)
        gain = quantized_gain * (quantization[GRADIENT_STEP] * step_ratio)
        if score < 0 or quantized_gain <= score * MIN_RELATIVE_GAIN or gain < params[GAMMA]:
            continue
        child = atomic_add(counters, 0, NODE_COUNT, 2)
        left = split[LEFT_GRADIENT], split[LEFT_HESSIAN]
        right = total[0] - left[0], total[1] - left[1]
        initialize_children(nodes, node, child, (left, right), node_params, scale)
        for word in range(BITSET, len(split)):
            bitsets[2 * child + word - BITSET] = split[word]
        nodes[BEST_SPLIT, node] = pack_split(child, feature, split[PACKED_THRESHOLD])
        nodes[SPLIT_GAIN, node] = float_to_bits(min(gain, 3.4e38))
        set_priority(nodes, node, params[IS_LOSSGUIDE] != 0)
        is_max_depth = nodes[NODE_DEPTH, child] == params[MAX_DEPTH]
        if is_max_depth or max(left[1], right[1]) < 2 * node_params[MIN_HESSIAN]:
            nodes[PACKED_SPLIT, node] = nodes[BEST_SPLIT, node]  # the children need no histograms
