"""The optimization problem of a linear model: its loss, penalties and feature statistics."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tallyboost.engine.linear.feature_statistics import FeatureStatistics
from tallyboost.engine.linear.minibatches import MinibatchSchedule
from tallyboost.objectives.base import LinearLoss

MIN_FREQUENT_ROWS = 4  # mean rows per minibatch from which a sparse feature's weight is private
MAX_FREQUENT_FEATURES = 2048


@dataclass(frozen=True)
class LinearProblem:
    """Weights are in training order: dense, the intercept, then sparse by descending frequency."""

    loss: LinearLoss
    is_multiclass: bool
    output_count: int
    dense_count: int
    schedule: MinibatchSchedule
    nonzero_counts: np.ndarray  # for each sparse feature
    square_sums: np.ndarray
    max_abs_values: np.ndarray  # for each numeric feature
    mean_weight: float = 1.0
    l1: float = 0.0  # relative to the sum of losses, with row weights of mean 1
    l2: float = 0.0

    @staticmethod
    def compute_weight_order(statistics: FeatureStatistics) -> np.ndarray:
        """Return the model's weight indices in training order, given the features' `statistics`."""
        first = statistics.encoded_features.dense_count + 1
        sparse_order = np.argsort(-statistics.nonzero_counts, kind="stable")
        return np.append(np.arange(first), first + sparse_order)

    @property
    def weight_count(self) -> int:
        return self.dense_count + 1 + len(self.nonzero_counts)

    @property
    def private_count(self) -> int:
        """The number of leading weights that each local model copies."""
        min_count = MIN_FREQUENT_ROWS * self.schedule.batch_count
        is_frequent = self.nonzero_counts[:MAX_FREQUENT_FEATURES] >= min_count
        return self.dense_count + 1 + int(np.count_nonzero(is_frequent))

    @property
    def row_curvature(self) -> float:
        """An upper bound on the curvature of an average row's loss."""
        sparse_norm = float(self.square_sums.sum()) / self.schedule.row_count
        return self.loss.max_hessian * (self.dense_count + 1 + sparse_norm)
