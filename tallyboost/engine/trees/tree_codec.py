"""Converts between a node table, whose splits test bins, and a model's `Tree`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tallyboost.devices.base import Device
from tallyboost.engine.trees.node_table import (
    BEST_SPLIT,
    BITSET_WORDS,
    CATEGORICAL_FLAG,
    HAS_OVERFLOW,
    HESSIAN_STEP,
    LEAF_VALUE,
    SAVED_FIELD_COUNT,
    SUM_HESSIAN,
    TREE_NUMBER,
    NodeTable,
    get_left_child,
    get_split_bin,
    get_split_feature,
    pack_split,
)
from tallyboost.exceptions import TallyboostError
from tallyboost.model.tree import EMPTY_BITSETS, Tree
from tallyboost.sketch.binning import BinMapper


def fetch_tree(
    device: Device, table: NodeTable, bin_mapper: BinMapper, node_count: int | None
) -> Callable[[], Tree]:
    """Start copying the first `node_count` nodes of `table` (all, if None) from `device`.

    The returned function waits for the copy, and decodes it with the thresholds of `bin_mapper`.
    """
    saved_fields = device.xp.ascontiguousarray(table.nodes[:SAVED_FIELD_COUNT, :node_count])
    get_nodes = device.to_host_async(saved_fields)
    get_quantization = device.to_host_async(table.quantization)
    words = table.bitsets[: None if node_count is None else 2 * node_count + BITSET_WORDS]
    get_words = device.to_host_async(words) if bin_mapper.encodings else lambda: EMPTY_BITSETS
    return lambda: _decode_tree(get_nodes(), get_words(), get_quantization(), bin_mapper.thresholds)


def get_breadth_first_order(packed_splits: np.ndarray) -> np.ndarray:
    """Return the reachable nodes of `packed_splits` by depth, from left to right.

    It is not compiled, since a GPU job would initialize Numba's CPU target for this alone.
    """
    left_children, order = get_left_child(packed_splits).tolist(), [0]
    for node in order:
        if left := left_children[node]:
            order += left, left + 1
    return np.fromiter(order, np.int64, len(order))


def _decode_tree(
    nodes: np.ndarray, words: np.ndarray, quantization: np.ndarray, thresholds: np.ndarray
) -> Tree:
    """Renumber `nodes` breadth first, so that the tree does not depend on allocation order."""
    nodes = nodes.take(get_breadth_first_order(nodes[BEST_SPLIT]), axis=1)
    splits, is_internal = nodes[BEST_SPLIT], nodes[BEST_SPLIT] != 0
    value, gain = nodes[LEAF_VALUE:].astype(np.int32).view(np.float32)
    if quantization[HAS_OVERFLOW] or not np.isfinite(value).all():
        raise TallyboostError(
            f"The gradients overflowed float32 in tree {quantization[TREE_NUMBER]:.0f}. "
            "Scale down the labels, the weights or the learning_rate."
        )
    features, is_categorical = get_split_feature(splits), splits & CATEGORICAL_FLAG != 0
    bitsets = EMPTY_BITSETS
    if is_categorical.any():
        word_indices = np.add.outer(2 * get_left_child(splits), range(BITSET_WORDS))
        bitsets = words[word_indices] * is_categorical[:, None]
    return Tree(
        left=((2 * np.cumsum(is_internal) - 1) * is_internal).astype(np.int32),
        feature=features.astype(np.int32),
        threshold=thresholds[features, get_split_bin(splits)] * (is_internal & ~is_categorical),
        missing_left=(splits & 1).astype(bool),
        value=value,
        gain=gain,
        cover=nodes[SUM_HESSIAN] * quantization[HESSIAN_STEP],
        bitsets=bitsets,
    )


def encode_tree(tree: Tree, bin_mapper: BinMapper) -> tuple[np.ndarray, np.ndarray]:
    """Return the `packed_splits` and `bitsets` of `tree`, which was grown with `bin_mapper`."""
    left, feature = tree.left.astype(np.int64), tree.feature.astype(np.int64)
    low, width = np.zeros_like(left), bin_mapper.thresholds.shape[1]
    for shift in reversed(range(width.bit_length())):  # a binary search, vectorized over nodes
        probe = np.minimum(low + (1 << shift), width - 1)
        low = np.where(bin_mapper.thresholds[feature, probe] < tree.threshold, probe, low)
    flags = tree.missing_left + CATEGORICAL_FLAG * bin_mapper.is_categorical_split[feature]
    splits = pack_split(left, feature, 2 * (low + 1) + flags)
    bitsets = np.zeros(2 * len(left) + BITSET_WORDS, np.int64)
    if len(tree.bitsets):
        bitsets[np.add.outer(2 * left[left > 0], range(BITSET_WORDS))] = tree.bitsets[left > 0]
    return np.where(left, splits, tree.value.view(np.uint32)), bitsets
