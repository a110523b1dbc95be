"""LambdaMART pairs: the metric change when two rows swap ranks, and pair selection.

`sum_top_pairs` and `sum_sampled_pairs` take the same arguments. Each sums one query's gradients and
hessians into `work` by rank, and returns the query's normalization factor.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tallyboost.devices.math import exp_negative, hash_uint32
from tallyboost.devices.primitives import (
    WARP_SIZE,
    Array,
    Function,
    Scalar,
    atomic_add,
    get_lane_id,
    sync_warp,
    warp_broadcast_last,
    warp_prefix_sum,
    warp_reduce_sum,
)
from tallyboost.objectives.pointwise import MIN_ROW_HESSIAN, GradientPair

# Reciprocal ranks are summed as integers, so the result is independent of the warp size.
RECIPROCAL_RANK_SCALE = 1 << 40
# Pairs are summed as integers: the order is irrelevant, so loops may vectorize and threads race.
# A pair's gradient is at most 100 in magnitude, so the longest query's sum fits in an int64.
LAMBDA_SCALE = 2.0**35
# The rows of `work`. Only MAP allocates the fourth.
WORK_GAIN, WORK_GRADIENT, WORK_HESSIAN, WORK_POTENTIAL = 0, 1, 2, -1
LABEL_ORDER, ROW_RANKS = range(2)  # the rows of `PairSampling.orders`


class PairSampling(NamedTuple):
    """The inputs and scratch buffers of `sum_sampled_pairs`."""

    labels: Array  # float32 (rows,)
    sorted_rows: Array  # int32 (rows,), in rank order
    row_hashes: Array  # uint32 (rows,)
    round_index: Array  # int64 (1,)
    orders: Array  # int32 (2, rows): the rows by descending label, and each row's rank
    sums: Array  # int64 (2, rows): fixed-point gradients and hessians, by rank


@dataclass(frozen=True)
class DeltaMetric:
    """The change in a ranking metric when two rows of a query swap ranks.

    `compute_normalizer(gains, potentials, ideal_dcg, query)` runs once per query, on arrays in rank
    order, and returns the divisor of its deltas. `compute_delta(gain, gain_gap, discount_gap,
    potential_gap)` takes the upper row's gain, then the upper row's values minus the lower row's.
    """

    compute_normalizer: Function
    compute_delta: Function


def get_ndcg_normalizer(gains: Array, potentials: Array, ideal_dcg: Array, query: int) -> Scalar:
    return ideal_dcg[query]


def compute_ndcg_delta(
    gain: Scalar, gain_gap: Scalar, discount_gap: Scalar, potential_gap: Scalar
) -> Scalar:
    return abs(gain_gap) * discount_gap


def get_pairwise_normalizer(
    gains: Array, potentials: Array, ideal_dcg: Array, query: int
) -> Scalar:
    return 1.0


def compute_pairwise_delta(
    gain: Scalar, gain_gap: Scalar, discount_gap: Scalar, potential_gap: Scalar
) -> Scalar:
    return np.float32(1) if gain_gap != 0 else np.float32(0)


def compute_map_normalizer(gains: Array, potentials: Array, ideal_dcg: Array, query: int) -> Scalar:
    """Return the number of hits (positive `gains`), and write each rank's entry of `potentials`.

    A potential is the precision of a hit at that rank, minus the reciprocal ranks of the hits
    above. The difference of two is the increase in the sum of precisions when a hit moves up
    between them.
    """
    hits, reciprocals = 0, 0
    for first in range(0, len(gains), WARP_SIZE):
        rank = first + get_lane_id()
        hit = 1 if rank < len(gains) and gains[rank] > 0 else 0
        reciprocal = hit * (RECIPROCAL_RANK_SCALE // (rank + 1))
        hits, reciprocals = hits + warp_prefix_sum(hit), reciprocals + warp_prefix_sum(reciprocal)
        if rank < len(gains):
            precision = (hits - hit + 1) / (rank + 1)
            potentials[rank] = precision - (reciprocals - reciprocal) / RECIPROCAL_RANK_SCALE
        hits, reciprocals = warp_broadcast_last(hits), warp_broadcast_last(reciprocals)
    sync_warp()
    return np.float64(hits)


def compute_map_delta(
    gain: Scalar, gain_gap: Scalar, discount_gap: Scalar, potential_gap: Scalar
) -> Scalar:
    """Discounts are reciprocal ranks. A hit that moves down is excluded from the hits above it."""
    return abs(gain_gap * (potential_gap - gain * discount_gap))


NDCG_DELTA = DeltaMetric(get_ndcg_normalizer, compute_ndcg_delta)
PAIRWISE_DELTA = DeltaMetric(get_pairwise_normalizer, compute_pairwise_delta)
MAP_DELTA = DeltaMetric(compute_map_normalizer, compute_map_delta)


# These two are replaced by `Kernel.specialize`.
NORMALIZE_LAMBDAS = True  # divide gradients by the score gap, and damp each query's sum
compute_delta: Function = compute_ndcg_delta


def compute_pair_lambda(
    gain_gap: Scalar, delta: Scalar, score_gap: Scalar, damping: Scalar
) -> GradientPair:
    """Return the gradient of a pair's lower-ranked row, and the hessian of both rows.

    `gain_gap` and `score_gap` are the upper row's values minus the lower row's. The metric change
    `delta` is divided by `damping`.
    """
    odds = exp_negative(score_gap)
    inverse = np.float32(1) / ((np.float32(1) + odds) * damping)
    magnitude = delta * inverse
    gradient = magnitude * odds if gain_gap > 0 else -magnitude
    return gradient, magnitude * max(odds * inverse * damping, np.float32(MIN_ROW_HESSIAN))


def get_min_damping(scores: Array) -> Scalar:
    """Return 1 if all sorted `scores` are equal, where 0.01 would only scale gradients by 100."""
    return np.float32(1) if scores[0] == scores[len(scores) - 1] else np.float32(0.01)


def add_pairs_below(
    upper: int, scores: Array, work: Array, start: int, discounts: Array, delta_scale: Scalar
) -> int:
    """Add the pairs of the row at rank `upper` to `work`. Return this lane's sum of |lambda|."""
    base, end = start + upper, start + len(scores)
    gain, potential = work[WORK_GAIN, base], work[WORK_POTENTIAL, base]
    score, discount, min_damping = scores[upper], discounts[upper], get_min_damping(scores)
    gains, potentials = work[WORK_GAIN, base + 1 : end], work[WORK_POTENTIAL, base + 1 : end]
    gradients, hessians = work[WORK_GRADIENT, base + 1 : end], work[WORK_HESSIAN, base + 1 : end]
    lower_scores, lower_discounts = scores[upper + 1 :], discounts[upper + 1 :]
    gradient_sum, hessian_sum, total = 0, 0, 0
    for index in range(get_lane_id(), len(gains), WARP_SIZE):
        lower = np.uint64(index)
        score_gap, gain_gap = score - lower_scores[lower], gain - gains[lower]
        discount_gap = discount - lower_discounts[lower]
        potential_gap = potential - potentials[lower]
        delta = compute_delta(gain, gain_gap, discount_gap, potential_gap) * delta_scale
        damping = score_gap + min_damping if NORMALIZE_LAMBDAS else np.float32(1)
        gradient, hessian = compute_pair_lambda(gain_gap, delta, score_gap, damping)
        gradients[lower] += gradient
        hessians[lower] += hessian
        quantized = int(gradient * np.float32(LAMBDA_SCALE))
        gradient_sum -= quantized
        hessian_sum += int(hessian * np.float32(LAMBDA_SCALE))
        total += abs(quantized)
    gradient_sum, hessian_sum = warp_reduce_sum(gradient_sum), warp_reduce_sum(hessian_sum)
    if get_lane_id() == 0:
        work[WORK_GRADIENT, base] += np.float32(gradient_sum) * np.float32(1 / LAMBDA_SCALE)
        work[WORK_HESSIAN, base] += np.float32(hessian_sum) * np.float32(1 / LAMBDA_SCALE)
    sync_warp()
    return total


def sum_top_pairs(
    scores: Array,
    work: Array,
    start: int,
    discounts: Array,
    delta_scale: Scalar,
    pair_count: int,
    sampling: PairSampling,
) -> Scalar:
    """Pair each of the top `pair_count` rows with every row below it."""
    lambda_sum = 0.0
    for upper in range(min(pair_count, len(scores) - 1)):
        lambda_sum += add_pairs_below(upper, scores, work, start, discounts, delta_scale)
    total = 2 * warp_reduce_sum(lambda_sum) / LAMBDA_SCALE
    return math.log1p(total) / math.log(2) / total if total and NORMALIZE_LAMBDAS else 1.0


def count_higher_labels(labels: Array, label_order: Array, label: Scalar, or_equal: bool) -> int:
    """Count the rows in descending `label_order` above `label`, or also at it if `or_equal`."""
    low, high = 0, len(label_order)
    while low < high:
        middle = (low + high) >> 1
        other = labels[label_order[middle]]
        if other > label or (or_equal and other == label):
            low = middle + 1
        else:
            high = middle
    return low


def sum_sampled_pairs(
    scores: Array,
    work: Array,
    start: int,
    discounts: Array,
    delta_scale: Scalar,
    pair_count: int,
    sampling: PairSampling,
) -> Scalar:
    """Pair each row with `pair_count` rows with other labels, sampled with replacement."""
    labels, sorted_rows, row_hashes, round_index, orders, sums = sampling
    size, min_damping = len(scores), get_min_damping(scores)
    salt = hash_uint32(hash_uint32(round_index[0]) + 0x9E3779B9)
    label_order, sample_scale = orders[LABEL_ORDER, start : start + size], LAMBDA_SCALE / pair_count
    for rank in range(get_lane_id(), size, WARP_SIZE):
        orders[ROW_RANKS, sorted_rows[start + rank]] = rank
        sums[0, start + rank], sums[1, start + rank] = 0, 0
    sync_warp()
    for rank in range(get_lane_id(), size, WARP_SIZE):
        row = sorted_rows[start + rank]
        higher_count = count_higher_labels(labels, label_order, labels[row], False)
        equal_count = count_higher_labels(labels, label_order, labels[row], True) - higher_count
        seed = hash_uint32(row_hashes[row] ^ salt)
        for sample in range(pair_count if equal_count < size else 0):
            choice = (
                np.int64(hash_uint32(seed ^ hash_uint32(sample))) * (size - equal_count)
            ) >> 32
            other = int(
                orders[
                    ROW_RANKS,
                    label_order[choice if choice < higher_count else choice + equal_count],
                ]
            )
            upper, lower = min(rank, other), max(rank, other)
            gain, score_gap = work[WORK_GAIN, start + upper], scores[upper] - scores[lower]
            gain_gap = gain - work[WORK_GAIN, start + lower]
            potential_gap = (
                work[WORK_POTENTIAL, start + upper] - work[WORK_POTENTIAL, start + lower]
            )
            discount_gap = discounts[upper] - discounts[lower]
            delta = compute_delta(gain, gain_gap, discount_gap, potential_gap) * delta_scale
            damping = score_gap + min_damping if NORMALIZE_LAMBDAS else np.float32(1)
            gradient, hessian = compute_pair_lambda(gain_gap, delta, score_gap, damping)
            quantized_gradient = np.int64(gradient * sample_scale)
            quantized_hessian = np.int64(hessian * sample_scale)
            atomic_add(sums, 0, start + upper, -quantized_gradient)
            atomic_add(sums, 0, start + lower, quantized_gradient)
            atomic_add(sums, 1, start + upper, quantized_hessian)
            atomic_add(sums, 1, start + lower, quantized_hessian)
    sync_warp()
    for index in range(start + get_lane_id(), start + size, WARP_SIZE):
        work[WORK_GRADIENT, index] = sums[0, index] / LAMBDA_SCALE
        work[WORK_HESSIAN, index] = sums[1, index] / LAMBDA_SCALE
    return 1.0
