"""LambdaMART gradients, for every ranking objective and both pair selection methods."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tallyboost.devices import Device
from tallyboost.devices.math import pack_gradient_pair
from tallyboost.devices.primitives import (
    WARP_SIZE,
    Array,
    Function,
    WorkRange,
    get_lane_id,
    iter_warp_items,
    sync_warp,
    warp_kernel,
)
from tallyboost.objectives.gradient_kernels import get_magnitude_bits, record_max_exponents
from tallyboost.objectives.lambdarank_pairs import (
    LABEL_ORDER,
    MAP_DELTA,
    NDCG_DELTA,
    WORK_GAIN,
    WORK_GRADIENT,
    WORK_HESSIAN,
    WORK_POTENTIAL,
    DeltaMetric,
    PairSampling,
    get_ndcg_normalizer,
    sum_sampled_pairs,
    sum_top_pairs,
)
from tallyboost.objectives.options import LossOptions
from tallyboost.objectives.query_groups import (
    MAX_QUERY_ROWS,
    DcgTables,
    SortedQueries,
    get_label_gain,
)
from tallyboost.objectives.rows import RowState

MIN_NORMALIZER = 1e-37  # keeps its reciprocal within float32

compute_normalizer: Function = get_ndcg_normalizer  # these two are replaced by `Kernel.specialize`
sum_pairs: Function = sum_top_pairs


class LambdaInputs(NamedTuple):
    """A page's labels and weights, and the objective's options."""

    labels: Array  # float32 (rows,)
    weights: Array  # float32 (rows,), or empty
    weight_scale: float
    hessian_factor: float
    pair_count: int


@warp_kernel
def write_lambda_gradients(
    span: WorkRange,
    inputs: LambdaInputs,
    queries: SortedQueries,
    tables: DcgTables,
    work: Array,
    sampling: PairSampling,
    pairs: Array,
    exponent_histogram: Array,
) -> None:
    """Write int64 (rows,) `pairs`, with one warp per query.

    `work` is a float32 (3 or 4, rows) scratch buffer in rank order.
    """
    labels, weights, weight_scale, hessian_factor, pair_count = inputs
    offsets, ends, scores, sorted_rows = queries
    gains, discounts, ideal_dcg = tables
    max_gradient, max_hessian = 0, 0
    for query in iter_warp_items(span):
        start, end = offsets[query], ends[query]
        for index in range(end + get_lane_id(), offsets[query + 1], WARP_SIZE):
            pairs[sorted_rows[index]] = 0
        if start == end:
            continue
        for index in range(start + get_lane_id(), end, WARP_SIZE):
            work[WORK_GAIN, index] = get_label_gain(labels[sorted_rows[index]], gains)
            work[WORK_GRADIENT, index], work[WORK_HESSIAN, index] = 0, 0
        sync_warp()
        query_gains, potentials = work[WORK_GAIN, start:end], work[WORK_POTENTIAL, start:end]
        divisor, norm = compute_normalizer(query_gains, potentials, ideal_dcg, query), 1.0
        if divisor > MIN_NORMALIZER:
            scale = np.float32(1 / divisor)
            norm = sum_pairs(scores[start:end], work, start, discounts, scale, pair_count, sampling)
        factor = np.float32(weight_scale * norm)
        for index in range(start + get_lane_id(), end, WARP_SIZE):
            row = sorted_rows[index]
            weight = factor * weights[row] if weights.size else factor
            gradient = work[WORK_GRADIENT, index] * weight
            hessian = work[WORK_HESSIAN, index] * weight * np.float32(hessian_factor)
            pairs[row] = pack_gradient_pair(gradient, hessian)
            max_gradient = max(max_gradient, get_magnitude_bits(gradient))
            max_hessian = max(max_hessian, get_magnitude_bits(hessian))
    record_max_exponents(exponent_histogram, max_gradient, max_hessian)


class LambdaRank:
    """The `GradientWriter` of one page. `weight_scale` normalizes the mean query weight to 1."""

    def __init__(
        self,
        device: Device,
        rows: RowState,
        delta_metric: DeltaMetric,
        options: LossOptions,
        weight_scale: float,
        round_index: Array,
    ) -> None:
        assert rows.queries is not None
        xp, queries, pair_count = device.xp, rows.queries, options.pair_count
        self._device, self._scores, self._queries = device, rows.margin[0], queries
        is_sampled = options.lambdarank_pair_method == "mean"
        self._kernel = write_lambda_gradients.specialize(
            NORMALIZE_LAMBDAS=options.lambdarank_norm,
            compute_normalizer=delta_metric.compute_normalizer,
            compute_delta=delta_metric.compute_delta,
            sum_pairs=sum_sampled_pairs if is_sampled else sum_top_pairs,
        )
        self._cost = pair_count * len(rows) // max(queries.query_count, 1)
        gains = xp.asarray(options.gains if delta_metric == NDCG_DELTA else (), np.float32)
        discounts, ideal_dcg = queries.discounts, xp.empty(0)
        if delta_metric == NDCG_DELTA or is_sampled:
            queries.sort_rows(rows.label)
        if delta_metric == NDCG_DELTA:
            ideal_dcg = queries.compute_ideal_dcg(
                gains, MAX_QUERY_ROWS if is_sampled else pair_count
            )
        if delta_metric == MAP_DELTA:
            discounts = 1 / xp.arange(1, len(discounts) + 1, dtype=np.float32)
        # An array with no columns would not be typed as contiguous.
        sampled_rows = len(rows) if is_sampled else 1
        row_hashes, orders = xp.empty(0, np.uint32), xp.empty((2, sampled_rows), np.int32)
        if is_sampled:
            assert rows.row_hashes is not None
            row_hashes, orders[LABEL_ORDER] = rows.row_hashes, queries.sorted_rows
        work = xp.empty((4 if delta_metric == MAP_DELTA else 3, len(rows)), np.float32)
        factors = weight_scale, float(options.lambdarank_hessian_factor)
        sums = xp.empty((2, sampled_rows), np.int64)
        self._arguments = (
            LambdaInputs(rows.label, rows.weight, *factors, pair_count),
            queries.sorted_queries,
            DcgTables(gains, discounts, ideal_dcg),
            work,
            PairSampling(rows.label, queries.sorted_rows, row_hashes, round_index, orders, sums),
        )

    def __call__(self, pairs: Array, exponent_histogram: Array) -> None:
        self._queries.sort_rows(self._scores)
        arguments = *self._arguments, pairs[0], exponent_histogram[0]
        self._device.run_kernel(
            self._kernel, self._queries.query_count, *arguments, cost=self._cost
        )
