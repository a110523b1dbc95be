"""Voting-parallel split evaluation, which reduces the histograms of only the elected features.

Exact voting relies on G²/(H + λ) being subadditive. With λ divided among the workers and no other
constraint, the sum of their best local scores for a feature is an upper bound on its global score.
A feature whose bound is below a known score cannot be the best, so the tree equals that of a full
reduction. The same bound applies to each range of a feature's bins, and eliminates nearly all
remaining features, since noise peaks at different bins on different workers. Of the others, only
the remaining bin ranges are transferred. Categorical features have no bound and are always reduced.

A window is a feature's contiguous range of bins that remain candidates.
"""

from __future__ import annotations

import numpy as np

from tallyboost.collective.communicator import Communicator
from tallyboost.devices.base import Device
from tallyboost.devices.primitives import Array
from tallyboost.engine.events import Event, emit
from tallyboost.engine.trees.node_table import SIBLING_NODE
from tallyboost.engine.trees.params import IS_CATEGORICAL
from tallyboost.engine.trees.split_evaluator import SplitEvaluator
from tallyboost.engine.trees.split_gain import NO_SPLIT
from tallyboost.engine.trees.split_search import EXCLUDED_SCORE, UNEVALUATED_SCORE
from tallyboost.engine.trees.voting_kernels import (
    BIN_RANGE_OFFSETS,
    FIRST_BIN,
    LAST_BIN,
    WindowHistograms,
    compute_bin_range_bounds,
    compute_score_thresholds,
    evaluate_windows,
    gather_windows,
    narrow_windows,
)

REMOTE_SCORE = (UNEVALUATED_SCORE + EXCLUDED_SCORE) / 2  # another worker evaluates the feature
INITIAL_CANDIDATE_COUNT = 2  # features elected before any exact score is known
MAX_PROBE_FRACTION = 0.015  # of training time, spent on measuring the slower mode again
MIN_COMMUNICATION_FRACTION = 0.5  # of a tree's time; below it, the extra scans exceed the saving
MIN_VOTING_BYTES = 1 << 20  # per tree; below it, the extra messages exceed the saving


class VotingEvaluator:
    """Evaluates the batch of `evaluator`, whose pool then has only this worker's histograms.

    In approximate voting, each worker votes for `top_k` features per node.
    """

    def __init__(
        self, device: Device, communicator: Communicator, evaluator: SplitEvaluator, top_k: int
    ) -> None:
        self._device, self._communicator, self._evaluator = device, communicator, evaluator
        self._top_k, self._range_offsets = top_k, device.xp.asarray(BIN_RANGE_OFFSETS)
        params, worker_count = evaluator.params, communicator.world_size
        self._local_params = device.xp.asarray(params.to_local_params(worker_count), np.float64)
        self._bound_params = device.xp.asarray(params.to_bound_params(worker_count), np.float64)

    def evaluate_splits(self, pair_count: int, is_exact: bool) -> None:
        """Store the global scores of the elected features of `pair_count` pairs in the evaluator,
        and UNEVALUATED_SCORE for the others. With `is_exact`, the best one is always elected."""
        evaluator, xp = self._evaluator, self._device.xp
        emit(
            Event.COUNTER_INCREMENTED,
            "bytes_without_voting",
            pair_count * evaluator.pool.strides[0],
        )
        params = self._bound_params if is_exact else self._local_params
        evaluator.evaluate_local_splits(pair_count, params)
        node_count = 1 if int(evaluator.context.batch[0, SIBLING_NODE]) < 0 else 2 * pair_count
        scores = evaluator.scores[:node_count]
        votes = self._allreduce_bounds(scores) if is_exact else self._allreduce_votes(scores)
        votes = xp.where(scores == EXCLUDED_SCORE, -np.inf, votes)
        evaluator.scores[: 2 * pair_count] = UNEVALUATED_SCORE
        elected = self._select_top_k(
            votes, INITIAL_CANDIDATE_COUNT if is_exact else 2 * self._top_k
        )
        items = (elected + evaluator.feature_count * xp.arange(node_count)[:, None]).ravel()
        self._evaluate_windows(items, self._get_full_windows(items))
        evaluator.allreduce_best_splits(pair_count)
        if is_exact and self.evaluate_remaining_candidates(votes):
            evaluator.allreduce_best_splits(pair_count)

    def evaluate_remaining_candidates(self, bounds: Array) -> bool:
        """Evaluate the bin ranges of unevaluated features that can still have the best split, given
        their upper `bounds` (nodes, features). Returns whether there were any."""
        evaluator, xp, run = self._evaluator, self._device.xp, self._device.run_kernel
        context, feature_count = evaluator.context, evaluator.feature_count
        thresholds = xp.empty(len(bounds))
        kernel = evaluator.specialize_kernel(compute_score_thresholds)
        run(kernel, len(bounds), context, thresholds, cost=feature_count)
        is_categorical = context.constraints[:, IS_CATEGORICAL][context.feature_indices] != 0
        bounds = xp.where(is_categorical & (bounds > -np.inf), np.finfo(float).max, bounds)
        is_unevaluated = context.scores[: len(bounds)] == UNEVALUATED_SCORE
        items = xp.flatnonzero((bounds >= thresholds[:, None]) & is_unevaluated)
        if not len(items):
            return False
        range_bounds = xp.empty((len(items), len(BIN_RANGE_OFFSETS) - 1))
        context = context._replace(params=self._bound_params)
        args = context, evaluator.pool, items, self._range_offsets, range_bounds
        run(compute_bin_range_bounds, len(items), *args, cost=evaluator.item_cost)
        range_bounds = self._allreduce_bounds(range_bounds)
        range_bounds = xp.where(is_categorical[items % feature_count, None], np.inf, range_bounds)
        windows, thresholds = self._get_full_windows(items), thresholds[items // feature_count]
        run(narrow_windows, len(items), range_bounds, thresholds, self._range_offsets, windows)
        remaining = xp.flatnonzero(windows[:, LAST_BIN])
        if len(remaining):
            self._evaluate_windows(items[remaining], windows[remaining])
        return bool(len(remaining))

    def _get_full_windows(self, items: Array) -> Array:
        xp, evaluator = self._device.xp, self._evaluator
        last_bins = (xp.diff(evaluator.offsets[0]) - 1)[items % evaluator.feature_count]
        return xp.stack([xp.ones_like(last_bins), last_bins], axis=1)

    def _select_top_k(self, values: Array, count: int) -> Array:
        """Return each row's `count` largest columns, breaking ties equally on all workers."""
        return self._device.xp.argsort(-values, axis=1, kind="stable")[:, :count]

    def _allreduce_votes(self, scores: Array) -> Array:
        """PV-Tree: vote for the `top_k` features with the best local `scores`, weighted by rank."""
        xp, best = self._device.xp, self._select_top_k(scores, self._top_k)
        entries, votes = xp.arange(len(scores))[:, None], xp.zeros(scores.shape, np.int64)
        weights = 2 * best.shape[1] - xp.arange(best.shape[1])
        votes[entries, best] = weights * (scores[entries, best] > NO_SPLIT)
        emit(Event.COUNTER_INCREMENTED, "bytes_with_voting", votes.nbytes)
        self._communicator.allreduce(votes)
        return votes

    def _allreduce_bounds(self, bounds: Array) -> Array:
        """Sum `bounds` over all workers in float32, and add the maximum rounding error."""
        with np.errstate(over="ignore"):
            sums = bounds.astype(np.float32)
            emit(Event.COUNTER_INCREMENTED, "bytes_with_voting", sums.nbytes)
            self._communicator.allreduce(sums)
        return sums.astype(np.float64) * (1 + self._communicator.world_size * 2.0**-22)

    def _evaluate_windows(self, items: Array, windows: Array) -> None:
        """Reduce-scatter the `windows` of `items`, and evaluate this worker's part."""
        evaluator, xp, run = self._evaluator, self._device.xp, self._device.run_kernel
        context, cost = evaluator.context, evaluator.item_cost
        starts = xp.zeros(len(items) + 1, np.int64)
        starts[1:] = xp.cumsum(2 * (windows[:, LAST_BIN] - windows[:, FIRST_BIN] + 2))
        sums = xp.empty((len(context.offsets), int(starts[-1])), np.int64)
        histograms = WindowHistograms(items, windows, starts, sums)
        args = context.batch, evaluator.pool, context.offsets, histograms
        run(gather_windows, len(items), *args, cost=cost)
        emit(Event.COUNTER_INCREMENTED, "bytes_with_voting", sums.nbytes)
        self._communicator.reduce_scatter(sums, starts)
        context.scores.reshape(-1)[items] = REMOTE_SCORE
        local = self._communicator.get_local_range(len(items))
        first, kernel = local.start, evaluator.specialize_kernel(evaluate_windows)
        histograms = WindowHistograms(items[first:], windows[first:], starts[first:], sums)
        run(kernel, len(local), context, evaluator.scratch, histograms, cost=cost)


class VotingStrategy:
    """Selects each tree's `mode` for the parameter `voting`. With "auto", it measures whether exact
    voting, which gives the same model, is faster. All workers record the same measurements, and so
    select the same mode."""

    def __init__(self, voting: str, worker_count: int, is_single_host: bool) -> None:
        # On one host, scanning costs more than transferring, and one trial can cost four trees.
        self._is_adaptive = voting == "auto" and not is_single_host
        self.mode = "off" if voting == "auto" or worker_count == 1 else voting
        self._mean_seconds: dict[str, float] = {}
        self._tree_counts = {"off": 0, "exact": 0}
        self._trial_budget = self._full_bytes = 0.0
        self._is_network_bound = False

    def record_tree(self, seconds: float, exchange_seconds: float, nbytes: float) -> None:
        """Set `mode` from the last tree's `seconds`, `exchange_seconds` and `nbytes` sent, each
        averaged over the workers."""
        if not self._is_adaptive:
            return
        self._tree_counts[self.mode] += 1
        if self.mode == "off":
            self._full_bytes, is_large = nbytes, nbytes >= MIN_VOTING_BYTES
            self._is_network_bound = (
                is_large and exchange_seconds > MIN_COMMUNICATION_FRACTION * seconds
            )
        # A mode's first tree loads its kernels, so its time is discarded, unless voting saved too
        # few bytes to be faster.
        is_ineffective = self.mode == "exact" and nbytes > self._full_bytes / 2
        if self._tree_counts[self.mode] == 1 and not is_ineffective:
            return
        means = self._mean_seconds
        means[self.mode] = (means.get(self.mode, seconds) + seconds) / 2
        self._trial_budget += MAX_PROBE_FRACTION * seconds
        if not self._is_network_bound:
            self.mode = "off"
        elif "exact" not in means:
            self.mode = "exact"
        else:
            faster, slower = sorted(means, key=means.__getitem__)
            trial_cost = max(means[slower] - means[faster], 0.1 * seconds)
            self.mode = slower if self._trial_budget >= trial_cost else faster
            if self.mode == slower:
                self._trial_budget = 0.0
