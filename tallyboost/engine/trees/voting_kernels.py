"""The kernels of voting-parallel split evaluation.

`items` is an int64 array of entry * feature count + feature position. `windows`, int64 (items, 2),
has an inclusive range of bins for each. `pool` is int64 (slots, size).
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tallyboost.devices.primitives import (
    WARP_SIZE,
    Array,
    WorkRange,
    get_lane_id,
    iter_thread_items,
    iter_warp_items,
    kernel,
    warp_kernel,
    warp_reduce_max,
)
from tallyboost.engine.trees.apply_split import find_best_feature
from tallyboost.engine.trees.node_table import BUILT_NODE, BUILT_SLOT
from tallyboost.engine.trees.split_gain import (
    MIN_HESSIAN,
    apply_node_bounds,
    compute_node_score,
    quantize_params,
    scan_bins,
    sum_histogram,
)
from tallyboost.engine.trees.split_search import (
    TOTAL_GRADIENT,
    TOTAL_HESSIAN,
    Candidate,
    SearchScratch,
    SplitContext,
    evaluate_feature,
)

FIRST_BIN, LAST_BIN = 0, 1  # the columns of `windows`
# In 256ths of a feature's bins. Noise scores peak in the tails, so ranges are shorter there.
BIN_RANGE_OFFSETS = (0, 1, 3, 8, 20, 44, 82, 128, 174, 212, 236, 248, 253, 255, 256)
SCORE_TOLERANCE = 1e-9  # relative rounding error


class WindowHistograms(NamedTuple):
    """Concatenated partial histograms, each of the missing-value bin and a window of bins."""

    items: Array
    windows: Array
    starts: Array  # int64 (items + 1,): each item's first column in `sums`
    sums: Array  # int64 (layers, columns)


@warp_kernel
def gather_windows(
    span: WorkRange, batch: Array, pool: Array, offsets: Array, output: WindowHistograms
) -> None:
    """Fill the sums of `output` from `pool`. A window's end bins include the bins beyond them.

    `SplitContext` documents `batch` and `offsets`.
    """
    (items, windows, starts, sums), feature_count = output, offsets.shape[1] - 1
    for index in iter_warp_items(span):
        entry, position = items[index] // feature_count, items[index] % feature_count
        slot = batch[entry >> 1, BUILT_SLOT + (entry & 1)]
        start, stop = 2 * windows[index, FIRST_BIN], 2 * windows[index, LAST_BIN] + 2
        for layer in range(len(offsets)):
            source = pool[slot, 2 * offsets[layer, position] : 2 * offsets[layer, position + 1]]
            below, above = sum_histogram(source[2:start]), sum_histogram(source[stop:])
            target = sums[layer, starts[index] : starts[index + 1]]
            for element in range(get_lane_id(), len(target), WARP_SIZE):
                value = source[element if element < 2 else start + element - 2]
                value += below[element & 1] if element >> 1 == 1 else 0
                target[element] = value + (above[element & 1] if element >= len(target) - 2 else 0)


@warp_kernel
def evaluate_windows(
    span: WorkRange, context: SplitContext, scratch: SearchScratch, histograms: WindowHistograms
) -> None:
    """Store the best split of each item of `histograms` in `context`."""
    (items, windows, starts, sums), feature_count = histograms, len(context.feature_indices)
    params = quantize_params(context.params, context.quantization)
    for index in iter_warp_items(span):
        entry, position = items[index] // feature_count, items[index] % feature_count
        start, stop = starts[index], starts[index + 1]
        histogram, counts = sums[0, start:stop], sums[len(sums) - 1, start:stop]
        candidate = Candidate(
            entry, position, histogram, counts, windows[index, FIRST_BIN] - 1, 0.0
        )
        # With a minimum score of 0, the prefix sums are not written, so threads can share them.
        evaluate_feature(context, scratch, scratch.prefix_sums[0], candidate, params)


@warp_kernel
def compute_score_thresholds(span: WorkRange, context: SplitContext, thresholds: Array) -> None:
    """Write to `thresholds`, float64 (entries,), the score that another feature must reach: the
    maximum of the best score in `context` and the unsplit node's. An item is an entry."""
    for entry in iter_warp_items(span):
        node = context.batch[entry >> 1, BUILT_NODE + (entry & 1)]
        params = quantize_params(context.params, context.quantization)
        params = apply_node_bounds(params, context.nodes, node, 0)
        best_score, position = find_best_feature(context.scores[entry])
        split = context.splits[entry, position]
        total = split[TOTAL_GRADIENT], split[TOTAL_HESSIAN]
        threshold = max(best_score, compute_node_score(total, params), 0.0) * (1 - SCORE_TOLERANCE)
        thresholds[entry] = threshold if total[1] >= 2 * params[MIN_HESSIAN] else math.inf


@warp_kernel
def compute_bin_range_bounds(
    span: WorkRange, context: SplitContext, pool: Array, items: Array, ranges: Array, bounds: Array
) -> None:
    """Write to `bounds`, float64 (items, ranges), the best local score of `items` in `pool` for
    each bin range. `ranges` is BIN_RANGE_OFFSETS, as an array."""
    offsets, params = context.offsets[0], quantize_params(context.params, context.quantization)
    for index in iter_warp_items(span):
        entry, position = items[index] // (len(offsets) - 1), items[index] % (len(offsets) - 1)
        slot = context.batch[entry >> 1, BUILT_SLOT + (entry & 1)]
        histogram = pool[slot, 2 * offsets[position] : 2 * offsets[position + 1]]
        total, prefix, last_bin = sum_histogram(histogram), (0, 0), (len(histogram) >> 1) - 1
        for column in range(len(ranges) - 1):
            bins = 1 + last_bin * ranges[column] // 256, 1 + last_bin * ranges[column + 1] // 256
            best, _, _, prefix = scan_bins(histogram, histogram, bins, (prefix, total), params, 0.0)
            bounds[index, column] = warp_reduce_max(best)


@kernel
def narrow_windows(
    span: WorkRange, bounds: Array, thresholds: Array, ranges: Array, windows: Array
) -> None:
    """Shrink full `windows` to the bin `ranges` whose `bounds` reach `thresholds`, float64
    (items,). LAST_BIN becomes 0 if none does.

    One extra bin on each side accumulates the excluded bins. It cannot reach the threshold, so it
    is never selected.
    """
    for index in iter_thread_items(span):
        last_bin, first, last = windows[index, LAST_BIN], 0, 0
        for column in range(len(ranges) - 1):
            if bounds[index, column] >= thresholds[index]:
                first = first if last else max(last_bin * ranges[column] // 256, 1)
                last = min(1 + last_bin * ranges[column + 1] // 256, last_bin)
        windows[index, FIRST_BIN], windows[index, LAST_BIN] = first, last
