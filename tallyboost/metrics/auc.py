"""Distributed areas under the ROC and precision-recall curves, without moving rows.

Workers sum each class's weight in intervals of the score. Rows within an interval count as ties, so
coarse intervals are split, and the pages read again, until the error is within AUC_TOLERANCE.
"""

from __future__ import annotations

import numpy as np

from tallyboost.collective.reductions import (
    Reducer,
    create_accumulator,
    get_weight_scale,
    quantize_weight,
    reduce_accumulator,
)
from tallyboost.devices import Device
from tallyboost.devices.math import float_to_sort_key
from tallyboost.devices.primitives import (
    Array,
    WorkRange,
    atomic_add,
    get_accumulator_index,
    iter_thread_items,
    kernel,
)
from tallyboost.objectives.rows import RowPages

AUC_TOLERANCE = 1e-4
INITIAL_INTERVAL_BITS = 16
MIN_REFINEMENT_BITS = 4  # key bits that a split resolves
MIN_INTERVAL_BUDGET = 1 << 15  # intervals always allowed per pass; saves passes on small datasets
TRIE_FIRST_CHILD, TRIE_SHIFT, TRIE_MASK = range(3)


@kernel
def sum_interval_weights(
    span: WorkRange,
    scores: Array,
    labels: Array,
    weights: Array,
    scale: float,
    trie: Array,
    accumulator: Array,
) -> None:
    """Add `weights` by interval and class to int64 (copies, 2 * intervals) `accumulator`.

    `scores`, `labels` and `weights` are float32 (rows,). `trie` is int32 (nodes, 3) and lists the
    intervals already summed; this pass sums those whose index is beyond its end.
    """
    accumulator_index = get_accumulator_index(span) % len(accumulator)
    for row in iter_thread_items(span):
        key, interval = float_to_sort_key(scores[row]), 0
        while interval < len(trie) and trie[interval, TRIE_FIRST_CHILD]:
            child = (key >> trie[interval, TRIE_SHIFT]) & trie[interval, TRIE_MASK]
            interval = trie[interval, TRIE_FIRST_CHILD] + child
        if interval >= len(trie):
            entry = 2 * (interval - len(trie)) + (labels[row] != 0)
            atomic_add(accumulator, accumulator_index, entry, quantize_weight(weights, row, scale))


class ScoreHistogram:
    """Each class's weight in intervals of ascending score. Areas are NaN if a class is absent."""

    def __init__(
        self, device: Device, reducer: Reducer, pages: RowPages, total_weight: float
    ) -> None:
        self._device, self._reducer, self._pages = device, reducer, pages
        self._scale = get_weight_scale(total_weight)
        self._trie = np.zeros((1, 3), np.int32)
        # For each non-empty interval: its trie node, and its number of unresolved key bits.
        self._nodes, self._bits = np.zeros(1, np.int64), np.full(1, 32)
        self._weights = np.zeros((2, 1), np.int64)
        self._split(np.zeros(1, np.int64), np.full(1, INITIAL_INTERVAL_BITS))
        self._is_defined = bool(self._weights.any(axis=1).all())

    def compute_roc_auc(self) -> float:
        """Refine until no mixed interval has over AUC_TOLERANCE of a class; return the area."""
        if not self._is_defined:
            return float("nan")
        while self._refine(self._compute_fractions().max(axis=0) * self._weights.all(axis=0)):
            pass
        negative, positive = self._compute_fractions()
        return _sum_in_order(positive * (np.cumsum(negative) - negative / 2))

    def compute_average_precision(self) -> float:
        """Refine until no order within intervals changes the area by over AUC_TOLERANCE."""
        if not self._is_defined:
            return float("nan")
        while True:
            negative, positive = self._weights[:, ::-1]
            fp, tp = np.cumsum(negative), np.cumsum(positive)
            recall = positive / tp[-1]
            max_precision = _compute_precision(tp, fp - negative)
            min_precision = _compute_precision(tp - positive, fp)
            error = np.where(
                self._bits > 0, (recall * np.abs(max_precision - min_precision))[::-1], 0
            )
            # Splitting into n parts divides the error by n, so n is set by its square root.
            error_bounds = np.sqrt(error) * _sum_in_order(np.sqrt(error))
            if _sum_in_order(error) <= AUC_TOLERANCE or not self._refine(error_bounds):
                return _sum_in_order(recall * _compute_precision(tp, fp))

    def _compute_fractions(self) -> np.ndarray:
        return self._weights / self._weights.sum(axis=1, keepdims=True)

    def _refine(self, error_bounds: np.ndarray) -> bool:
        """Split the intervals whose `error_bounds` exceed AUC_TOLERANCE. Return whether any was."""
        coarse = np.flatnonzero((error_bounds > AUC_TOLERANCE) & (self._bits > 0))
        if len(coarse):
            budget_bits = (MIN_INTERVAL_BUDGET // len(coarse)).bit_length() - 1
            min_bits = max(MIN_REFINEMENT_BITS, budget_bits)
            bits = np.maximum(np.frexp(2 * error_bounds[coarse] / AUC_TOLERANCE)[1], min_bits)
            self._split(coarse, np.minimum(bits, self._bits[coarse]).astype(np.int64))
        return bool(len(coarse))

    def _split(self, intervals: np.ndarray, bits: np.ndarray) -> None:
        child_counts, node_count = 1 << bits, len(self._trie)
        remaining_bits = self._bits[intervals] - bits
        first_children = node_count + np.cumsum(child_counts) - child_counts
        self._trie[self._nodes[intervals]] = np.stack(
            [first_children, remaining_bits, child_counts - 1], axis=1
        )
        weights = self._sum_weights(int(child_counts.sum()))
        self._trie = np.concatenate([self._trie, np.zeros((len(weights), 3), np.int32)])
        non_empty = np.flatnonzero(weights[:, 0] | weights[:, 1])
        parents = np.searchsorted(first_children, node_count + non_empty, side="right") - 1
        insert_indices = (intervals - np.arange(len(intervals)))[parents]

        def splice(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            return np.insert(np.delete(old, intervals, axis=-1), insert_indices, new, axis=-1)

        self._nodes = splice(self._nodes, node_count + non_empty)
        self._bits = splice(self._bits, remaining_bits[parents])
        self._weights = splice(self._weights, weights[non_empty].T)

    def _sum_weights(self, interval_count: int) -> np.ndarray:
        device = self._device
        trie = device.xp.asarray(self._trie)
        accumulator = create_accumulator(device, 2 * interval_count)
        for rows in self._pages:
            inputs = rows.margin[0], rows.label, rows.weight, self._scale, trie
            device.run_kernel(sum_interval_weights, len(rows), *inputs, accumulator, cost=4)
        return device.to_host(reduce_accumulator(self._reducer, accumulator)).reshape(-1, 2)


def _compute_precision(tp: np.ndarray, fp: np.ndarray) -> np.ndarray:
    return np.where(fp > 0, tp / np.maximum(tp + fp, 1), 1.0)


def _sum_in_order(terms: np.ndarray) -> float:
    """Sum sequentially: the grouping of `np.sum` may differ between machines."""
    return float(np.cumsum(terms)[-1])
