"""Kernels that write each row's weighted gradient and hessian as a packed pair.

They also record the binary exponents of the largest values in an int64 exponent histogram, which
determines the round's quantization step. Its even rows are for gradients, its odd rows for
hessians.
"""

from __future__ import annotations

import numpy as np

from tallyboost.devices.math import bits_to_float, float_to_bits, pack_gradient_pair
from tallyboost.devices.primitives import (
    Array,
    Function,
    Kernel,
    Scalar,
    WorkRange,
    get_lane_id,
    iter_thread_items,
    kernel,
    warp_reduce_max,
)
from tallyboost.objectives.link import compute_class_probability, compute_softmax_scale
from tallyboost.objectives.pointwise import GradientPair, softmax_gradient, squared_gradient

MAX_EXPONENT_ROW = 0  # rows 0 and 1: non-zero at the exponent of each warp's maximum
SAMPLED_EXPONENT_ROW = 2  # rows 2 and 3: counts of the non-zero values in a fixed row sample
EXPONENT_HISTOGRAM_SHAPE = (4, 256)


def get_magnitude_bits(value: Scalar) -> Scalar:
    """Return an integer that orders a float32 `value` by magnitude, with NaN as the maximum."""
    return float_to_bits(value) & 0x7FFFFFFF


def record_max_exponents(
    histogram: Array, gradient_magnitude: Scalar, hessian_magnitude: Scalar
) -> None:
    """Mark the exponents of the warp's largest magnitudes in the exponent `histogram`.

    Every thread calls this once. Few threads write, since writes to one entry are serialized.
    """
    exponents = warp_reduce_max(gradient_magnitude) >> 23, warp_reduce_max(hessian_magnitude) >> 23
    for component in range(2):
        if get_lane_id() == 0 and not histogram[MAX_EXPONENT_ROW + component, exponents[component]]:
            histogram[MAX_EXPONENT_ROW + component, exponents[component]] = 1


def skip_rescaling(
    gradient: Scalar, hessian: Scalar, residual: Scalar, scale: Scalar
) -> GradientPair:
    return gradient, hessian


def apply_row_weight(
    gradient: Scalar, hessian: Scalar, weights: Array, row: Scalar
) -> GradientPair:
    """Multiply by `weights[row]`. A weight of 0 gives 0, not NaN, for an infinite `gradient`."""
    weight, zero = weights[row], np.float32(0)
    return gradient * weight if weight else zero, hessian * weight if weight else zero


def skip_row_weight(gradient: Scalar, hessian: Scalar, weights: Array, row: Scalar) -> GradientPair:
    return gradient, hessian


def identity_gradient(gradient: Scalar, hessian: Scalar, loss_parameter: Scalar) -> GradientPair:
    """Pack a precomputed `gradient` and `hessian`, passed as the margin and the label."""
    return gradient, hessian


compute_row_gradient: Function = squared_gradient  # these three are replaced by `Kernel.specialize`
rescale_gradient: Function = skip_rescaling
apply_weight: Function = apply_row_weight


def specialize_gradient_kernel(
    base_kernel: Kernel, weights: Array, **functions: Function
) -> Kernel:
    """Specialize `base_kernel` for `functions`, and for whether `weights` is empty.

    LLVM does not hoist that test out of a long loop.
    """
    return base_kernel.specialize(
        apply_weight=apply_row_weight if weights.size else skip_row_weight, **functions
    )


@kernel
def write_pointwise_gradients(
    span: WorkRange,
    margins: Array,
    labels: Array,
    weights: Array,
    loss_parameter: float,
    scale: float,
    pairs: Array,
    exponent_histogram: Array,
) -> None:
    """Write int64 (rows,) `pairs` from float32 (rows,) `margins`, `labels` and `weights`.

    `weights` may be empty. `scale` is passed to `rescale_gradient`.
    """
    max_gradient, max_hessian = 0, 0
    parameter32, scale32 = np.float32(loss_parameter), np.float32(scale)
    for index in iter_thread_items(span):
        row = np.uint64(index)
        gradient, hessian = compute_row_gradient(margins[row], labels[row], parameter32)
        gradient, hessian = rescale_gradient(gradient, hessian, margins[row] - labels[row], scale32)
        gradient, hessian = apply_weight(gradient, hessian, weights, row)
        pairs[row] = pack_gradient_pair(gradient, hessian)
        max_gradient = max(max_gradient, get_magnitude_bits(gradient))
        max_hessian = max(max_hessian, get_magnitude_bits(hessian))
    record_max_exponents(exponent_histogram, max_gradient, max_hessian)


@kernel
def write_softmax_gradients(
    span: WorkRange,
    margins: Array,
    labels: Array,
    weights: Array,
    pairs: Array,
    exponent_histogram: Array,
) -> None:
    """Write int64 (classes, rows) `pairs` from float32 (classes, rows) `margins`.

    `labels` and `weights` are float32 (rows,). `exponent_histogram` has one histogram per class.
    The last class's pairs store each row's softmax scale until that class is processed.
    """
    class_count = len(margins)
    scales = pairs[class_count - 1]
    for index in iter_thread_items(span):
        max_margin, max_probability = compute_softmax_scale(margins, np.uint64(index))
        scales[np.uint64(index)] = pack_gradient_pair(max_margin, max_probability)
    for output in range(class_count):
        max_gradient, max_hessian = 0, 0
        class_margins, class_pairs = margins[output], pairs[output]
        for index in iter_thread_items(span):
            row = np.uint64(index)
            scale = scales[row]
            probability = compute_class_probability(
                class_margins[row], bits_to_float(scale), bits_to_float(scale >> 32)
            )
            gradient, hessian = softmax_gradient(
                probability, labels[row] == np.float32(output), class_count
            )
            gradient, hessian = apply_weight(gradient, hessian, weights, row)
            class_pairs[row] = pack_gradient_pair(gradient, hessian)
            max_gradient = max(max_gradient, get_magnitude_bits(gradient))
            max_hessian = max(max_hessian, get_magnitude_bits(hessian))
        record_max_exponents(exponent_histogram[output], max_gradient, max_hessian)
