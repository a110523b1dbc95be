"""Owns the histogram pool, and the best split of each feature for each node in the batch."""

from __future__ import annotations

import numpy as np

from tallyboost.collective.communicator import Communicator
from tallyboost.devices.base import Device
from tallyboost.devices.primitives import Array, Kernel
from tallyboost.engine.events import Event, emit
from tallyboost.engine.trees.memory_plan import compute_max_histogram_bins
from tallyboost.engine.trees.node_table import BITSET_WORDS, BUILT_SLOT, NodeTable
from tallyboost.engine.trees.params import MONOTONE_SIGN, TreeParams
from tallyboost.engine.trees.split_search import (
    BITSET,
    UNEVALUATED_SCORE,
    SearchScratch,
    SplitContext,
    evaluate_splits,
)
from tallyboost.sketch.binning import BinMapper

BestSplits = tuple[np.ndarray, ...]  # each batch entry's score, feature position and split


class SplitEvaluator:
    """Evaluates the batch in `table` under `params` and `constraints`.

    A row of `pool` is a node's histogram: a gradient and a hessian sum for each bin. If rows are
    counted, a second layer follows, with the counts as its hessians. `SplitContext` documents the
    other arrays.
    """

    def __init__(
        self,
        device: Device,
        communicator: Communicator,
        table: NodeTable,
        bin_mapper: BinMapper,
        params: TreeParams,
        constraints: np.ndarray,
    ) -> None:
        xp, bin_counts = device.xp, bin_mapper.bin_counts
        self._device, self._communicator, self.node_table = device, communicator, table
        self.feature_count = feature_count = int(params.tree_feature_count)
        self.item_cost = 4 * int(bin_counts.mean())
        has_categorical = bool(bin_mapper.is_categorical_split.any())
        self.kernel_flags = {
            "HAS_CATEGORICAL": has_categorical,
            "HAS_BOUNDS": bool(params.max_delta_step or constraints[:, MONOTONE_SIGN].any()),
            "HAS_ROW_COUNTS": params.min_child_samples > 1,
        }
        self.params, self.bin_counts = params, xp.asarray(bin_counts)
        layer_count, entry_count = 1 + self.kernel_flags["HAS_ROW_COUNTS"], 2 * len(table.batch)
        bin_count = compute_max_histogram_bins(bin_mapper, feature_count)
        offsets = np.cumsum([0, *bin_counts[:feature_count]])
        self.offsets = xp.asarray(np.add.outer(bin_count * np.arange(layer_count), offsets))
        self.pool = xp.zeros((len(table.free_slots), 2 * layer_count * bin_count), np.int64)
        self.feature_indices = xp.arange(feature_count)
        self.scores = xp.zeros((entry_count, feature_count))
        self.splits = xp.zeros(
            (*self.scores.shape, BITSET + BITSET_WORDS * has_categorical), np.int64
        )
        self.best_scores = xp.zeros(entry_count)  # see `evaluate_splits`; 0 between batches
        self.context = SplitContext(
            *(table.batch, table.nodes, table.quantization),
            *(xp.asarray(params, np.float64), xp.asarray(constraints)),
            *(self.feature_indices, self.offsets, self.scores, self.splits),
        )
        thread_count = 1 if device.is_simt else device.accumulator_count
        self.scratch = SearchScratch(
            xp.zeros((entry_count, layer_count, 2 * bin_count * has_categorical), np.int64),
            xp.zeros((entry_count, 2, bin_count * has_categorical), np.int32),
            xp.empty((thread_count, 2 * int(bin_counts.max()) + 16), np.int64),
        )

    def specialize_kernel(self, kernel: Kernel) -> Kernel:
        """Return the variant of `kernel` that enforces all of the job's constraints."""
        names = kernel.get_global_names()
        return kernel.specialize(**{k: v for k, v in self.kernel_flags.items() if k in names})

    def reduce_histograms(self, pair_count: int) -> None:
        """Sum the `pair_count` built histograms over all workers, for this worker's features."""
        if self._communicator.world_size == 1:
            return
        if self._communicator.uses_reduce_scatter:
            self.scores[: 2 * pair_count] = UNEVALUATED_SCORE
        slots = self._device.to_host(self.node_table.batch)[:pair_count, BUILT_SLOT]
        is_contiguous = (np.diff(slots) == 1).all()
        histograms = self.pool[slots[0] : slots[-1] + 1] if is_contiguous else self.pool[slots]
        layers = histograms.reshape(pair_count * len(self.offsets), -1)
        self._communicator.reduce_scatter(layers, 2 * self.offsets[0])
        if not is_contiguous:
            self.pool[slots] = histograms

    def evaluate_assigned_features(self, pair_count: int) -> None:
        """Evaluate this worker's features for `pair_count` pairs, after `reduce_histograms`."""
        kernel = self.specialize_kernel(evaluate_splits)
        positions = self._communicator.get_local_range(self.feature_count)
        self._evaluate(kernel, self.context, positions, pair_count, self.best_scores)

    def evaluate_local_splits(self, pair_count: int, params: Array) -> None:
        """Evaluate all features for `pair_count` pairs on this worker's rows, under `params`
        and without weight bounds or minimum row counts."""
        flags = self.kernel_flags | {"HAS_BOUNDS": False, "HAS_ROW_COUNTS": False}
        kernel, context = evaluate_splits.specialize(**flags), self.context._replace(params=params)
        self._evaluate(kernel, context, range(self.feature_count), pair_count, self.best_scores[:0])

    def _evaluate(
        self, kernel: Kernel, context: SplitContext, positions: range, pair_count: int, best: Array
    ) -> None:
        run, counters, count = self._device.run_kernel, self.node_table.counters, len(positions)
        args = context, self.scratch, counters, self.pool, positions.start, count, pair_count, best
        run(kernel, 2 * pair_count * count, *args, cost=self.item_cost)

    def allreduce_best_splits(self, pair_count: int) -> None:
        """If features are sharded, give each worker the best splits of all `pair_count` pairs."""
        if not self._communicator.uses_reduce_scatter:
            return
        device, entries = self._device, self._device.xp.arange(2 * pair_count)
        positions = self.scores[: 2 * pair_count].argmax(axis=1)
        local = self.scores[entries, positions], positions, self.splits[entries, positions]
        best = self._communicator.allreduce_object(tuple(map(device.to_host, local)), _merge_splits)
        scores, positions, splits = map(device.xp.asarray, best)
        self.scores[entries, positions], self.splits[entries, positions] = scores, splits
        emit(Event.SPLITS_REDUCED)


def _merge_splits(first: BestSplits, second: BestSplits) -> BestSplits:
    """Select the higher score for each entry. Ties go to the lower feature position."""
    use_second = (second[0] > first[0]) | ((second[0] == first[0]) & (second[1] < first[1]))
    return tuple(np.where(use_second, b.T, a.T).T for a, b in zip(first, second, strict=True))
