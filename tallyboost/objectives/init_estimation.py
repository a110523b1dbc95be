"""Global label statistics and intercepts, from which base margins and scales are derived.

Functions that take a `reducer` are collective: every worker calls them with its local `pages`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tallyboost.collective.quantiles import compute_weighted_quantiles
from tallyboost.collective.reductions import (
    ExactSums,
    Reducer,
    add_exact,
    create_accumulator,
    get_weight_scale,
    quantize_weight,
    reduce_accumulator,
)
from tallyboost.devices import Device
from tallyboost.devices.primitives import (
    Array,
    Function,
    WorkRange,
    atomic_add,
    get_accumulator_index,
    iter_thread_items,
    kernel,
)
from tallyboost.objectives.pointwise import squared_gradient
from tallyboost.objectives.rows import DatasetTotals, RowPages

MIN_CLASS_FRACTION = 1e-12  # the prior of a class with no weight
MAX_INTERCEPT_ITERATIONS = 60
MAX_INTERCEPT_STEP = 3.0  # in log odds or log means, where the hessian can vanish
INTERCEPT_TOLERANCE = 1e-6

compute_row_gradient: Function = squared_gradient  # replaced by `Kernel.specialize`


@kernel
def sum_class_weights(
    span: WorkRange, labels: Array, weights: Array, scale: float, accumulator: Array
) -> None:
    """Add float32 (rows,) `weights` times `scale` to int64 (copies, classes) `accumulator`.

    Float32 (rows,) `labels` index its columns.
    """
    accumulator_index = get_accumulator_index(span) % len(accumulator)
    for row in iter_thread_items(span):
        if 0 <= labels[row] < accumulator.shape[1]:
            atomic_add(
                accumulator,
                accumulator_index,
                int(labels[row]),
                quantize_weight(weights, row, scale),
            )


def compute_centered_log_priors(
    device: Device, reducer: Reducer, pages: RowPages, totals: DatasetTotals, class_count: int
) -> list[float]:
    """Compute the log of each of `class_count` classes' weight fraction, centered on 0."""
    scale = get_weight_scale(totals.weight)
    accumulator = create_accumulator(device, class_count)
    for rows in pages:
        device.run_kernel(sum_class_weights, len(rows), rows.label, rows.weight, scale, accumulator)
    weights = device.to_host(reduce_accumulator(reducer, accumulator)).tolist()
    log_priors = [
        math.log(max(weight / scale / totals.weight, MIN_CLASS_FRACTION)) for weight in weights
    ]
    center = math.fsum(log_priors) / class_count
    return [value - center for value in log_priors]


def compute_label_quantile(
    device: Device,
    reducer: Reducer,
    pages: RowPages,
    totals: DatasetTotals,
    alpha: float,
    of_residuals: bool = False,
) -> float:
    """Compute the weighted `alpha` quantile of the labels, or if `of_residuals` label - margin."""
    group_ids = device.xp.empty(0, np.uint8)

    def iter_labels() -> Iterator[tuple[Array, Array, Array]]:
        for rows in pages:
            values = rows.label - rows.margin[0] if of_residuals else rows.label
            yield values, rows.weight, group_ids

    return float(
        compute_weighted_quantiles(device, reducer, iter_labels, 1, alpha, totals.weight)[0]
    )


def compute_label_mad(
    device: Device, reducer: Reducer, pages: RowPages, totals: DatasetTotals
) -> float:
    """Compute the median absolute deviation in `pages`, excluding labels equal to the median."""
    median = compute_label_quantile(device, reducer, pages, totals, 0.5)
    return compute_median_distance(device, reducer, pages, totals, median)


def compute_median_distance(
    device: Device, reducer: Reducer, pages: RowPages, totals: DatasetTotals, origin: float
) -> float:
    """Compute the weighted median of the labels' non-zero distances from `origin`, or else 0."""
    center = np.float32(origin)

    def iter_distances() -> Iterator[tuple[Array, Array, Array]]:
        for rows in pages:
            yield abs(rows.label - center), rows.weight, (rows.label == center).view(np.uint8)

    median = float(
        compute_weighted_quantiles(device, reducer, iter_distances, 1, 0.5, totals.weight)[0]
    )
    return 0.0 if math.isnan(median) else median


def compute_median_weight(
    device: Device, reducer: Reducer, pages: RowPages, totals: DatasetTotals
) -> float:
    """Compute the median positive weight in `pages`. Unlike a mean, it is robust to outliers."""
    if not totals.weighted_row_count:
        return 1.0
    ones = device.xp.empty(0, np.float32)

    def iter_weights() -> Iterator[tuple[Array, Array, Array]]:
        return ((rows.weight, ones, (rows.weight == 0).view(np.uint8)) for rows in pages)

    return float(
        compute_weighted_quantiles(
            device, reducer, iter_weights, 1, 0.5, totals.weighted_row_count
        )[0]
    )


@kernel
def add_intercept_gradients(
    span: WorkRange,
    offsets: Array,
    labels: Array,
    weights: Array,
    intercept: float,
    loss_parameter: float,
    limbs: Array,
) -> None:
    """Add the weighted gradients and hessians at `offsets + intercept` to slots 0 and 1.

    `offsets`, `labels` and `weights` are float32 (rows,). `limbs` belongs to an `ExactSums`.
    """
    for row in iter_thread_items(span):
        weight = weights[row] if weights.size else np.float32(1)
        if weight:
            margin = offsets[row] + np.float32(intercept)
            gradient, hessian = compute_row_gradient(
                margin, labels[row], np.float32(loss_parameter)
            )
            add_exact(limbs, get_accumulator_index(span), 0, gradient * weight)
            add_exact(limbs, get_accumulator_index(span), 1, hessian * weight)


def compute_mean_margin(
    device: Device, reducer: Reducer, pages: RowPages, total_weight: float
) -> float:
    """Compute the weighted mean of the first output's margins in `pages`, of `total_weight`."""
    sums = ExactSums(device, 1)
    for rows in pages:
        sums.add(0, len(rows), rows.margin[0], rows.weight)
    return sums.allreduce_async(reducer)()[0] / total_weight


def fit_intercept(
    device: Device,
    reducer: Reducer,
    pages: RowPages,
    gradient: Function,
    loss_parameter: float,
    initial: float,
) -> float:
    """Fit the constant that, added to the offsets in the margins of `pages`, minimizes a loss.

    Uses Newton's method from `initial`, and bisects if a step leaves the root's bracket. `gradient`
    and `loss_parameter` define the loss, which must be smooth.
    """
    sums = ExactSums(device, 2)
    specialized = add_intercept_gradients.specialize(compute_row_gradient=gradient)
    low, high, intercept = -math.inf, math.inf, initial
    for _ in range(MAX_INTERCEPT_ITERATIONS):
        for rows in pages:
            inputs = rows.margin[0], rows.label, rows.weight, intercept, loss_parameter
            device.run_kernel(specialized, len(rows), *inputs, sums.limbs, cost=8)
        gradient_sum, hessian_sum = sums.allreduce_async(reducer)()
        step = -gradient_sum / hessian_sum if 0 < hessian_sum < math.inf else 0.0
        if abs(step) < INTERCEPT_TOLERANCE * max(abs(intercept), 1):
            break
        low, high = (intercept, high) if gradient_sum < 0 else (low, intercept)
        intercept += min(max(step, -MAX_INTERCEPT_STEP), MAX_INTERCEPT_STEP)
        if not low < intercept < high:
            intercept = (low + high) / 2
    return intercept
