"""The sizes of the node table and histogram pool that a tree can require."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tallyboost.engine.trees.grow_policy import NODES_PER_LEAF, RESERVED_NODES_PER_LEAF
from tallyboost.engine.trees.node_table import NODE_FIELD_COUNT

MAX_BATCH_PAIRS = 1024
BYTES_PER_BIN = 16
BYTES_PER_CANDIDATE = 80


@dataclass(frozen=True)
class TreeCapacity:
    """The dimensions of a `NodeTable`, and the schedule that they allow."""

    node_count: int
    pair_count: int  # sibling pairs in a batch
    slot_count: int  # histograms in the pool
    fits_one_batch: bool  # whether each level fits in one batch, so a tree takes max_depth batches
    speculation_limit: int = 0  # the node count at which best-first growth stops speculating

    def estimate_bytes(self, bin_count: int, feature_count: int, has_categorical: bool) -> int:
        """Estimate the memory for histograms of `bin_count` bins over `feature_count` features.

        With `has_categorical`, each histogram in the batch also has a sorted copy and sort keys.
        """
        histogram_count = self.slot_count + 3 * self.pair_count * has_categorical
        candidate_bytes = 2 * self.pair_count * feature_count * BYTES_PER_CANDIDATE
        node_bytes = self.node_count * (NODE_FIELD_COUNT + 2) * 8
        return histogram_count * bin_count * BYTES_PER_BIN + candidate_bytes + node_bytes


def iter_capacities(max_depth: int, max_leaves: int, row_count: int) -> Iterator[TreeCapacity]:
    """Yield, by decreasing batch size, capacities that suffice for any tree on `row_count` rows
    within `max_depth` and `max_leaves` (0 for unlimited)."""
    leaf_count = 1 << min(max_depth, row_count.bit_length())
    max_slots = min(1 << min(max_depth - 1, 40), leaf_count)  # histograms live at one time
    max_pairs = max(min(1 << min(max_depth, 40) >> 2, leaf_count), 1)  # in the widest level
    is_best_first = 0 < max_leaves < leaf_count
    pair_count = min(max_pairs, MAX_BATCH_PAIRS, max_leaves // 2 if is_best_first else max_pairs)
    while pair_count:
        if is_best_first:
            # Pending splits are leaves of a tree with fewer than `max_leaves` splits.
            slot_count = min(max_leaves // 2 + 1 + pair_count, max_slots)
            node_count, reserved = NODES_PER_LEAF * max_leaves, RESERVED_NODES_PER_LEAF * max_leaves
            limit = node_count - reserved if node_count < 2 * leaf_count else 4 * node_count
            yield TreeCapacity(
                min(node_count, 2 * leaf_count), pair_count, slot_count, False, limit
            )
        else:
            # A stack that is popped `pair_count` at a time grows by at most that many per level.
            slot_count = min(pair_count * (max_depth - pair_count.bit_length() + 1), max_slots)
            fits_one_batch = pair_count == max_pairs and max_depth <= 24
            yield TreeCapacity(2 * leaf_count, pair_count, slot_count, fits_one_batch)
        pair_count //= 2
