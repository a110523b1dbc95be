"""Scalar formulas of the pointwise losses, compiled into kernels for both devices.

Each `*_loss` or `*_error` function returns one row's float64 metric term, from its `prediction` or
`margin` and its `label`. Each `*_gradient` function returns the float32 derivative with respect to
`margin` and a positive hessian. The last argument is the loss's parameter, if it has one.
"""

from __future__ import annotations

import math

import numpy as np

from tallyboost.devices.math import MAX_EXP_ARGUMENT, exp_clamped, exp_negative, sigmoid
from tallyboost.devices.primitives import Array, Scalar

MIN_ROW_HESSIAN = 1e-16
MAX_HUBER_HESSIAN = 1024.0
MAX_GRADIENT_TERM = 1e30  # leaves float32 headroom for a row weight

GradientPair = tuple[Scalar, Scalar]  # float32 gradient and hessian


def squared_loss(prediction: Scalar, label: Scalar, parameter: Scalar) -> Scalar:
    return (prediction - label) ** 2


def squared_gradient(margin: Scalar, label: Scalar, parameter: Scalar) -> GradientPair:
    return margin - label, np.float32(1)


def absolute_loss(prediction: Scalar, label: Scalar, parameter: Scalar) -> Scalar:
    return abs(prediction - label)


def absolute_gradient(margin: Scalar, label: Scalar, parameter: Scalar) -> GradientPair:
    return np.float32(margin > label) - np.float32(margin < label), np.float32(1)


def quantile_loss(prediction: Scalar, label: Scalar, alpha: Scalar) -> Scalar:
    return max(alpha * (label - prediction), (1 - alpha) * (prediction - label))


def quantile_gradient(margin: Scalar, label: Scalar, alpha: Scalar) -> GradientPair:
    is_above, is_below = np.float32(margin > label), np.float32(margin < label)
    return is_above * (np.float32(1) - alpha) - is_below * alpha, np.float32(1)


def smooth_sign_gradient(
    gradient: Scalar, hessian: Scalar, residual: Scalar, width: Scalar
) -> GradientPair:
    """Shrink a sign `gradient` whose `residual` is within about `width` of 0.

    Otherwise no split separates converged rows from distant rows with the same sign, and their
    leaf's quantile remains at the converged rows' residual.
    """
    return gradient * (np.float32(1) - width / (abs(residual) + width)), hessian


def compute_huber_scale(residual: Scalar, slope: Scalar) -> Scalar:
    """Return sqrt(1 + (`residual` / `slope`)**2) in float64."""
    ratio = np.float64(residual) / slope
    return math.sqrt(1 + ratio * ratio)


def huber_loss(prediction: Scalar, label: Scalar, slope: Scalar) -> Scalar:
    return (prediction - label) ** 2 / (compute_huber_scale(prediction - label, slope) + 1)


def huber_gradient(margin: Scalar, label: Scalar, slope: Scalar) -> GradientPair:
    """Use a majorizing hessian: the exact one decays as the residual cubed, so steps diverge."""
    weight = np.float32(1 / compute_huber_scale(margin - label, slope))
    return (margin - label) * weight, weight


def rescale_huber_gradient(
    gradient: Scalar, hessian: Scalar, residual: Scalar, scale: Scalar
) -> GradientPair:
    """Multiply by `scale`, and cap `hessian` so that one exact fit cannot dominate a leaf."""
    return gradient * scale, min(hessian * scale, np.float32(MAX_HUBER_HESSIAN))


def logistic_loss(margin: Scalar, label: Scalar, parameter: Scalar) -> Scalar:
    return max(margin, 0.0) - margin * label + math.log1p(math.exp(-abs(margin)))


def logistic_gradient(margin: Scalar, label: Scalar, parameter: Scalar) -> GradientPair:
    odds = exp_negative(abs(margin))
    hessian = odds / ((np.float32(1) + odds) * (np.float32(1) + odds))
    return sigmoid(margin) - label, max(hessian, np.float32(MIN_ROW_HESSIAN))


def apply_positive_weight(label: Scalar, positive_weight: Scalar) -> tuple[Scalar, Scalar]:
    """Return the label and row weight equivalent to weighting `label` by `positive_weight`."""
    weight = (np.float32(1) - label) + positive_weight * label
    return positive_weight * label / weight, weight


def weighted_logistic_gradient(
    margin: Scalar, label: Scalar, positive_weight: Scalar
) -> GradientPair:
    soft_label, weight = apply_positive_weight(label, positive_weight)
    gradient, hessian = logistic_gradient(margin, soft_label, positive_weight)
    return gradient * weight, hessian * weight


def exp_clamped_float64(exponent: Scalar) -> Scalar:
    return math.exp(min(exponent, MAX_EXP_ARGUMENT))


def tweedie_loss(margin: Scalar, label: Scalar, power: Scalar) -> Scalar:
    expected = exp_clamped_float64((2 - power) * margin)
    observed = label * exp_clamped_float64((1 - power) * margin)
    return expected / (2 - power) - observed / (1 - power)


def tweedie_gradient(margin: Scalar, label: Scalar, power: Scalar) -> GradientPair:
    """For `power` from 1 to 2, with the hessian approximation of XGBoost 3.5.

    It is exact where the mean equals the label. Elsewhere it bounds steps to ±3, whereas steps with
    the exact hessian are unbounded.
    """
    limit = np.float32(MAX_GRADIENT_TERM)
    expected = min(exp_clamped((np.float32(2) - power) * margin), limit)
    observed = min(label * exp_clamped((np.float32(1) - power) * margin), limit)
    return expected - observed, expected + (observed - expected) * (power * np.float32(1 / 3))


def poisson_loss(margin: Scalar, label: Scalar, parameter: Scalar) -> Scalar:
    return exp_clamped_float64(margin) - label * margin + math.lgamma(label + 1)


def poisson_gradient(margin: Scalar, label: Scalar, parameter: Scalar) -> GradientPair:
    return tweedie_gradient(margin, label, np.float32(1))


def gamma_loss(margin: Scalar, label: Scalar, parameter: Scalar) -> Scalar:
    return label * exp_clamped_float64(-margin) + margin


def gamma_deviance(margin: Scalar, label: Scalar, parameter: Scalar) -> Scalar:
    return 2 * (gamma_loss(margin, label, parameter) - math.log(label) - 1)


def gamma_gradient(margin: Scalar, label: Scalar, parameter: Scalar) -> GradientPair:
    return tweedie_gradient(margin, label, np.float32(2))


def hinge_loss(margin: Scalar, label: Scalar, parameter: Scalar) -> Scalar:
    return max(1 - (2 * label - 1) * margin, 0.0)


def hinge_gradient(margin: Scalar, label: Scalar, parameter: Scalar) -> GradientPair:
    sign = label + label - np.float32(1)
    return -sign if sign * margin < 1 else np.float32(0), np.float32(1)


def binary_error(margin: Scalar, label: Scalar, threshold: Scalar) -> Scalar:
    return 1 - label if margin > threshold else label


def get_prediction(prediction: Scalar, label: Scalar, parameter: Scalar) -> Scalar:
    return prediction


def argmax_class(margins: Array, row: int) -> int:
    """Return the first class with the maximum of (classes, rows) `margins` in `row`."""
    best = 0
    for output in range(1, len(margins)):
        best = output if margins[output, row] > margins[best, row] else best
    return best


def softmax_loss(margins: Array, row: int, label: Scalar, parameter: Scalar) -> Scalar:
    max_margin = np.float64(margins[argmax_class(margins, row), row])
    total, label_margin = 0.0, -math.inf
    for output in range(len(margins)):
        total += math.exp(margins[output, row] - max_margin)
        label_margin = margins[output, row] - max_margin if output == label else label_margin
    return math.log(total) - label_margin


def softmax_gradient(probability: Scalar, is_label: Scalar, class_count: int) -> GradientPair:
    """The hessian's factor corrects for only `class_count` - 1 margins being independent."""
    factor = np.float32(class_count) / np.float32(class_count - 1)
    hessian = factor * probability * (np.float32(1) - probability)
    return probability - np.float32(is_label), max(hessian, np.float32(MIN_ROW_HESSIAN))


def multiclass_error(margins: Array, row: int, label: Scalar, parameter: Scalar) -> Scalar:
    return 0.0 if argmax_class(margins, row) == label else 1.0
