"""Link functions, which map predictions to additive margins, and their inverses."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tallyboost.devices.math import exp_clamped, exp_negative, sigmoid
from tallyboost.devices.primitives import (
    Array,
    Function,
    Kernel,
    Scalar,
    WorkRange,
    iter_thread_items,
    kernel,
)

MAX_LINK_VALUE = float(np.finfo(np.float32).max)


def identity(margin: Scalar) -> Scalar:
    return margin


def logit(probability: float) -> float:
    """Return the log odds of `probability`, clamped to be finite."""
    probability = min(max(probability, 1e-12), 1 - 1e-12)
    return math.log(probability / (1 - probability))


def clamped_log(mean: float) -> float:
    """Return the logarithm of `mean`, clamped to be finite."""
    return math.log(max(mean, 1e-30))


def get_uniform_margin(probability: float) -> float:
    """Return 0: any `probability` common to all classes implies a uniform distribution."""
    return 0.0


def compute_softmax_scale(margins: Array, row: Scalar) -> tuple[Scalar, Scalar]:
    """Return the maximum of (classes, rows) `margins` in `row`, and its class's probability."""
    max_margin, total = margins[0, row], np.float32(0)
    for output in range(1, len(margins)):
        max_margin = max(max_margin, margins[output, row])
    for output in range(len(margins)):
        total += exp_negative(max_margin - margins[output, row])
    return max_margin, np.float32(1) / total


def compute_class_probability(
    margin: Scalar, max_margin: Scalar, max_probability: Scalar
) -> Scalar:
    """Return the softmax probability of `margin`, from the result of `compute_softmax_scale`."""
    return exp_negative(max_margin - margin) * max_probability


inverse_link: Function = identity  # replaced by `Kernel.specialize`


@kernel
def apply_inverse_link(span: WorkRange, margins: Array) -> None:
    """Apply `inverse_link` to float32 (1, rows) `margins` in place."""
    for row in iter_thread_items(span):
        margins[0, np.uint64(row)] = inverse_link(margins[0, np.uint64(row)])


@kernel
def apply_softmax(span: WorkRange, margins: Array) -> None:
    """Replace float32 (classes, rows) `margins` with class probabilities."""
    for row in iter_thread_items(span):
        max_margin, max_probability = compute_softmax_scale(margins, row)
        for output in range(len(margins)):
            margins[output, row] = compute_class_probability(
                margins[output, row], max_margin, max_probability
            )


@dataclass(frozen=True)
class LinkFunction:
    """A link function, `to_margin`, with its inverse and the range of its predictions."""

    description: str  # of the predictions, for error messages
    to_value: Function  # the inverse link, for a single output
    to_margin: Callable[[float], float]
    low: float = -MAX_LINK_VALUE  # predictions are in the open interval (low, high)
    high: float = MAX_LINK_VALUE

    @property
    def inverse_kernel(self) -> Kernel:
        """The kernel that converts (outputs, rows) margins to predictions in place."""
        if self == SOFTMAX_LINK:
            return apply_softmax
        return apply_inverse_link.specialize(inverse_link=self.to_value)


IDENTITY_LINK = LinkFunction("numbers", identity, identity)
LOGIT_LINK = LinkFunction("probabilities", sigmoid, logit, 0, 1)
LOG_LINK = LinkFunction("positive means", exp_clamped, clamped_log, 0)
SOFTMAX_LINK = LinkFunction("class probabilities", identity, get_uniform_margin, 0, 1)
