"""Computes each tree's gradients, samples its rows, and quantizes them on a cluster-wide scale.

Narrow integers are faster to accumulate and to transfer, but would round to zero the gradients that
are far smaller than the largest. So the bit width is selected for each tree, from `exponents`:
an int64 histogram of float32 exponents, whose layout `objectives.gradient_kernels` defines.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from tallyboost.collective.communicator import Communicator
from tallyboost.devices.base import Device
from tallyboost.devices.math import bits_to_float, hash_uint32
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
    sync_warp,
    warp_broadcast_last,
    warp_kernel,
    warp_prefix_sum,
    warp_reduce_max,
    warp_reduce_sum,
)
from tallyboost.engine.store.page_set import ROW_BUFFERS, PageSet
from tallyboost.engine.store.streaming import BufferAccess, PageView
from tallyboost.engine.trees.node_table import (
    BIT_WIDTH,
    GRADIENT_STEP,
    HAS_OVERFLOW,
    HESSIAN_STEP,
    TREE_NUMBER,
    NodeTable,
    get_unsampled_node,
)
from tallyboost.engine.trees.position_bias import PositionBias
from tallyboost.engine.trees.row_sampling import (
    NORM_BIN_COUNT,
    SamplingParams,
    count_gradient_norms,
    find_sampling_threshold,
    reset_max_exponents,
    subsample_rows,
)
from tallyboost.objectives.base import Objective
from tallyboost.objectives.gradient_kernels import (
    EXPONENT_HISTOGRAM_SHAPE,
    MAX_EXPONENT_ROW,
    SAMPLED_EXPONENT_ROW,
    get_magnitude_bits,
)
from tallyboost.params.definitions import Params

QUANTIZATION_WIDTHS = (16, 22, 30)  # bits, including the sign
EXPONENT_SAMPLE_ROWS = 8192
MEDIAN_BITS = 5  # significant bits that the median value must retain
INVERSE_UNDERFLOW_FRACTION = 32  # at most one value in this many may be smaller than a step
MIN_STEP_EXPONENT = 40  # so that the reciprocal of a step fits in float32


def select_exponent_sample(row_hashes: Array, total_row_count: int) -> Array:
    """Select by `row_hashes` a page's part of a fixed-size sample of `total_row_count` rows."""
    max_hash = min((EXPONENT_SAMPLE_ROWS << 32) // total_row_count, 2**32 - 1)
    return np.flatnonzero(row_hashes <= max_hash)


@kernel
def count_exponents(span: WorkRange, sample: Array, pairs: Array, exponents: Array) -> None:
    """Count in `exponents` the nonzero values of the rows `sample` of `pairs`, int64 (rows,), each
    a packed float32 gradient and hessian. An item is an element of `sample`."""
    for index in iter_thread_items(span):
        for component in range(2):
            magnitude = get_magnitude_bits(bits_to_float(pairs[sample[index]] >> 32 * component))
            if magnitude:
                atomic_add(exponents, SAMPLED_EXPONENT_ROW + component, magnitude >> 23, 1)


def compute_exponent_range(exponents: Array, component: int) -> tuple[int, int]:
    """Return the maximum exponent of `component` (0 for gradients, 1 for hessians) and the bits
    required below it. Resets that component of `exponents`."""
    max_row, sample_row = MAX_EXPONENT_ROW + component, SAMPLED_EXPONENT_ROW + component
    max_exponent, total = 0, 0
    for exponent in range(get_lane_id(), 256, WARP_SIZE):
        max_exponent = exponent if exponents[max_row, exponent] else max_exponent
        total += exponents[sample_row, exponent]
    max_exponent, total = warp_reduce_max(max_exponent), warp_reduce_sum(total)
    required_bits, prefix = 0, 0
    for exponent in range(get_lane_id(), 256, WARP_SIZE):
        count = exponents[sample_row, exponent]
        cumulative = prefix + warp_prefix_sum(count)
        prefix = warp_broadcast_last(cumulative)
        if count and cumulative * INVERSE_UNDERFLOW_FRACTION > total:
            required_bits = max(required_bits, max_exponent - exponent + 1)
        if count and cumulative * 2 > total:
            required_bits = max(required_bits, max_exponent - exponent + MEDIAN_BITS)
        exponents[max_row, exponent], exponents[sample_row, exponent] = 0, 0
    return max_exponent, warp_reduce_max(required_bits)


def compute_step(max_exponent: int, bit_width: int) -> Scalar:
    """Return the step at which values up to `max_exponent` fit in `bit_width` bits. It is a power
    of two, so scaling by it is exact."""
    return bits_to_float((max(max_exponent, MIN_STEP_EXPONENT) + 2 - bit_width) << 23)


@warp_kernel
def select_quantization(
    span: WorkRange, exponents: Array, narrow: int, medium: int, wide: int, quantization: Array
) -> None:
    """Consume `exponents` and write the next tree's `quantization`, float64 (5,), with the least
    sufficient of the bit widths `narrow`, `medium` and `wide`. Launched with one item."""
    for _ in iter_warp_items(span):
        gradient_exponent, gradient_bits = compute_exponent_range(exponents, 0)
        hessian_exponent, hessian_bits = compute_exponent_range(exponents, 1)
        sync_warp()
        if get_lane_id() == 0:
            required = max(gradient_bits, hessian_bits) + 1
            bit_width = narrow if required <= narrow else medium if required <= medium else wide
            quantization[GRADIENT_STEP] = compute_step(gradient_exponent, bit_width)
            quantization[HESSIAN_STEP] = compute_step(hessian_exponent, bit_width)
            quantization[BIT_WIDTH] = bit_width
            quantization[TREE_NUMBER] += 1
            quantization[HAS_OVERFLOW] = max(gradient_exponent, hessian_exponent) == 255


def round_stochastically(value: Scalar, noise: Scalar) -> Scalar:
    """Round the float32 `value` to int32 without bias, using the 16 random bits in `noise`."""
    floor = np.int32(np.int32(value) - (np.float32(np.int32(value)) > value))
    uniform = (np.float32(np.int32(noise)) + np.float32(0.5)) * np.float32(1 / 65536)
    return np.int32(floor + (uniform < value - np.float32(floor)))


@kernel
def quantize_gradients(
    span: WorkRange,
    row_hashes: Array,
    quantization: Array,
    unsampled_node: int,
    pairs: Array,
    row_node_ids: Array,
) -> None:
    """Convert `pairs`, int64 (rows,), in place from two float32 to two int32 values, with rounding
    noise from `row_hashes`, uint32 (rows,).

    Sets `row_node_ids` to the root, or to `unsampled_node` where both values are zero.
    """
    gradient_scale = np.float32(1 / quantization[GRADIENT_STEP])
    hessian_scale = np.float32(1 / quantization[HESSIAN_STEP])
    salt = hash_uint32(np.int64(quantization[TREE_NUMBER]))
    for index in iter_thread_items(span):
        row = np.uint64(index)
        row_node_ids[row] = 0 if pairs[row] & 0x7FFFFFFF7FFFFFFF else unsampled_node
        noise, pair = hash_uint32(row_hashes[row] + salt), pairs[row]
        low_noise, high_noise = noise & np.uint32(0xFFFF), noise >> np.uint32(16)
        gradient = round_stochastically(bits_to_float(pair) * gradient_scale, low_noise)
        hessian = round_stochastically(bits_to_float(pair >> 32) * hessian_scale, high_noise)
        pairs[row] = (np.int64(hessian) << 32) | np.int64(np.uint32(gradient))


class GradientQuantizer:
    """Fills the gradient pairs (outputs, rows) of `page_set` from `objective`, scaled by
    `weight_scale`, and assigns the sampled rows to the root of `table`."""

    def __init__(
        self,
        device: Device,
        communicator: Communicator,
        params: Params,
        objective: Objective,
        weight_scale: float,
        page_set: PageSet,
        total_row_count: int,
        table: NodeTable,
        position_bias: PositionBias | None,
    ) -> None:
        xp, self._device, self._communicator, self._table = device.xp, device, communicator, table
        self._objective, self._weight_scale, self._page_set = objective, weight_scale, page_set
        self.position_bias, self.round_index = position_bias, xp.zeros(1, np.int64)
        self._is_sampling = min(params.subsample, params.negative_sampling_rate) < 1
        self.has_unsampled_rows = self._is_sampling or params.min_child_samples > 1
        self._exponent_samples = {
            view.page: select_exponent_sample(view.arrays["row_hashes"], total_row_count)
            for view in page_set.streamer.iter_pages(page_set.pages, BufferAccess(("row_hashes",)))
        }
        uses_norms = params.sampling_method == "gradient_based" and params.subsample < 1
        self._exponents = xp.zeros((objective.output_count, *EXPONENT_HISTOGRAM_SHAPE), np.int64)
        self._norms = xp.zeros((objective.output_count, 1, NORM_BIN_COUNT * uses_norms), np.int64)
        threshold = xp.zeros(int(uses_norms), np.float32)
        self._sampling = SamplingParams(params.subsample, params.negative_sampling_rate, threshold)
        # A reference cycle would delay freeing the pages.
        bind = partial(GradientQuantizer._bind_page, weakref.proxy(self))
        access = BufferAccess((*ROW_BUFFERS, "position"), ("gradient_pairs",))
        self._compute_gradients = page_set.bind_views(bind, access)
        self._run_graph = device.create_graph_runner() if page_set.is_resident else lambda _, f: f()

    @property
    def is_capturable(self) -> bool:
        """Whether a round can be captured in a CUDA graph."""
        return self._objective.is_capturable and not self.position_bias

    def begin_round(self) -> None:
        """Compute the float32 gradients of all outputs."""
        if self._objective.is_capturable:
            self._run_graph("gradients", self._compute_gradients)
        else:
            self._compute_gradients()
        self._communicator.allreduce(self._norms if self._is_sampling else self._exponents)

    def begin_tree(self, output: int) -> None:
        """Sample the rows and quantize the gradients of `output`."""
        if self._is_sampling:
            self._run_graph(("sample", output), lambda: self._sample_rows(output))
            self._communicator.allreduce(self._exponents[output])
        self._run_graph(("quantize", output), lambda: self._quantize_pages(output))
        if self.position_bias:
            self.position_bias.update_values(self._table.quantization)

    def _bind_page(self, view: PageView) -> Callable[[], None]:
        device, run, rows = self._device, self._device.run_kernel, self._page_set.get_rows(view)
        pairs, sample = view.arrays["gradient_pairs"], self._exponent_samples[view.page]
        margins = rows.margin
        if self.position_bias:
            rows = replace(rows, margin=device.xp.empty_like(margins))
        fill_pairs = self._objective.bind_gradients(
            device, rows, self._weight_scale, self.round_index
        )

        def compute_gradients() -> None:
            if self.position_bias:
                self.position_bias.shift_margins(margins, view.arrays["position"], rows.margin)
            fill_pairs(pairs, self._exponents)
            for values, exponents, norms in zip(pairs, self._exponents, self._norms, strict=True):
                if not self._is_sampling:
                    run(count_exponents, len(sample), sample, values, exponents, cost=0)
                elif norms.size:
                    run(count_gradient_norms, len(sample), sample, values, norms, cost=0)

        return compute_gradients

    def _sample_rows(self, output: int) -> None:
        run, exponents, sampling = self._device.run_kernel, self._exponents[output], self._sampling
        run(reset_max_exponents, exponents.shape[1], exponents)
        if sampling.threshold.size:
            norms = self._norms[output]
            run(find_sampling_threshold, 1, norms, sampling.subsample, sampling.threshold)

        def sample_page(view: PageView) -> None:
            pairs, sample = view.arrays["gradient_pairs"][output], self._exponent_samples[view.page]
            inputs = view.arrays["row_hashes"], view.arrays["label"], self._table.quantization
            run(subsample_rows, len(pairs), sampling, *inputs, pairs, exponents, cost=2)
            run(count_exponents, len(sample), sample, pairs, exponents, cost=0)

        access = BufferAccess(
            ("row_hashes", "label", "gradient_pairs"),
            ("gradient_pairs",),
            {"gradient_pairs": [output]},
        )
        self._page_set.streamer.for_each_page(self._page_set.pages, access, sample_page)

    def _quantize_pages(self, output: int) -> None:
        run, quantization = self._device.run_kernel, self._table.quantization
        run(select_quantization, 1, self._exponents[output], *QUANTIZATION_WIDTHS, quantization)
        node = get_unsampled_node(self._table.packed_splits) if self.has_unsampled_rows else 0

        def quantize_page(view: PageView) -> None:
            pairs, row_hashes = view.arrays["gradient_pairs"][output], view.arrays["row_hashes"]
            row_node_ids = view.arrays["row_node_ids"]
            run(quantize_gradients, len(pairs), row_hashes, quantization, node, pairs, row_node_ids)
            if self.position_bias:
                self.position_bias.add_gradients(pairs, view.arrays["position"])

        reads = "row_hashes", "position", "gradient_pairs"
        access = BufferAccess(
            reads, ("gradient_pairs", "row_node_ids"), {"gradient_pairs": [output]}
        )
        self._page_set.streamer.for_each_page(self._page_set.pages, access, quantize_page)
