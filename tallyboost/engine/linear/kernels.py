"""Kernels of local SGD, of the full gradient, and of the update of the shared weights.

A warp processes one minibatch at a time. Its *local model* is a private copy of the first weights:
those of the dense features, the intercept and the frequent sparse features. The weights of the
other, *rare* features are read from the shared model, and their gradients are accumulated. A warp
outputs only fixed-point integers, whose sums do not depend on order.

A row mixes private and rare entries, which defeats a CPU's branch prediction. A CPU therefore runs
both paths for every entry, and multiplies by 0 or writes to a padding column. A GPU branches.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tallyboost.devices.math import bits_to_float
from tallyboost.devices.primitives import (
    WARP_SIZE,
    Array,
    Function,
    Scalar,
    WorkRange,
    atomic_add,
    get_accumulator_index,
    get_lane_id,
    iter_thread_items,
    iter_warp_items,
    kernel,
    prefetch,
    sync_warp,
    warp_kernel,
    warp_reduce_sum,
)
from tallyboost.objectives.link import compute_class_probability, compute_softmax_scale
from tallyboost.objectives.pointwise import squared_gradient
from tallyboost.predictor.linear import compute_partial_dot, get_entry_range

PADDING_COLUMNS = 32  # after a local model: one for a margin, and 16 for discarded writes
MAX_FIXED_POINT = 2.0**52
PREFETCH_ROWS = 4
CPU_REDUCTION_COLUMNS = 1024  # per work item of `reduce_accumulators`
u: Function = np.uint64

# Set by `Kernel.specialize`.
IS_MULTICLASS = IS_SOUND = False
compute_loss_gradient: Function = squared_gradient

# `dense`, the row's offset in it, `dense_count`, `entries`, and the row's range of entries.
Row = tuple[Array, Scalar, int, Array, Scalar, Scalar]
Normalizer = tuple[Scalar, Scalar]  # the result of `compute_softmax_scale`


class PageRows(NamedTuple):
    """The training rows of one page. An array that the data lacks is empty."""

    dense: Array  # float32 (rows * dense_count,)
    ends: Array  # int64 (rows,): the end of each row's sparse entries
    entries: Array  # int32 (2 * entries,): pairs of a weight index and float32 bits
    offsets: Array  # float32 (rows,): added to the margins
    labels: Array  # float32 (rows,)
    weights: Array  # float32 (rows,)
    norms: Array  # float32 (rows,): squared
    margins: Array  # float32 (outputs, rows): at the start of the epoch
    row_indices: Array  # int32 (minibatches * batch_size,), padded with -1
    dense_count: int  # also the index of the intercept
    weight_scale: float  # 1 / the mean row weight


class Workspace(NamedTuple):
    """The buffers that warps write."""

    models: Array  # float32 (warps, outputs * (1 + probes), private_count + PADDING_COLUMNS)
    accumulator: Array  # int64 (accumulator_rows, outputs * weight_count + PADDING_COLUMNS)
    unit: float  # the fixed-point representation of 1


class SgdStep(NamedTuple):
    """The inputs of local SGD that all pages of a step share."""

    shared_weights: Array  # float32 (outputs, weight_count)
    mean_gradient: Array  # float32 (outputs, private_count + PADDING_COLUMNS), or empty
    probes: Array  # float32 (probes, private_count); empty unless IS_SOUND
    permutation: Array  # integer (batch_size,): the order of each minibatch's rows
    learning_rate: float
    decay: float  # the factor that L2 applies to the weights after each row
    max_hessian: float


class UpdateParams(NamedTuple):
    """The scalars of `update_weights`. The penalties are those of one step."""

    intercept_index: int
    delta_scale: float  # of the summed deltas of the private weights
    learning_rate: float  # the effective rate of the private weights
    newton_step_size: float
    damping: float
    unit: float
    l1: float
    l2: float


def truncate_to_int64(value: Scalar) -> Scalar:
    """Round `value` towards 0. A diverged model yields 0, and is later rejected for its loss."""
    return np.int64(value) if abs(value) < MAX_FIXED_POINT else 0


def compute_row_margin(
    row: Row, model: Array, output: Scalar, scale: Scalar, shared: Array
) -> Scalar:
    """Return the margin of `row` under `scale * model[output]` and the rare weights of `shared`.

    An `output` beyond `len(shared)` is a SymSGD probe, which has no rare weights.
    """
    dense, start, width, entries, low, high = row
    private_count = model.shape[1] - PADDING_COLUMNS
    private_sum, rare_sum = compute_partial_dot(dense, start, width, model, output), np.float32(0)
    for entry in range(low + get_lane_id(), high, WARP_SIZE):
        column, value = entries[u(2 * entry)], bits_to_float(entries[u(2 * entry + 1)])
        is_private = np.float32(column < private_count)
        if WARP_SIZE == 1 or is_private:
            private_sum += value * is_private * model[u(output), u(min(column, private_count - 1))]
        if output < len(shared) and (WARP_SIZE == 1 or not is_private):
            rare_sum += (value - value * is_private) * shared[u(output), u(column)]
    total = private_sum * scale + rare_sum
    return warp_reduce_sum(total + (model[output, width] if get_lane_id() == 0 else np.float32(0)))


def subtract_scaled_row(
    row: Row, model: Array, output: Scalar, factor: Scalar, scale: Scalar
) -> None:
    """Subtract `factor * row` from `model[output]`, whose slopes are stored divided by `scale`."""
    dense, start, width, entries, low, high = row
    scaled, private_count = factor / scale, model.shape[1] - PADDING_COLUMNS
    for column in range(get_lane_id(), width, WARP_SIZE):
        model[u(output), u(column)] -= scaled * dense[u(start + column)]
    for entry in range(low + get_lane_id(), high, WARP_SIZE):
        index, value = np.int64(entries[u(2 * entry)]), bits_to_float(entries[u(2 * entry + 1)])
        if WARP_SIZE == 1 or index < private_count:  # atomic, as a row may repeat an index
            target = min(index + (index >= private_count), private_count + 1 + (index & 15))
            atomic_add(model, u(output), u(target), -scaled * value)
    if get_lane_id() == 0:
        model[output, width] -= factor


def prefetch_row(page: PageRows, row: Scalar) -> None:
    """Prefetch the dense values and the sparse entries of `row` of `page`."""
    for column in range(0, page.dense_count + 15, 16):
        prefetch(page.dense, row * page.dense_count + column)
    low, high = get_entry_range(page.ends, row)
    for index in range(2 * low, 2 * high + 15, 16):
        prefetch(page.entries, index)


def accumulate_rare_gradients(
    row: Row, private_count: int, gradient: Scalar, accumulator: Array, slot: int, offset: int
) -> None:
    """Add `gradient` times each rare entry of `row` to `accumulator[slot, offset + index]`."""
    _, _, _, entries, low, high = row
    for entry in range(low + get_lane_id(), high, WARP_SIZE):
        index = entries[u(2 * entry)]
        if WARP_SIZE == 1 or index >= private_count:
            term = truncate_to_int64(gradient * bits_to_float(entries[u(2 * entry + 1)]))
            atomic_add(accumulator, u(slot), u(offset + index), term * (index >= private_count))


def compute_class_normalizer(margins: Array, column: Scalar) -> Normalizer:
    """Return the softmax normalizer of `margins[:, column]`; zeros unless IS_MULTICLASS."""
    zero = np.float32(0)
    return compute_softmax_scale(margins, column) if IS_MULTICLASS else (zero, zero)


def compute_output_gradient(
    margin: Scalar, label: Scalar, output: Scalar, normalizer: Normalizer
) -> tuple[Scalar, Scalar]:
    """Return the gradient and hessian of the loss at `label` by the `margin` of `output`."""
    if not IS_MULTICLASS:
        return compute_loss_gradient(margin, label, np.float32(0))
    probability = compute_class_probability(margin, normalizer[0], normalizer[1])
    return probability - np.float32(label == output), probability * (np.float32(1) - probability)


@warp_kernel
def run_local_sgd(span: WorkRange, page: PageRows, step: SgdStep, workspace: Workspace) -> None:
    """Run SGD on each minibatch of `page`, and accumulate the deltas of the local models.

    A work item is a local model. With IS_SOUND, the models are the output and deltas are omitted.

    With a `mean_gradient` (SVRG), a row steps by it plus the change in the row's gradient since
    `page.margins`. Its intercept is in the first padding column. The true local model is
    `scale * model - mean_scale * mean_gradient`, so a row costs only as much as its own entries.
    """
    dense, ends, entries, offsets, labels, weights, norms, margins, row_indices, width, _ = page
    shared, mean_gradient, probes, permutation, rate, decay, max_hessian = step
    models, accumulator, unit = workspace
    output_count, weight_count, batch_size = len(shared), shared.shape[1], len(permutation)
    private_count, zero, no_rare = models.shape[2] - PADDING_COLUMNS, np.float32(0), shared[:0]
    for warp in iter_warp_items(span):
        model, slot = models[warp], get_accumulator_index(span) % len(accumulator)
        for batch in range(warp, len(row_indices) // batch_size, len(models)):
            for output in range(len(model)):
                for column in range(get_lane_id(), private_count, WARP_SIZE):
                    if IS_SOUND and output >= output_count:
                        probe_index = (output - output_count) % len(probes)
                        model[output, column] = probes[probe_index, column]
                    else:
                        model[output, column] = shared[output, column]
            sync_warp()
            rows = row_indices[batch * batch_size : (batch + 1) * batch_size]
            scale, mean_scale, row_count = 1.0, 0.0, 0
            for position in range(batch_size):
                if WARP_SIZE == 1 and position + 2 * PREFETCH_ROWS < batch_size:
                    future_row = rows[u(permutation[u(position + 2 * PREFETCH_ROWS)])]
                    prefetch(ends, future_row)
                    prefetch(labels, future_row)
                    prefetch(norms, future_row)
                    prefetch(margins, future_row)
                    prefetch_row(page, max(rows[u(permutation[u(position + PREFETCH_ROWS)])], 0))
                    low, high = get_entry_range(ends, max(rows[u(permutation[u(position + 1)])], 0))
                    for entry in range(low, high):
                        prefetch(shared, entries[u(2 * entry)])
                        prefetch(accumulator, slot * accumulator.shape[1] + entries[u(2 * entry)])
                index = np.int64(rows[u(permutation[u(position)])])
                if index < 0:
                    continue
                low, high = get_entry_range(ends, index)
                row, label = (dense, index * width, width, entries, low, high), labels[u(index)]
                weight = page.weight_scale * weights[u(index)] if weights.size else 1.0
                # No row may overshoot its optimal margin, whatever its norm and weight.
                row_rate = np.float32(min(rate * weight, 1 / (max_hessian * norms[u(index)])))
                old_scale, new_scale = np.float32(scale), np.float32(scale * decay)
                for output in range(output_count):
                    margin = compute_row_margin(row, model, output, old_scale, shared)
                    if len(mean_gradient):
                        factor = np.float32(mean_scale)
                        margin -= compute_row_margin(row, mean_gradient, output, factor, no_rare)
                    offset = offsets[u(index)] if offsets.size else zero
                    model[output, private_count] = margin + offset
                sync_warp()
                normalizer = compute_class_normalizer(model[:output_count], private_count)
                old_normalizer = normalizer
                if len(mean_gradient):
                    old_normalizer = compute_class_normalizer(margins, index)
                for output in range(output_count):
                    gradient, hessian = compute_output_gradient(
                        model[output, private_count], label, output, normalizer
                    )
                    if len(mean_gradient):
                        gradient -= compute_output_gradient(
                            margins[output, u(index)], label, output, old_normalizer
                        )[0]
                        if get_lane_id() == 0:
                            model[output, width] -= rate * mean_gradient[output, private_count]
                    subtract_scaled_row(row, model, output, row_rate * gradient, new_scale)
                    fixed_point = row_rate * gradient * (unit / rate)
                    accumulate_rare_gradients(
                        row, private_count, fixed_point, accumulator, slot, output * weight_count
                    )
                    for probe in range(len(probes) if IS_SOUND else 0):
                        target = output_count + output * len(probes) + probe
                        dot = compute_row_margin(row, model, target, old_scale, no_rare)
                        subtract_scaled_row(row, model, target, row_rate * hessian * dot, new_scale)
                sync_warp()
                scale, mean_scale = scale * decay, mean_scale * decay + rate
                row_count += 1
            for output in range(len(model)):
                for column in range(get_lane_id(), private_count, WARP_SIZE):
                    final = model[output, column] * (1.0 if column == width else scale)
                    has_mean = output < len(mean_gradient)
                    final -= mean_scale * mean_gradient[output, column] if has_mean else 0
                    model[output, column] = final
                    if not IS_SOUND:
                        delta = (final - shared[output, column]) * (unit * row_count / batch_size)
                        flat_index = u(output * weight_count + column)
                        atomic_add(accumulator, u(slot), flat_index, truncate_to_int64(delta))


@warp_kernel
def accumulate_full_gradient(
    span: WorkRange, page: PageRows, batch_size: int, weight_count: int, workspace: Workspace
) -> None:
    """Accumulate the loss gradient at `page.margins`. Floats are summed only within a minibatch."""
    dense, ends, entries, _, labels, weights, _, margins, row_indices, width, weight_scale = page
    models, accumulator, unit = workspace
    private_count = models.shape[2] - PADDING_COLUMNS
    for warp in iter_warp_items(span):
        model, slot = models[warp], get_accumulator_index(span) % len(accumulator)
        for batch in range(warp, len(row_indices) // batch_size, len(models)):
            for output in range(len(model)):
                for column in range(get_lane_id(), private_count, WARP_SIZE):
                    model[output, column] = 0
            sync_warp()
            rows = row_indices[batch * batch_size : (batch + 1) * batch_size]
            for position in range(batch_size):
                if WARP_SIZE == 1 and position + PREFETCH_ROWS < batch_size:
                    prefetch_row(page, max(rows[u(position + PREFETCH_ROWS)], 0))
                    low, high = get_entry_range(ends, max(rows[u(position + 1)], 0))
                    for entry in range(low, high):
                        prefetch(accumulator, slot * accumulator.shape[1] + entries[u(2 * entry)])
                index = np.int64(rows[u(position)])
                if index < 0:
                    continue
                low, high = get_entry_range(ends, index)
                row, label = (dense, index * width, width, entries, low, high), labels[u(index)]
                weight = np.float32(weight_scale * weights[u(index)] if weights.size else 1.0)
                normalizer = compute_class_normalizer(margins, index)
                for output in range(len(model)):
                    margin, offset = margins[output, u(index)], output * weight_count
                    pair = compute_output_gradient(margin, label, output, normalizer)
                    gradient = weight * pair[0]
                    subtract_scaled_row(row, model, output, -gradient, np.float32(1))
                    accumulate_rare_gradients(
                        row, private_count, gradient * unit, accumulator, slot, offset
                    )
            sync_warp()
            for output in range(len(model)):
                for column in range(get_lane_id(), private_count, WARP_SIZE):
                    total = truncate_to_int64(model[output, column] * unit)
                    atomic_add(accumulator, u(slot), u(output * weight_count + column), total)
            sync_warp()


@kernel
def reduce_accumulators(span: WorkRange, accumulator: Array, totals: Array) -> None:
    """Sum the rows of `accumulator` into int64 (outputs * weight_count,) `totals`; clear them."""
    chunk_size = CPU_REDUCTION_COLUMNS if WARP_SIZE == 1 else 1
    for item in iter_thread_items(span):
        low, high = item * chunk_size, min((item + 1) * chunk_size, len(totals))
        for column in range(low, high):
            totals[u(column)] = 0
        for row in range(len(accumulator)):
            for column in range(low, high):
                totals[u(column)] += accumulator[row, u(column)]
                accumulator[row, u(column)] = 0


@kernel
def update_weights(
    span: WorkRange,
    totals: Array,
    curvatures: Array,
    full_gradient: Array,
    signs: Array,
    params: UpdateParams,
    shared: Array,
) -> None:
    """Apply one step's int64 `totals` to the float32 `shared`, both (outputs, weight_count).

    Private weights move by their scaled deltas. Rare weights take a damped Newton step with their
    float32 (rare_count,) `curvatures`. `full_gradient`, shaped like `shared`, is one step's part;
    if it is empty, L2 acts only as damping, like a prior when rows are seen once. With float32
    (outputs, private_count) `signs`, SGD has applied L1, and weights keep their sign or become 0.
    """
    intercept, delta_scale, learning_rate, newton_size, damping, unit, l1, l2 = params
    private_count = shared.shape[1] - len(curvatures)
    for column in iter_thread_items(span):
        rate = learning_rate
        if column >= private_count:
            rate = newton_size / (curvatures[column - private_count] + l2 + newton_size * damping)
        for output in range(len(shared)):
            weight, total = np.float64(shared[output, u(column)]), totals[output, u(column)] / unit
            threshold = 0.0 if column == intercept else rate * l1
            if column >= private_count:
                if len(full_gradient):
                    total = total + full_gradient[output, u(column)] + l2 * weight
                weight -= rate * total
            else:
                weight += delta_scale * total
                if len(signs) and column != intercept:
                    threshold = 0.0 if weight * signs[output, column] > 0 else abs(weight)
            shared[output, u(column)] = weight - min(max(weight, -threshold), threshold)
