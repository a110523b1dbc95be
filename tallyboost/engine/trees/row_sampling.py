"""Samples the rows of each tree, by zeroing the gradients of the others.

A row's random value is a hash of its row hash and the tree number. Rows with a lower sampling
probability are weighted by its inverse, so that sums stay proportional.

`pairs` is int64 (rows,), each a packed float32 gradient and hessian. `norms` is an int64 histogram
(1, NORM_BIN_COUNT) of gradient norms.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tallyboost.devices.math import bits_to_float, hash_uint32, pack_gradient_pair
from tallyboost.devices.primitives import (
    WARP_SIZE,
    Array,
    Scalar,
    WorkRange,
    atomic_add,
    get_lane_id,
    iter_thread_items,
    iter_warp_items,
    kernel,
    warp_kernel,
    warp_reduce_sum,
)
from tallyboost.engine.trees.node_table import TREE_NUMBER
from tallyboost.objectives.gradient_kernels import (
    MAX_EXPONENT_ROW,
    get_magnitude_bits,
    record_max_exponents,
)

NORM_SHIFT = 20  # eight bins for each power of two
NORM_BIN_COUNT = 1 << (31 - NORM_SHIFT)
MIN_RELATIVE_PROBABILITY = 1 / 16  # relative to `subsample`; bounds a row's weight


class SamplingParams(NamedTuple):
    """The sampling rates of a job."""

    subsample: float
    negative_sampling_rate: float
    threshold: Array  # float32 (1,): see `find_sampling_threshold`; empty for uniform sampling


def compute_gradient_norm(pair: Scalar) -> Scalar:
    """Return the norm of `pair`. Every product is exact, so fused arithmetic cannot change it."""
    gradient, hessian = np.float64(bits_to_float(pair)), np.float64(bits_to_float(pair >> 32))
    return np.float32(math.sqrt(gradient * gradient + hessian * hessian / 8))


def compute_keep_probability(norm: Scalar, threshold: Scalar, subsample: float) -> float:
    """Return `norm` / `threshold`, clipped to 1 and to a minimum relative to `subsample`."""
    probability = min(np.float64(norm) / np.float64(threshold), 1.0)
    return max(probability, subsample * MIN_RELATIVE_PROBABILITY)


@kernel
def count_gradient_norms(span: WorkRange, sample: Array, pairs: Array, norms: Array) -> None:
    """Count the rows `sample` of `pairs` in `norms`. An item is an element of `sample`."""
    for index in iter_thread_items(span):
        norm_bits = get_magnitude_bits(compute_gradient_norm(pairs[sample[index]]))
        atomic_add(norms, 0, norm_bits >> NORM_SHIFT, 1)


@warp_kernel
def find_sampling_threshold(span: WorkRange, norms: Array, rate: float, threshold: Array) -> None:
    """Bisect for the norm above which rows are always sampled, given the overall sampling `rate`.

    Writes it to `threshold`, float32 (1,), and resets `norms`. Launched with one item.
    """
    for _ in iter_warp_items(span):
        low, high = 1 << 23, 0x7F000000
        while high - low > 1 << 14:
            middle, excess = (low + high) >> 1, 0
            for index in range(get_lane_id(), NORM_BIN_COUNT, WARP_SIZE):
                count = norms[0, index]
                if count:
                    norm = bits_to_float(min((2 * index + 1) << (NORM_SHIFT - 1), 0x7F000000))
                    probability = compute_keep_probability(norm, bits_to_float(middle), rate)
                    excess += count * (np.int64(probability * 2**20) - np.int64(rate * 2**20))
            low, high = (middle, high) if warp_reduce_sum(excess) > 0 else (low, middle)
        for index in range(get_lane_id(), NORM_BIN_COUNT, WARP_SIZE):
            norms[0, index] = 0
        threshold[0] = bits_to_float(high)


@kernel
def subsample_rows(
    span: WorkRange,
    params: SamplingParams,
    row_hashes: Array,
    labels: Array,
    quantization: Array,
    pairs: Array,
    exponents: Array,
) -> None:
    """Zero or reweight `pairs` in place, and record their new maxima in `exponents`.

    `row_hashes` is uint32 (rows,), and `labels` float32 (rows,).
    """
    rate, negative_rate, threshold = params
    salt, max_gradient, max_hessian = hash_uint32(-1 - np.int64(quantization[TREE_NUMBER])), 0, 0
    for index in iter_thread_items(span):
        row, row_rate = np.uint64(index), 1.0  # a uniform rate needs no reweighting
        if threshold.size:
            row_rate = compute_keep_probability(
                compute_gradient_norm(pairs[row]), threshold[0], rate
            )
        row_rate *= negative_rate if labels[row] == 0 else 1.0
        probability = row_rate if threshold.size else row_rate * rate
        is_sampled = hash_uint32(row_hashes[row] ^ salt) < probability * 2.0**32
        weight = np.float32(1 / row_rate if is_sampled else 0)
        gradient = bits_to_float(pairs[row]) * weight
        hessian = bits_to_float(pairs[row] >> 32) * weight
        pairs[row] = pack_gradient_pair(gradient, hessian) if weight else 0
        max_gradient = max(max_gradient, get_magnitude_bits(gradient))
        max_hessian = max(max_hessian, get_magnitude_bits(hessian))
    record_max_exponents(exponents, max_gradient, max_hessian)


@kernel
def reset_max_exponents(span: WorkRange, exponents: Array) -> None:
    """Clear the maxima in the exponent histogram `exponents`. An item is an exponent."""
    for exponent in iter_thread_items(span):
        exponents[MAX_EXPONENT_ROW, exponent], exponents[MAX_EXPONENT_ROW + 1, exponent] = 0, 0
