"""SHAP values of synthetic trees that training rarely produces: deep, skewed, with zero cover."""

import numpy as np
import pytest

from tallyboost.data.keys import host_floats_to_keys, keys_to_floats
from tallyboost.data.schema import ColumnRoles, FeatureSchema
from tallyboost.model.tree import Tree, TreeEnsemble
from tallyboost.objectives.registry import OBJECTIVES
from tallyboost.predictor.dispatch import PredictionDispatcher

POINTS, WEIGHTS = np.polynomial.legendre.leggauss(140)  # exact for paths of 256 features
POINTS, WEIGHTS = (POINTS + 1) / 2, WEIGHTS / 2


def make_chain_tree(rng, depth, feature_count, empty_fraction):
    """Each split has a leaf child. About `empty_fraction` of the leaves have zero cover."""
    node_count, parent = 2 * depth + 1, 0
    left, thresholds = np.zeros(node_count, np.int32), np.zeros(node_count, np.float32)
    for level in range(depth):
        side = rng.integers(2)
        left[parent], thresholds[parent] = 2 * level + 1, (1 - 2 * side) * rng.uniform(2, 3.5)
        parent = left[parent] + side
    cover = rng.random(node_count) * (rng.random(node_count) > empty_fraction)
    for node in np.flatnonzero(left)[::-1]:
        cover[node] = cover[left[node]] + cover[left[node] + 1]
    feature = (rng.integers(feature_count, size=node_count) * (left > 0)).astype(np.int32)
    value, keys = (
        rng.normal(size=node_count).astype(np.float32),
        host_floats_to_keys(thresholds).astype("i8"),
    )
    return Tree(left, feature, keys, rng.random(node_count) < 0.5, value, 0 * value, cover)


def compute_shapley_values(tree, row):
    """Sum over leaves. A path maps a feature to its cover fraction and whether `row` passes."""
    result, stack = np.zeros(len(row) + 1), [(0, {})]
    thresholds, ones = keys_to_floats(tree.threshold.astype(np.int32)), np.ones((1, len(POINTS)))
    while stack:
        node, path = stack.pop()
        if left := tree.left[node]:
            value, cover = row[feature := tree.feature[node]], tree.cover[node]
            right = not tree.missing_left[node] if np.isnan(value) else value >= thresholds[node]
            fraction, passes = path.get(feature, (1, 1))
            for side in (0, 1):
                edge_fraction = tree.cover[left + side] / cover if cover else 0.5
                edge = fraction * edge_fraction, passes * (right == side)
                stack.append((left + side, {**path, feature: edge}))
            continue
        result[-1] += tree.value[node] * np.prod([fraction for fraction, _ in path.values()])
        if path:
            fractions, passes = np.array(list(path.values())).T
            terms = fractions[:, None] * (1 - POINTS) + passes[:, None] * POINTS
            before = np.cumprod(np.r_[ones, terms[:-1]], axis=0)
            after = np.cumprod(np.r_[ones, terms[:0:-1]], axis=0)[::-1]
            result[list(path)] += (
                tree.value[node] * (passes - fractions) * (before * after @ WEIGHTS)
            )
    return result


@pytest.mark.parametrize(("feature_count", "empty_fraction"), [(3, 0.5), (40, 0.7), (2000, 0)])
def test_contributions_of_chains_are_shapley_values(device_type, feature_count, empty_fraction):
    rng = np.random.default_rng(0)
    trees = [
        make_chain_tree(rng, depth, feature_count, empty_fraction) for depth in (256, 0, 30, 1)
    ]
    schema = FeatureSchema(
        tuple(f"f{n}" for n in range(feature_count)), ("float32",) * feature_count, ColumnRoles()
    )
    ensemble = TreeEnsemble(schema, OBJECTIVES["reg:squarederror"], None, (0.0,), trees)
    rows = rng.normal(size=(3, feature_count)).astype(np.float32)
    rows[0], rows[2, ::3] = 0, np.nan
    expected = [sum(compute_shapley_values(tree, row) for tree in trees) for row in rows]
    actual = PredictionDispatcher(ensemble).predict(rows, "contributions", device_type)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
