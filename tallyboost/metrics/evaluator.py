"""Evaluates metrics of an entire dataset on each worker's device."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tallyboost.collective.reductions import ExactSums, Reducer, add_exact
from tallyboost.devices import Device
from tallyboost.devices.primitives import (
    Array,
    Function,
    Scalar,
    WorkRange,
    get_accumulator_index,
    iter_thread_items,
    kernel,
)
from tallyboost.metrics.auc import ScoreHistogram
from tallyboost.metrics.ranking import add_query_scores, compute_ndcg
from tallyboost.metrics.registry import Metric
from tallyboost.objectives.base import Objective
from tallyboost.objectives.custom import compute_custom_metric
from tallyboost.objectives.link import SOFTMAX_LINK, identity
from tallyboost.objectives.pointwise import get_prediction, squared_loss
from tallyboost.objectives.query_groups import DcgTables
from tallyboost.objectives.rows import DatasetTotals, PageTask, RowPages, RowState

inverse_link: Function = identity  # these two are replaced by `Kernel.specialize`
compute_value_loss: Function = squared_loss


def compute_single_output_loss(
    margins: Array, row: int, label: Scalar, parameter: Scalar
) -> Scalar:
    """Return the loss of the prediction for `row` of (1, rows) `margins`."""
    return compute_value_loss(np.float64(inverse_link(margins[0, row])), label, parameter)


compute_row_loss: Function = compute_single_output_loss  # replaced by a multiclass loss


@kernel
def add_row_losses(
    span: WorkRange,
    margins: Array,
    labels: Array,
    weights: Array,
    parameter: float,
    limbs: Array,
    slot: int,
) -> None:
    """Add the weighted losses of float32 (outputs, rows) `margins` to `slot` of an `ExactSums`.

    `labels` and `weights` are float32 (rows,); `weights` may be empty.
    """
    for row in iter_thread_items(span):
        weight = weights[row] if weights.size else np.float32(1)
        if weight:  # a row of weight 0 may have an infinite loss
            loss = compute_row_loss(margins, row, np.float64(labels[row]), parameter)
            add_exact(limbs, get_accumulator_index(span), slot, loss * weight)


class MetricEvaluator:
    """Evaluates `metrics` on the current margins of one dataset's `pages`. It is reusable."""

    def __init__(
        self,
        device: Device,
        reducer: Reducer,
        pages: RowPages,
        totals: DatasetTotals,
        objective: Objective,
        metrics: Sequence[Metric],
    ) -> None:
        self._device, self._reducer, self._pages = device, reducer, pages
        self._totals, self._objective = totals, objective
        # A query metric has a second slot, for the weight of the queries that it includes.
        self._slots: list[tuple[int, Metric]] = []
        slot_count = 0
        for metric in metrics:
            self._slots.append((slot_count, metric))
            slot_count += 2 if metric.query_score else 1
        self._sums = ExactSums(device, slot_count)
        has_builtin = any(metric.loss or metric.query_score for metric in metrics)
        # A reference cycle would keep the pages alive.
        bind = functools.partial(MetricEvaluator._bind_page, weakref.proxy(self))
        self._add_builtin = pages.bind_rows(bind) if has_builtin else None

    def evaluate_async(self) -> Callable[[], dict[str, float]]:
        """Enqueue the evaluation, and return a function that waits for the values by name.

        Areas under curves and user-defined metrics are computed synchronously.
        """
        if self._add_builtin:
            self._add_builtin()
        self._add_custom()
        wait_for_sums = self._sums.allreduce_async(self._reducer)
        data = self._device, self._reducer, self._pages, self._totals.weight
        areas = {
            slot: metric.compute_auc(ScoreHistogram(*data))
            for slot, metric in self._slots
            if metric.compute_auc
        }

        def wait_for_values() -> dict[str, float]:
            results = wait_for_sums()
            return {
                metric.name: areas[slot] if slot in areas else self._mean(metric, results[slot:])
                for slot, metric in self._slots
            }

        return wait_for_values

    def _mean(self, metric: Metric, sums: list[float]) -> float:
        if metric.query_score:
            return sums[0] / sums[1] if sums[1] else math.nan
        totals = self._totals
        shift = totals.weighted_shift if metric.loss is get_prediction else 0.0  # else it cancels
        mean_label = (totals.weighted_label + shift) / totals.weight
        return metric.finalize((sums[0] + shift) / totals.weight, mean_label)

    def _add_custom(self) -> None:
        functions = {slot: metric.function for slot, metric in self._slots if metric.function}
        for rows in filter(len, self._pages) if functions else ():
            for slot, function in functions.items():
                losses = compute_custom_metric(self._device, self._objective, function, rows)
                self._sums.add(slot, len(rows), losses, rows.weight)

    def _bind_page(self, rows: RowState) -> PageTask:
        tasks: list[PageTask] = []
        if rows.queries and any(metric.query_score for _, metric in self._slots):
            tasks.append(functools.partial(rows.queries.sort_rows, rows.margin[0]))
        for slot, metric in self._slots:
            if arguments := self._get_row_launch(rows, metric) or self._get_query_launch(
                rows, metric
            ):
                arguments += self._sums.limbs, slot
                tasks.append(functools.partial(self._device.run_kernel, *arguments, cost=16))

        def run_tasks() -> None:
            for task in tasks:
                task()

        return run_tasks

    def _get_row_launch(self, rows: RowState, metric: Metric) -> tuple[Any, ...] | None:
        """Return the kernel, item count and leading arguments that add a page's metric terms."""
        if not metric.loss:
            return None
        link = identity if metric.link else self._objective.link.to_value
        specialized = add_row_losses.specialize(compute_value_loss=metric.loss, inverse_link=link)
        if metric.link == SOFTMAX_LINK:
            specialized = add_row_losses.specialize(compute_row_loss=metric.loss)
        options, name = self._objective.options, metric.option_name
        parameter = getattr(options, name) if name else metric.loss_parameter
        return specialized, len(rows), rows.margin, rows.label, rows.weight, float(parameter)

    def _get_query_launch(self, rows: RowState, metric: Metric) -> tuple[Any, ...] | None:
        if not metric.query_score or not (queries := rows.queries):
            return None
        xp = self._device.xp
        gains, ideal_dcg = xp.empty(0, np.float32), xp.empty(0)
        if metric.query_score is compute_ndcg:
            gains = xp.asarray(self._objective.options.gains, np.float32)
            queries.sort_rows(rows.label)
            ideal_dcg = queries.compute_ideal_dcg(gains, metric.top_k)
        specialized = add_query_scores.specialize(compute_query_score=metric.query_score)
        tables = DcgTables(gains, queries.discounts, ideal_dcg)
        inputs = rows.label, queries.weights, queries.sorted_queries, tables
        return specialized, queries.query_count, *inputs, metric.top_k, metric.empty_query_score
