"""Finds the best split of each feature for each node in the batch.

Entry 2p of a batch is the built node of pair p, and entry 2p + 1 is its sibling. A `position` is a
feature's index in the tree's column sample. `split_gain` documents the histogram layout.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from tallyboost.devices.math import float_to_bits
from tallyboost.devices.primitives import (
    WARP_SIZE,
    Array,
    Function,
    WorkRange,
    get_accumulator_index,
    get_lane_id,
    iter_warp_items,
    sync_warp,
    warp_add_array,
    warp_kernel,
    warp_reduce_max,
    warp_reduce_sum,
)
from tallyboost.engine.trees.column_sampling import (
    is_feature_sampled,
    is_interaction_allowed,
)
from tallyboost.engine.trees.node_table import (
    BITSET_WORDS,
    BUILT_NODE,
    BUILT_SLOT,
    CATEGORICAL_FLAG,
    HAS_CATEGORICAL,
    HAS_ROW_COUNTS,
    HESSIAN_STEP,
    PAIR_COUNT,
)
from tallyboost.engine.trees.params import (
    CAT_SMOOTH,
    IS_CATEGORICAL,
    LEVEL_L2,
    MIN_LEVEL_WEIGHT,
    MONOTONE_SIGN,
)
from tallyboost.engine.trees.split_gain import (
    L2,
    MIN_HESSIAN,
    NO_SPLIT,
    GainParams,
    apply_node_bounds,
    can_reach_score,
    quantize_params,
    scan_bins,
    sum_histogram,
)

EXCLUDED_SCORE = -1.125  # the score of a feature that the node may not use
UNEVALUATED_SCORE = -1.5
# The columns of `splits`. The bitset is present only with HAS_CATEGORICAL.
PACKED_THRESHOLD, LEFT_GRADIENT, LEFT_HESSIAN, TOTAL_GRADIENT, TOTAL_HESSIAN, BITSET = range(6)
RARE_CATEGORY_KEY = 0x7FFFFFFF  # the sort key of a category that is merged with missing values
FEATURE_GROUP_SIZE = 16  # features that a GPU evaluates for all nodes before the next ones
u32: Function = np.uint32  # a GPU divides 32-bit integers much faster
i64: Function = np.int64


class SplitContext(NamedTuple):
    """The inputs and outputs of split evaluation. Arrays are int64 unless stated."""

    batch: Array  # see `NodeTable`
    nodes: Array
    quantization: Array
    params: Array  # float64; see `TreeParams`
    constraints: Array  # (all features, columns)
    feature_indices: Array  # (features,): the tree's column sample
    offsets: Array  # (layers, features + 1): each feature's first histogram bin
    scores: Array  # float64 (entries, features)
    splits: Array  # (entries, features, columns)


class SearchScratch(NamedTuple):
    """Temporary arrays. The first two are empty without HAS_CATEGORICAL."""

    sorted_histograms: Array  # int64 (entries, layers, 2 * bins)
    category_order: Array  # int32 (entries, 2, bins): sort keys, then ranks
    prefix_sums: Array  # int64 (CPU threads, over 2 * bins of any feature)


class Candidate(NamedTuple):
    """One feature of one batch entry."""

    entry: int
    position: int
    histogram: Array
    count_histogram: Array
    skipped_bins: int  # leading bins that were merged into bin 1 of the histograms
    min_score: float  # a score that the entry is known to reach


def find_best_split(
    candidate: Candidate,
    histogram: Array,
    count_histogram: Array,
    params: GainParams,
    prefix_sums: Array,
    split: Array,
) -> float:
    """Write the best split of `candidate` under `params` to `split`, and return its score.

    `histogram` and `count_histogram` have its bins in scan order. `prefix_sums` is CPU scratch.
    """
    floor = candidate.min_score
    if WARP_SIZE == 1 and floor > 0 and not can_reach_score(histogram, params, floor, prefix_sums):
        return NO_SPLIT
    total = sum_histogram(histogram)
    bins, sums = (1, len(histogram) >> 1 if total[1] >= 2 * params[MIN_HESSIAN] else 1), (0, 0)
    score, packed, left, _ = scan_bins(
        histogram, count_histogram, bins, (sums, total), params, floor
    )
    best_score = warp_reduce_max(score)
    key = np.int32(-(packed * WARP_SIZE + get_lane_id()) if score == best_score else -(1 << 30))
    if key == warp_reduce_max(key):
        if histogram[0] == 0 and histogram[1] == 0:  # no missing value: default to the larger child
            packed = packed & -2 | np.int64(2 * left[1] > total[1])
        split[PACKED_THRESHOLD] = packed + 2 * candidate.skipped_bins
        split[LEFT_GRADIENT], split[LEFT_HESSIAN] = left
        split[TOTAL_GRADIENT], split[TOTAL_HESSIAN] = total
    return best_score


def rank_categories(histogram: Array, context: SplitContext, keys: Array, ranks: Array) -> None:
    """Write to `ranks` the order, from 1, of the categories in `histogram` by mean gradient,
    smoothed by the parameters in `context`. Rare categories get 0. `keys` is scratch."""
    params, hessian_step = context.params, context.quantization[HESSIAN_STEP]
    min_hessian = max(params[MIN_LEVEL_WEIGHT] * (len(keys) - 1) / hessian_step, 1.0)
    for category in range(get_lane_id(), len(keys), WARP_SIZE):
        hessian = histogram[2 * category + 1] + params[CAT_SMOOTH] / hessian_step
        keys[category] = RARE_CATEGORY_KEY
        if category and histogram[2 * category + 1] >= min_hessian:
            bits = float_to_bits(histogram[2 * category] / hessian)
            keys[category] = (-(bits & RARE_CATEGORY_KEY) if bits < 0 else bits) & -256 | category
    sync_warp()
    for category in range(get_lane_id(), len(keys), WARP_SIZE):
        key, rank = keys[category], np.int32(1)
        for other in range(len(keys) if key != RARE_CATEGORY_KEY else 0):
            rank = np.int32(rank + (keys[np.uint64(other)] < key))
        ranks[category] = rank if key != RARE_CATEGORY_KEY else 0
    sync_warp()


def reorder_histogram(source: Array, ranks: Array, target: Array) -> None:
    """Copy each bin of `source` to its index in `ranks` in `target`; those of rank 0 are summed."""
    for index in range(get_lane_id(), len(target), WARP_SIZE):
        target[index] = 0
    sync_warp()
    gradient, hessian = 0, 0
    for category in range(get_lane_id(), len(ranks), WARP_SIZE):
        if ranks[category]:
            target[2 * ranks[category]] = source[2 * category]
            target[2 * ranks[category] + 1] = source[2 * category + 1]
        else:
            gradient, hessian = gradient + source[2 * category], hessian + source[2 * category + 1]
    gradient, hessian = warp_reduce_sum(gradient), warp_reduce_sum(hessian)
    if get_lane_id() == 0:
        target[0], target[1] = gradient, hessian
    sync_warp()


def write_category_bitset(ranks: Array, split: Array) -> None:
    """Replace the threshold on `ranks` in `split` with the bitset of categories that go left."""
    sync_warp()
    last_rank, missing_left = split[PACKED_THRESHOLD] >> 1, split[PACKED_THRESHOLD] & 1
    for word in range(BITSET_WORDS):
        bits, stop = np.int64(0), min(64 * word + 64, len(ranks))
        for category in range(64 * word + get_lane_id(), stop, WARP_SIZE):
            is_left = np.int64(ranks[category] <= last_rank) if ranks[category] else missing_left
            bits |= is_left << (category & 63)
        bits = warp_reduce_sum(bits)
        if get_lane_id() == 0:
            split[BITSET + word] = bits
    sync_warp()
    if get_lane_id() == 0:
        split[PACKED_THRESHOLD] = CATEGORICAL_FLAG | missing_left


def evaluate_feature(
    context: SplitContext,
    scratch: SearchScratch,
    prefix_sums: Array,
    candidate: Candidate,
    params: GainParams,
) -> float:
    """Store the best split of `candidate` under `params` in `context`, and return its score.

    `prefix_sums` is this thread's row in `scratch`.
    """
    entry, position, histogram, count_histogram, _, _ = candidate
    nodes, constraints, quantization = context.nodes, context.constraints, context.quantization
    node = context.batch[entry >> 1, BUILT_NODE + (entry & 1)]
    feature, split = context.feature_indices[position], context.splits[entry, position]
    is_sampled = is_feature_sampled(nodes, node, position, context.params, quantization)
    if not (is_sampled and is_interaction_allowed(nodes, node, feature, constraints)):
        context.scores[entry, position] = EXCLUDED_SCORE
        return EXCLUDED_SCORE
    params = apply_node_bounds(params, nodes, node, constraints[feature, MONOTONE_SIGN])
    start, stop = context.offsets[0, position], context.offsets[0, position + 1]
    is_categorical = HAS_CATEGORICAL and constraints[feature, IS_CATEGORICAL] != 0
    if HAS_CATEGORICAL and is_categorical:
        order, layers = scratch.category_order, scratch.sorted_histograms
        ranks = order[entry, 1, start:stop]
        rank_categories(histogram, context, order[entry, 0, start:stop], ranks)
        reorder_histogram(histogram, ranks, layers[entry, 0, 2 * start : 2 * stop])
        if HAS_ROW_COUNTS:
            reorder_histogram(count_histogram, ranks, layers[entry, 1, 2 * start : 2 * stop])
            count_histogram = layers[entry, 1, 2 * start : 2 * stop]
        histogram = layers[entry, 0, 2 * start : 2 * stop]
        extra_l2 = context.params[LEVEL_L2] * (stop - start - 1) / quantization[HESSIAN_STEP]
        params = (params[L2] + extra_l2,) + params[1:]  # noqa: RUF005
    score = find_best_split(candidate, histogram, count_histogram, params, prefix_sums, split)
    context.scores[entry, position] = score
    if HAS_CATEGORICAL and is_categorical and score > NO_SPLIT:
        write_category_bitset(scratch.category_order[entry, 1, start:stop], split)
    return score


def is_active_entry(batch: Array, counters: Array, entry: int) -> bool:
    """Return whether `entry` of `batch` has a node, for the pair count in `counters`."""
    return entry >> 1 < counters[0, PAIR_COUNT] and batch[entry >> 1, BUILT_NODE + (entry & 1)] >= 0


@functools.partial(warp_kernel, occupancy=512)
def evaluate_splits(
    span: WorkRange,
    context: SplitContext,
    scratch: SearchScratch,
    counters: Array,
    pool: Array,
    first_position: int,
    feature_count: int,
    pair_count: int,
    best_scores: Array,
) -> None:
    """Evaluate `feature_count` features from `first_position` for `pair_count` sibling pairs.

    Also computes the siblings' histograms in `pool`, int64 (slots, 2 * layers * bins), by
    subtraction. `best_scores`, float64 (entries,) or empty, tracks a score that each entry has
    reached, so that weaker features exit early. Its data race affects only speed.
    """
    batch, offsets = context.batch, context.offsets
    params, last = quantize_params(context.params, context.quantization), len(offsets) - 1
    # A GPU runs thousands of items concurrently, so each node needs some scores before the rest.
    group_size = FEATURE_GROUP_SIZE if WARP_SIZE > 1 else feature_count
    prefix_sums = scratch.prefix_sums[get_accumulator_index(span) % len(scratch.prefix_sums)]
    for item in iter_warp_items(span):
        # Siblings are consecutive items, so the built histogram is still in cache.
        group_start = u32(item >> 1) // u32(pair_count * group_size) * group_size
        index = u32((item >> 1) - group_start * pair_count)
        width = u32(min(feature_count - group_start, group_size))
        pair, position = i64(index // width), first_position + i64(group_start) + i64(index % width)
        entry = 2 * pair + (item & 1)
        if not is_active_entry(batch, counters, entry):
            continue
        slot = batch[pair, BUILT_SLOT + (entry & 1)]
        for layer in range(len(offsets) * (entry & 1)):
            start, stop = 2 * offsets[layer, position], 2 * offsets[layer, position + 1]
            warp_add_array(pool[slot, start:stop], pool[batch[pair, BUILT_SLOT], start:stop], -1)
        sync_warp()
        histogram = pool[slot, 2 * offsets[0, position] : 2 * offsets[0, position + 1]]
        counts = pool[slot, 2 * offsets[last, position] : 2 * offsets[last, position + 1]]
        min_score = best_scores[entry] if best_scores.size else 0.0
        candidate = Candidate(entry, position, histogram, counts, 0, min_score)
        score = evaluate_feature(context, scratch, prefix_sums, candidate, params)
        if best_scores.size and score > min_score:
            best_scores[entry] = max(best_scores[entry], score)
