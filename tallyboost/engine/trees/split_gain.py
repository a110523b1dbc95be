"""Node weights and scores, and the scan of one feature's histogram for its best split.

All values are in quantization steps. No retained value is the sum of a product, so a fused
multiply-add cannot make a GPU select a different split from a CPU.

A `histogram` is an int64 array (2 * bins,): each bin's gradient and hessian sums, with missing
values in bin 0. A `count_histogram` has the same layout, with row counts as the hessians.
"""

from __future__ import annotations

import math

import numpy as np

from tallyboost.devices.primitives import (
    WARP_SIZE,
    Array,
    Scalar,
    get_lane_id,
    warp_broadcast_last,
    warp_prefix_sum,
    warp_reduce_sum,
)
from tallyboost.engine.trees.node_table import (
    GRADIENT_STEP,
    HAS_BOUNDS,
    HAS_ROW_COUNTS,
    HESSIAN_STEP,
    LOWER_BOUND,
    UPPER_BOUND,
)
from tallyboost.engine.trees.params import (
    MIN_CHILD_SAMPLES,
    MIN_CHILD_WEIGHT,
    MIN_QUANTIZED_HESSIAN,
    REG_ALPHA,
    REG_LAMBDA,
)

NO_SPLIT = -1.0
Sums = tuple[Scalar, Scalar]  # gradient, hessian
BoundTerms = tuple[float, float, float]  # mean gradient, total weight, rounding tolerance
GainParams = tuple[float, ...]  # a node's regularization and constraints, indexed by:
L2, L1, MIN_HESSIAN, MIN_SAMPLES, MIN_WEIGHT, MAX_WEIGHT, SPLIT_SIGN = range(7)


def quantize_params(params: Array, quantization: Array) -> GainParams:
    """Convert `params` to the steps in `quantization`. L2 is positive, so no divisor is 0."""
    l2 = max(params[REG_LAMBDA] / quantization[HESSIAN_STEP], 1e-9)
    l1 = params[REG_ALPHA] / quantization[GRADIENT_STEP]
    min_hessian = params[MIN_CHILD_WEIGHT] / quantization[HESSIAN_STEP]
    min_hessian = max(min_hessian, params[MIN_QUANTIZED_HESSIAN])
    return l2, l1, min_hessian, params[MIN_CHILD_SAMPLES], -math.inf, math.inf, 0.0


def replace_bounds(params: GainParams, lower: float, upper: float, sign: float) -> GainParams:
    """Return `params` with the weight bounds `lower` and `upper`, and the monotone `sign`."""
    return params[L2], params[L1], params[MIN_HESSIAN], params[MIN_SAMPLES], lower, upper, sign


def apply_node_bounds(params: GainParams, nodes: Array, node: int, sign: int) -> GainParams:
    """Return `params` with the weight bounds of `node` in `nodes`, and the monotone `sign`."""
    if not HAS_BOUNDS:
        return params
    lower, upper = np.int64(nodes[LOWER_BOUND, node]), np.int64(nodes[UPPER_BOUND, node])
    return replace_bounds(params, lower.view(np.float64), upper.view(np.float64), np.float64(sign))


def soft_threshold(gradient: int, l1: float) -> float:
    """Return max(|`gradient`| - `l1`, 0)."""
    magnitude = abs(np.float64(gradient)) - l1
    return magnitude if magnitude > 0.0 else 0.0


def compute_node_weight(sums: Sums, params: GainParams) -> float:
    """Return the optimal weight of a node with `sums`, within the bounds in `params`."""
    weight = 0.0
    if sums[1] > 0 and soft_threshold(sums[0], params[L1]) > 0:
        gradient = math.copysign(soft_threshold(sums[0], params[L1]), sums[0])
        weight = -gradient / (np.float64(sums[1]) + params[L2])
    return min(max(weight, params[MIN_WEIGHT]), params[MAX_WEIGHT]) if HAS_BOUNDS else weight


def compute_node_score(sums: Sums, params: GainParams) -> float:
    """Return twice the loss reduction of a node with `sums` at its optimal weight in `params`."""
    hessian = np.float64(sums[1]) + params[L2]
    if HAS_BOUNDS:
        weight = compute_node_weight(sums, params)
        if weight == params[MIN_WEIGHT] or weight == params[MAX_WEIGHT]:
            unbounded = -(np.float64(sums[0]) + math.copysign(params[L1], weight)) / hessian
            return weight * (unbounded + unbounded - weight) / (1 / hessian)
    gradient = soft_threshold(sums[0], params[L1])
    return gradient * gradient / hessian


def compute_bound_terms(total: Sums, params: GainParams) -> BoundTerms:
    """Precompute the upper-bound test for a node with sums `total`. The weight is its hessian plus
    the L2 in `params` of both children."""
    gradient, weight = np.float64(total[0]), np.float64(total[1]) + 2 * params[L2]
    return gradient / weight, weight * (1 - 1e-15), gradient * gradient * 1e-20


def compute_gain_threshold(score: float, terms: BoundTerms) -> float:
    """Convert `score` to the threshold of `can_reach_threshold`, for a node with `terms`."""
    mean, weight, _ = terms
    return max(score * (1 - 1e-9) / weight - mean * mean, 0.0)


def can_reach_threshold(threshold: float, left: Sums, terms: BoundTerms, l2: float) -> Scalar:
    """Return False only if the split with sums `left` cannot reach the gain `threshold`.

    With a left weight w (hessian + `l2`) and the total weight W in `terms`, the gain is
    W d² / (w (W - w)), where d is the left gradient minus w times the mean. Cross-multiplying saves
    two divisions for nearly every bin. L1 and bounds can only lower the score, and the small terms
    allow for rounding.
    """
    (mean, total_weight, tolerance), weight = terms, np.float64(left[1]) + l2
    deviation = np.float64(left[0]) - mean * weight
    return deviation * deviation + tolerance >= threshold * weight * (total_weight - weight)


def can_reach_score(histogram: Array, params: GainParams, score: float, scratch: Array) -> bool:
    """Return False only if no split of `histogram` can reach `score` under `params`.

    For CPUs: with the prefix sums stored in `scratch` first, the test of all bins vectorizes.
    """
    bin_count, gradient, hessian = len(histogram) >> 1, 0, 0
    gradients, hessians = scratch[:bin_count], scratch[bin_count:]
    for index in range(bin_count - 1):
        sums = get_bin_sums(histogram, index + 1, bin_count)
        gradient, hessian = gradient + sums[0], hessian + sums[1]
        gradients[np.uint64(index)], hessians[np.uint64(index)] = gradient, hessian
    total = gradient + histogram[0], hessian + histogram[1]
    terms = compute_bound_terms(total, params)
    min_hessian, candidate_count = np.int64(min(params[MIN_HESSIAN], 2.0**62)), 0
    threshold = compute_gain_threshold(score, terms)
    for missing_left in range(2 if histogram[0] or histogram[1] else 1):
        missing = histogram[0] * missing_left, histogram[1] * missing_left
        for index in range(bin_count - 1):
            left = gradients[np.uint64(index)] + missing[0], hessians[np.uint64(index)] + missing[1]
            is_valid = min(left[1], total[1] - left[1]) >= min_hessian
            candidate_count += is_valid & can_reach_threshold(threshold, left, terms, params[L2])
    return candidate_count > 0


def is_split_allowed(left: Sums, right: Sums, params: GainParams) -> Scalar:
    """Return whether `left` and `right` satisfy the monotone sign and MIN_HESSIAN in `params`."""
    if HAS_BOUNDS:
        difference = compute_node_weight(right, params) - compute_node_weight(left, params)
        if difference * params[SPLIT_SIGN] < 0:
            return False
    min_hessian = params[MIN_HESSIAN]
    return np.float64(left[1]) >= min_hessian and np.float64(right[1]) >= min_hessian


def sum_histogram(histogram: Array) -> Sums:
    """Return the sums over all bins of `histogram`, to every lane of the warp."""
    gradient, hessian = 0, 0
    for index in range(get_lane_id(), len(histogram) >> 1, WARP_SIZE):
        gradient += histogram[np.uint64(2 * index)]
        hessian += histogram[np.uint64(2 * index + 1)]
    return warp_reduce_sum(gradient), warp_reduce_sum(hessian)


def get_bin_sums(histogram: Array, index: int, stop: int) -> Sums:
    """Return bin `index` of `histogram`, or zeros for a GPU lane at or beyond `stop`."""
    if WARP_SIZE == 1 or index < stop:
        return histogram[np.uint64(2 * index)], histogram[np.uint64(2 * index + 1)]
    return 0, 0


def scan_bins(
    histogram: Array,
    count_histogram: Array,
    bin_range: tuple[int, int],
    sums: tuple[Sums, Sums],
    params: GainParams,
    min_score: float,
) -> tuple[float, Scalar, Sums, Sums]:
    """Return this lane's best score, packed threshold and left sums in `bin_range` of `histogram`,
    and the prefix sums at the end of the range.

    `sums` has the prefix sums at its start, without missing values, and the node's total.
    `count_histogram` is read only with HAS_ROW_COUNTS. Ties go to the lower bin, then to missing
    values going right. Splits that score below `min_score` under `params` may be skipped.
    """
    (start, stop), (initial, total) = bin_range, sums
    best_score, best_split, best_left, prefix = NO_SPLIT, 0, (0, 0), initial
    row_count = sum_histogram(count_histogram)[1] if HAS_ROW_COUNTS else 0
    terms = compute_bound_terms(total, params)
    threshold = compute_gain_threshold(min_score, terms)
    for missing_left in range(2 if histogram[0] or histogram[1] else 1):
        missing = histogram[0] * missing_left, histogram[1] * missing_left
        prefix = initial[0] + missing[0], initial[1] + missing[1]
        prefix_rows = count_histogram[1] * missing_left if HAS_ROW_COUNTS else 0
        loaded = get_bin_sums(histogram, start + get_lane_id(), stop) if WARP_SIZE > 1 else (0, 0)
        for step in range((stop - start + WARP_SIZE - 1) // WARP_SIZE):
            index = start + step * WARP_SIZE + get_lane_id()
            if WARP_SIZE > 1:  # load one iteration ahead, to hide the GPU's memory latency
                current, loaded = loaded, get_bin_sums(histogram, index + WARP_SIZE, stop)
            else:
                current = get_bin_sums(histogram, index, stop)
            is_valid = WARP_SIZE == 1 or index < stop
            left = prefix[0] + warp_prefix_sum(current[0]), prefix[1] + warp_prefix_sum(current[1])
            prefix = warp_broadcast_last(left[0]), warp_broadcast_last(left[1])
            if HAS_ROW_COUNTS:
                bin_rows = count_histogram[2 * index + 1] if is_valid else 0
                left_rows = prefix_rows + warp_prefix_sum(bin_rows)
                prefix_rows = warp_broadcast_last(left_rows)
                is_valid = is_valid and min(left_rows, row_count - left_rows) >= params[MIN_SAMPLES]
            if not (is_valid and can_reach_threshold(threshold, left, terms, params[L2])):
                continue
            right = total[0] - left[0], total[1] - left[1]
            is_duplicate = not (HAS_ROW_COUNTS or current[0] or current[1] or index == start)
            if not is_duplicate and is_split_allowed(left, right, params):
                score = compute_node_score(left, params)
                score += compute_node_score(right, params)
                split = 2 * index + missing_left
                if score > best_score or (score == best_score and split < best_split):
                    best_score, best_split, best_left = score, split, left
                    threshold = max(threshold, compute_gain_threshold(score, terms))
        prefix = prefix[0] - missing[0], prefix[1] - missing[1]
    return best_score, best_split, best_left, prefix
