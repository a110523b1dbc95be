"""Column sampling by tree, level and node, and interaction constraints."""

from __future__ import annotations

import numpy as np

from tallyboost.devices.math import hash_uint32
from tallyboost.devices.primitives import (
    WARP_SIZE,
    Array,
    Scalar,
    WorkRange,
    get_lane_id,
    iter_warp_items,
    warp_broadcast_last,
    warp_kernel,
    warp_prefix_sum,
)
from tallyboost.engine.trees.node_table import (
    BEST_SPLIT,
    NODE_DEPTH,
    PARENT,
    PATH_HASH,
    TREE_NUMBER,
    get_split_feature,
)
from tallyboost.engine.trees.params import (
    INTERACTION_MASKS,
    LEVEL_FEATURE_COUNT,
    NODE_FEATURE_COUNT,
    SEED,
    TREE_FEATURE_COUNT,
)


def permute_index(index: Scalar, count: Scalar, seed: Scalar) -> Scalar:
    """Map `index` through the pseudorandom permutation of range(`count`) that `seed` selects."""
    bits = 1
    while 1 << bits < count:
        bits += 1
    while True:  # cycle walking: repeat a permutation of 2**bits until the result is in range
        for hash_round in range(3):
            salt = np.int64(hash_uint32(seed + hash_round))
            index = (index * (salt >> 10 | 1) + salt) & ((1 << bits) - 1)
            index ^= index >> ((bits + 1) >> 1)
        if index < count:
            return (index + np.int64(hash_uint32(seed + 3))) % count


def compute_tree_seed(params: Array, quantization: Array, salt: int) -> Scalar:
    """Hash the seed in `params`, the tree number in `quantization`, and `salt`."""
    seed = np.int64(hash_uint32(np.int64(params[SEED])))
    seed = np.int64(hash_uint32(seed + np.int64(quantization[TREE_NUMBER])))
    return np.int64(hash_uint32(seed + salt))


@warp_kernel
def sample_features(
    span: WorkRange,
    bin_counts: Array,
    params: Array,
    quantization: Array,
    feature_indices: Array,
    offsets: Array,
) -> None:
    """Sample the tree's features from the tree's seed. Launched with one item.

    Reads `bin_counts` (all features,). Writes the int64 arrays `feature_indices` (sampled,), in
    ascending order, and `offsets` (layers, sampled + 1), each feature's first histogram bin.
    """
    total = len(bin_counts)
    for _ in iter_warp_items(span):
        seed, count, bin_end = compute_tree_seed(params, quantization, -1), 0, 0
        for start in range(0, total, WARP_SIZE):
            feature = start + get_lane_id()
            sampled = feature < total and permute_index(feature, total, seed) < len(feature_indices)
            count += warp_prefix_sum(np.int64(sampled))
            bin_end += warp_prefix_sum(bin_counts[feature] if sampled else 0)
            if sampled:
                feature_indices[count - 1] = feature
                for layer in range(len(offsets)):
                    offsets[layer, count] = offsets[layer, 0] + bin_end
            count, bin_end = warp_broadcast_last(count), warp_broadcast_last(bin_end)


def is_feature_sampled(
    nodes: Array, node: int, position: int, params: Array, quantization: Array
) -> bool:
    """Return whether the level and node samples of `node` both contain the feature at `position`
    in the tree's sample. `params` has the sample sizes, and `quantization` the tree number."""
    tree_size = np.int64(params[TREE_FEATURE_COUNT])
    level_size = np.int64(params[LEVEL_FEATURE_COUNT])
    if level_size < tree_size:
        seed = compute_tree_seed(params, quantization, nodes[NODE_DEPTH, node])
        position = permute_index(position, tree_size, seed)
    if position < level_size and params[NODE_FEATURE_COUNT] < level_size:
        seed = compute_tree_seed(params, quantization, nodes[PATH_HASH, node])
        position = permute_index(position, level_size, seed)
    return position < params[NODE_FEATURE_COUNT]


def is_interaction_allowed(nodes: Array, node: int, feature: int, constraints: Array) -> bool:
    """Return whether a group in `constraints` has `feature` and all split features above `node`."""
    for word in range(INTERACTION_MASKS, constraints.shape[1]):
        groups, ancestor = constraints[feature, word], node
        while groups and ancestor:
            ancestor = nodes[PARENT, ancestor]
            groups &= constraints[get_split_feature(nodes[BEST_SPLIT, ancestor]), word]
        if groups:
            return True
    return constraints.shape[1] == INTERACTION_MASKS
