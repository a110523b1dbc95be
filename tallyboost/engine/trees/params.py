"""Tree parameters and feature constraints, in the array layouts that kernels read."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tallyboost.params.constraints import parse_interaction_constraints, parse_monotone_constraints
from tallyboost.params.definitions import Params
from tallyboost.sketch.binning import BinMapper


class TreeParams(NamedTuple):
    """Kernels receive this as `params`, a float64 array indexed by the constants below."""

    reg_lambda: float
    reg_alpha: float
    min_child_weight: float
    min_quantized_hessian: float  # of a child, in quantization steps
    min_child_samples: float
    gamma: float
    learning_rate: float
    max_depth: float
    max_leaves: float
    is_lossguide: float  # whether best-first growth ignores depth
    max_delta_step: float
    cat_smooth: float
    level_l2: float
    min_level_weight: float
    seed: float
    tree_feature_count: float  # after colsample_bytree
    level_feature_count: float  # after colsample_bylevel
    node_feature_count: float  # after colsample_bynode
    max_leaf_value: float

    @staticmethod
    def from_params(
        params: Params, feature_count: int, max_leaf_value: float = math.inf
    ) -> TreeParams:
        """Convert `params` for `feature_count` encoded features.

        `max_leaf_value` is the objective's bound, which a nonzero `max_delta_step` replaces.
        """
        counts = [feature_count]
        for fraction in params.colsample_fractions:
            counts.append(max(int(fraction * counts[-1] + 1e-9), 1))
        return TreeParams(
            *(params.reg_lambda, params.reg_alpha, params.min_child_weight, 1.0),
            *(params.min_child_samples, params.gamma, params.learning_rate),
            *(params.max_depth or params.max_leaves, params.max_leaves),
            *(params.grow_policy == "lossguide", params.max_delta_step),
            *(params.cat_smooth, params.level_l2, params.min_level_weight),
            *(params.random_state, counts[1], counts[2], counts[3]),
            math.inf if params.max_delta_step else max_leaf_value,
        )

    def to_local_params(self, worker_count: int) -> TreeParams:
        """Divide the regularization among `worker_count` workers, to score one worker's rows."""
        names = "reg_lambda", "reg_alpha", "min_child_weight", "cat_smooth", "min_level_weight"
        return self._replace(**{name: getattr(self, name) / worker_count for name in names})

    def to_bound_params(self, worker_count: int) -> TreeParams:
        """Relax the parameters so that `worker_count` local best scores sum to an upper bound."""
        local_params = self.to_local_params(worker_count)
        return local_params._replace(reg_alpha=0, min_child_weight=0, min_quantized_hessian=0)


REG_LAMBDA, REG_ALPHA, MIN_CHILD_WEIGHT, MIN_QUANTIZED_HESSIAN, MIN_CHILD_SAMPLES = range(5)
GAMMA, LEARNING_RATE, MAX_DEPTH, MAX_LEAVES, IS_LOSSGUIDE, MAX_DELTA_STEP = range(5, 11)
CAT_SMOOTH, LEVEL_L2, MIN_LEVEL_WEIGHT, SEED = range(11, 15)
TREE_FEATURE_COUNT, LEVEL_FEATURE_COUNT, NODE_FEATURE_COUNT, MAX_LEAF_VALUE = range(15, 19)

# The columns of `constraints`, an int64 matrix with a row for each encoded feature.
MONOTONE_SIGN, IS_CATEGORICAL = 0, 1
INTERACTION_MASKS = 2  # this and later columns have a bit for each interaction group


def build_feature_constraints(params: Params, bin_mapper: BinMapper) -> np.ndarray:
    """Build the `constraints` matrix from `params` for the encoded features of `bin_mapper`."""
    features, sources = bin_mapper.schema.features, bin_mapper.source_columns
    signs = parse_monotone_constraints(params, features)
    groups = parse_interaction_constraints(params, features)
    constraints = np.zeros((len(sources), INTERACTION_MASKS + -(-len(groups) // 63)), np.int64)
    constraints[:, MONOTONE_SIGN] = [signs.get(name, 0) for name in sources]
    constraints[:, IS_CATEGORICAL] = bin_mapper.is_categorical_split
    encoded_indices: dict[str, list[int]] = {}
    for index, name in enumerate(sources):
        encoded_indices.setdefault(name, []).append(index)
    for group_index, group in enumerate(groups):
        members = [index for name in group for index in encoded_indices[name]]
        constraints[members, INTERACTION_MASKS + group_index // 63] |= 1 << group_index % 63
    return constraints
