"""Computes each numeric feature's cuts, independently of which worker read which block."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tallyboost.collective.communicator import Communicator
from tallyboost.engine.dataset.loader import ShardLoader
from tallyboost.sketch.binning import get_max_value_bins
from tallyboost.sketch.summary import MergeTree, QuantileSummary


def compute_global_cuts(loader: ShardLoader, max_bin: int) -> np.ndarray:
    """Scan `loader` and return each numeric feature's cuts for `max_bin`. Collective call.

    The int64 result has a row of keys per feature, padded with the feature's missing key.
    """
    groups = loader.split_features(loader.schema.numeric_features)
    cuts = [_compute_cuts(loader, features, max_bin) for features in groups]
    return np.concatenate([np.empty((0, get_max_value_bins(max_bin) - 1), np.int64), *cuts])


def _compute_cuts(loader: ShardLoader, features: Sequence[str], max_bin: int) -> np.ndarray:
    device, communicator = loader.device, loader.communicator
    schema = loader.schema.select_features(features, loader.schema.roles)
    block_count, bin_count = loader.shard.total_block_count, get_max_value_bins(max_bin)
    is_float64 = schema.numeric_dtypes == "float64"
    trees = [MergeTree(device, block_count) for _ in schema.key_groups]
    for block in loader.scan_features(features):
        weights = block.weights
        for tree, keys, group in zip(trees, block.keys, schema.key_groups, strict=True):
            summary = QuantileSummary.from_blocks(
                device, keys, weights, block.offsets, max_bin, is_float64[group]
            )
            tree.add_blocks(block.index, len(block.offsets) - 1, summary)
    cuts = np.empty((len(features), bin_count - 1), np.int64)
    for group, tree in zip(schema.key_groups, trees, strict=True):
        size, count = communicator.world_size, len(group)
        slices = [slice(count * rank // size, count * (rank + 1) // size) for rank in range(size)]
        if size > 1:
            tree = _scatter_summaries(communicator, tree, slices, block_count)
        local_features = group[slices[communicator.rank]]
        local_cuts = tree.get_root().compute_cuts(device, bin_count, is_float64[local_features])
        cuts[group] = np.concatenate(communicator.all_gather(device.to_host(local_cuts)))
    return cuts


def _scatter_summaries(
    communicator: Communicator, tree: MergeTree, slices: Sequence[slice], block_count: int
) -> MergeTree:
    """Merge the features `slices[rank]` on each rank, so that no worker receives all of them."""
    device = communicator.device
    messages = [
        {
            node: [device.to_host(array[features]) for array in summary.arrays]
            for node, summary in tree.subtrees.items()
        }
        for features in slices
    ]
    merged = MergeTree(device, block_count)
    for message in communicator.all_to_all(messages):
        for (level, index), arrays in message.items():
            merged.add_subtree(level, index, QuantileSummary(*map(device.xp.array, arrays)))
    return merged
