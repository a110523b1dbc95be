"""Converts a tree to and from JSON."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tallyboost.data.keys import get_missing_key, host_floats_to_keys, keys_to_values
from tallyboost.data.schema import get_key_dtype
from tallyboost.model.serialization.fields import check_field, parse_finite_array
from tallyboost.model.tree import EMPTY_BITSETS, Tree, TreeEnsemble

TARGET_STATISTIC_DTYPE, CATEGORY_DTYPE = "grade", "set"  # the dtypes of an encoding's features
MAX_TREE_NODES, MAX_TREE_DEPTH = (1 << 25) - 1, (1 << 16) - 1  # the maxima that parameters allow


def get_encoded_dtypes(ensemble: TreeEnsemble) -> np.ndarray:
    """Return the dtype name of each encoded feature of `ensemble`."""
    numeric = ensemble.schema.numeric_dtypes
    is_categorical = ensemble.is_categorical_split[len(numeric) :]
    return np.append(numeric, np.where(is_categorical, CATEGORY_DTYPE, TARGET_STATISTIC_DTYPE))


def decode_thresholds(tree: Tree, dtypes: np.ndarray) -> list[Any]:
    """Return the thresholds of `tree` as JSON values. `dtypes` is from `get_encoded_dtypes`."""
    thresholds: list[Any] = [None] * len(tree.left)
    for dtype, nodes in _group_splits_by_dtype(tree.left, dtypes[tree.feature]):
        if dtype == CATEGORY_DTYPE:
            bits = np.unpackbits(tree.bitsets[nodes].view(np.uint8), axis=1, bitorder="little")
            for node, members in zip(nodes.tolist(), bits, strict=True):
                thresholds[node] = np.flatnonzero(members[1:]).tolist()
            continue
        keys = tree.threshold[nodes].astype(get_key_dtype(dtype))
        nodes, keys = (array[keys != get_missing_key(keys.dtype)] for array in (nodes, keys))
        values = keys_to_values(keys, dtype)
        for node, value in zip(nodes.tolist(), values.tolist(), strict=True):
            thresholds[node] = "inf" if value == math.inf else value
    return thresholds


def tree_to_json(tree: Tree, dtypes: np.ndarray) -> dict[str, list]:
    """Return the arrays of `tree` as lists. `dtypes` is from `get_encoded_dtypes`."""
    return {
        "left": tree.left.tolist(),
        "feature": tree.feature.tolist(),
        "threshold": decode_thresholds(tree, dtypes),
        "missing_left": tree.missing_left.astype(int).tolist(),
        "value": tree.value.tolist(),
        "gain": np.nan_to_num(tree.gain).tolist(),  # may overflow with large labels
        "cover": tree.cover.tolist(),
    }


def tree_from_json(fields: dict, dtypes: np.ndarray) -> Tree:
    """Return the tree in `fields`, whose encoded features have `dtypes`.

    Validation ensures that no index can make a kernel read out of bounds or loop forever.
    """
    node_count = len(fields["left"])
    check_field(node_count <= MAX_TREE_NODES, f"tree: over {MAX_TREE_NODES} nodes, the limit")
    left, feature = (_parse_integers(fields[name], name) for name in ("left", "feature"))
    arrays = {
        "missing_left": _parse_integers(fields["missing_left"], "missing_left") != 0,
        "value": parse_finite_array(fields["value"], np.float32, "value"),
        "gain": parse_finite_array(fields["gain"], np.float32, "gain"),
        "cover": parse_finite_array(fields["cover"], np.float64, "cover"),
    }
    shape = (len(fields["threshold"]),)
    check_field(isinstance(fields["threshold"], list), "threshold")
    check_field(all(a.shape == shape for a in (left, feature, *arrays.values())), "tree lengths")
    splits = np.flatnonzero(left)
    is_ordered = np.array_equal(left[splits], 2 * np.arange(len(splits)) + 1)
    check_field(is_ordered and node_count == 2 * len(splits) + 1, "left")
    check_field((left[splits] > splits).all(), "left")
    check_field(feature.min() >= 0 and feature.max() < len(dtypes), "feature")
    threshold, bitsets = np.zeros(shape, np.int64), EMPTY_BITSETS
    for dtype, nodes in _group_splits_by_dtype(left, dtypes[feature]):
        if dtype == CATEGORY_DTYPE:
            bitsets = _parse_bitsets(fields["threshold"], nodes, arrays["missing_left"])
            continue
        is_statistic = dtype == TARGET_STATISTIC_DTYPE
        threshold[nodes] = 256 if is_statistic else get_missing_key(get_key_dtype(dtype))
        non_null = [node for node in nodes.tolist() if fields["threshold"][node] is not None]
        threshold[non_null] = _parse_keys([fields["threshold"][node] for node in non_null], dtype)
    tree = Tree(left=left, feature=feature, threshold=threshold, bitsets=bitsets, **arrays)
    check_field(tree.depth <= MAX_TREE_DEPTH, f"tree: deeper than {MAX_TREE_DEPTH}, the limit")
    return tree


def _parse_integers(values: list, field: str) -> np.ndarray:
    check_field(set(map(type, values)) == {int}, field)
    return np.array(values, np.int32)


def _parse_bitsets(members: list, nodes: np.ndarray, missing_left: np.ndarray) -> np.ndarray:
    bits = np.zeros((len(members), 256), bool)
    bits[nodes, 0] = missing_left[nodes]
    for node in nodes.tolist():
        check_field(isinstance(members[node], list), "threshold")
        check_field(all(type(code) is int and code >= 0 for code in members[node]), "threshold")
        bits[node, 1:][members[node]] = True
    return np.packbits(bits, axis=1, bitorder="little").view(np.int64)


def _group_splits_by_dtype(left: np.ndarray, dtypes: np.ndarray) -> list[tuple[str, np.ndarray]]:
    is_split = left > 0
    return [(str(d), np.flatnonzero((dtypes == d) & is_split)) for d in np.unique(dtypes[is_split])]


def _parse_keys(values: list, dtype: str) -> np.ndarray:
    if not dtype.startswith("float"):
        check_field(set(map(type, values)) <= {int}, "threshold")
        if dtype == TARGET_STATISTIC_DTYPE:
            check_field(all(0 <= value <= 256 for value in values), "threshold")
        return np.array([v - (1 << 63) if dtype == "uint64" else v for v in values], np.int64)
    check_field(all(type(v) in (int, float) or v == "inf" for v in values), "threshold")
    with np.errstate(over="raise"):
        floats = np.array([float(value) for value in values], dtype)
    check_field(not np.isnan(floats).any(), "threshold")
    return host_floats_to_keys(floats)
