"""The state of a growing tree, which stays on the device until the tree is complete.

Kernels refer to the arrays of `NodeTable` by their attribute names. Their shapes and dtypes are
documented there, and not repeated on each kernel.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tallyboost.devices.base import Device
from tallyboost.devices.math import float_to_bits
from tallyboost.devices.primitives import Array, Scalar

# Compile-time flags. Kernels are specialized for each job, so unused options cost nothing.
HAS_CATEGORICAL = False  # some features have categorical splits
HAS_BOUNDS = False  # leaf weights are bounded, by max_delta_step or monotone constraints
HAS_ROW_COUNTS = False  # histograms have a second layer, which counts rows

# The rows of `nodes`, which has a column for each node. Siblings are adjacent.
PACKED_SPLIT = 0  # what the partitioner applies now: a packed split, or a packed leaf value
BEST_SPLIT = 1  # the packed split or 0; copied to PACKED_SPLIT when the node is expanded
SUM_HESSIAN = 2
LEAF_VALUE = 3  # float32 bits
SPLIT_GAIN = 4  # float32 bits
SAVED_FIELD_COUNT = 5  # a complete tree needs only the fields above
PAIR_INDEX = 5  # the node's row in `batch` if its histogram is built from rows, else -1
SLOT = 6  # the row of its histogram in the pool
NODE_DEPTH = 7
PARENT = 8
PATH_HASH = 9  # of the path from the root; unlike the node index, equal on all workers
LOWER_BOUND, UPPER_BOUND = 10, 11  # of its weight, as float64 bits
PRIORITY = 12  # of its split, in best-first growth
MIN_PRIORITY = 13  # the minimum priority on the path from the root
RANK = 14  # the number of known splits that best-first growth applies before this one
NODE_FIELD_COUNT = 15

# The columns of `batch`, which has a row for each sibling pair under evaluation. One histogram is
# built from rows; the sibling's is the parent's minus that one, and reuses the parent's slot.
BUILT_NODE, SIBLING_NODE = 0, 1  # the root's sibling is -1
BUILT_SLOT, SIBLING_SLOT = 2, 3

# The columns of `counters`.
NODE_COUNT, PAIR_COUNT, PENDING_COUNT, FREE_LIST_HEAD, FREE_LIST_TAIL = range(5)

# The elements of `quantization`. TREE_NUMBER starts at 1, and seeds all of a tree's randomness.
GRADIENT_STEP, HESSIAN_STEP, BIT_WIDTH, TREE_NUMBER, HAS_OVERFLOW = range(5)

# A packed split is an int64 of the left child, the feature and a packed threshold, which is
# 2 * (the last left bin) + (whether missing values go left). With CATEGORICAL_FLAG, the left bins
# are instead the set bits of the BITSET_WORDS words from bitsets[2 * left child].
CATEGORICAL_FLAG = 1 << 16
BITSET_WORDS = 4
FEATURE_SHIFT, CHILD_SHIFT = 17, 37
FEATURE_MASK = (1 << (CHILD_SHIFT - FEATURE_SHIFT)) - 1
CATEGORICAL_SHIFT = 2  # the bin shift that marks an unpacked split as categorical
UnpackedSplit = tuple[Scalar, Scalar, Scalar]  # uint32 left child, bin shift and threshold


def pack_split(left_child: Scalar, feature: Scalar, packed_threshold: Scalar) -> Scalar:
    """Pack `left_child`, `feature` and `packed_threshold` into an int64."""
    return (left_child << CHILD_SHIFT) | (feature << FEATURE_SHIFT) | packed_threshold


def pack_leaf(value: Scalar) -> Scalar:
    """Pack the float32 `value` into an int64 whose left child is 0."""
    return np.int64(np.uint32(float_to_bits(value)))


def get_left_child(packed_split: Scalar) -> Scalar:
    """Return the left child of `packed_split`, or 0 for a leaf."""
    return packed_split >> CHILD_SHIFT


def get_split_feature(packed_split: Scalar) -> Scalar:
    """Return the encoded feature that `packed_split` tests."""
    return (packed_split >> FEATURE_SHIFT) & FEATURE_MASK


def get_split_bin(packed_split: Scalar) -> Scalar:
    """Return the last bin that `packed_split` sends left."""
    return (packed_split >> 1) & 0x7FFF


def unpack_split(split: Scalar) -> UnpackedSplit:
    """Unpack `split`. A row goes right if its bin minus the shift exceeds the threshold.

    The comparison is unsigned, so a shift of 1 sends bin 0, the missing values, to the right.
    """
    shift = CATEGORICAL_SHIFT if HAS_CATEGORICAL and split & CATEGORICAL_FLAG else ~split & 1
    left_child = np.uint32(get_left_child(split))
    return left_child, np.uint32(shift), np.uint32(get_split_bin(split) - shift)


def select_child(split: UnpackedSplit, row_bin: Scalar, bitsets: Array) -> Scalar:
    """Return the child to which `split` (or its entry in `bitsets`) sends `row_bin`, branchless."""
    left_child, shift, threshold = split
    right = np.uint32(row_bin - shift) > threshold
    if HAS_CATEGORICAL:
        word = bitsets[np.uint64(2 * left_child + ((np.int64(row_bin) >> 6) & 3))]
        is_unset = (word >> (np.int64(row_bin) & 63)) & 1 == 0
        right = (is_unset & (shift == CATEGORICAL_SHIFT)) | (right & (shift != CATEGORICAL_SHIFT))
    return np.uint32(left_child + np.uint32(right))


def get_next_node(packed_split: Scalar, row_bin: Scalar, bitsets: Array) -> Scalar:
    """Return the child to which `packed_split` (or its entry in `bitsets`) sends `row_bin`."""
    return select_child(unpack_split(packed_split), row_bin, bitsets)


def get_unsampled_node(packed_splits: Array) -> int:
    """Return the node of unsampled rows: the last in `packed_splits`, which no tree reaches."""
    return len(packed_splits) - 1


def get_node_dtype(node_count: int) -> np.dtype:
    """Return the dtype of `row_node_ids` for a table of `node_count` nodes."""
    return np.dtype(np.uint16 if node_count <= 1 << 16 else np.uint32)


class NodeQueue(NamedTuple):
    """The arrays of `NodeTable` that schedule batches."""

    nodes: Array
    batch: Array
    counters: Array
    pending: Array
    free_slots: Array


class NodeTable:
    """Arrays on `device` for `node_count` nodes, batches of `pair_count` sibling pairs and a
    histogram pool of `slot_count` slots. All are int64 except `quantization`, which is float64."""

    def __init__(self, device: Device, node_count: int, pair_count: int, slot_count: int) -> None:
        xp, self._device = device.xp, device
        self.nodes = xp.zeros((NODE_FIELD_COUNT, node_count), np.int64)
        self.packed_splits, self.pair_indices = self.nodes[PACKED_SPLIT], self.nodes[PAIR_INDEX]
        self.pair_indices[1:] = -1
        self.bitsets = xp.zeros(2 * node_count + BITSET_WORDS, np.int64)
        self.batch = xp.zeros((pair_count, 4), np.int64)
        self.counters = xp.zeros((1, 5), np.int64)
        self.quantization = xp.zeros(5)
        self.pending = xp.zeros(slot_count, np.int64)  # a stack of split, unexpanded nodes
        self.free_slots = xp.zeros(slot_count, np.int64)  # a circular queue
        self.queue = NodeQueue(self.nodes, self.batch, self.counters, self.pending, self.free_slots)

    def read_counter(self, index: int) -> int:
        """Return column `index` of `counters`. This synchronizes with the device."""
        return int(self._device.to_host(self.counters)[0, index])
