"""A tree ensemble as flat tables for kernels, and the device functions that read them.

A split reads a *slot*: an encoded feature in which missing values have the minimum key if they go
left, so each step is one comparison. Keys are compared as int64, with 32-bit keys in the upper
half. The trees of an output are traversed in groups, to overlap the latency of loads.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tallyboost.devices.primitives import Array, Function, Scalar
from tallyboost.model.tree import EMPTY_BITSETS, TreeEnsemble

TREES_PER_GROUP = 8
# The fields of a group. Its node indices are relative to GROUP_BASE.
GROUP_BASE, GROUP_DEPTH, GROUP_OUTPUT, GROUP_ROOTS = range(4)
MIN_WIDE_KEY, MISSING_WIDE_KEY = -(1 << 63), (1 << 63) - 1
COMPACT_FIELD_BITS = 16  # the bits of each half of a compact link: the next node, then the slot
MAX_COMPACT_NODES = 1 << COMPACT_FIELD_BITS  # nodes in a group
GATHER_COST_RATIO = 6  # a CPU's cost of gathering one key, relative to reading one sequentially
HAS_CATEGORICAL = IS_FLOAT_INPUT = IS_32_BIT = PREDICT_LEAVES = False
u = np.uint64  # an unsigned index skips Numba's wraparound check


class NodeTables(NamedTuple):
    """The arrays of a `PackedEnsemble` that traversal reads, on a device."""

    slot_codes: Array  # int32 (slots,)
    table: Array  # int64 (nodes,) if compact, else (2 * nodes,)
    leaf_values: Array  # float32 (nodes,)
    groups: Array  # int64 (groups, GROUP_ROOTS + TREES_PER_GROUP)
    bitsets: Array  # int64 (4 * (categorical splits + 1),)


class FlatMatrix(NamedTuple):
    """A (rows, features) matrix of keys or floats, whose strides are in elements."""

    bits: Array  # int32 or int64 (rows * features,)
    row_stride: int
    feature_stride: int


def flatten_matrix(matrix: Array) -> FlatMatrix:
    """Return a view of the C- or F-ordered `matrix`."""
    dtype = f"i{matrix.itemsize}"
    if matrix.flags.c_contiguous:
        return FlatMatrix(matrix.reshape(-1).view(dtype), matrix.shape[1], 1)
    return FlatMatrix(matrix.T.reshape(-1).view(dtype), 1, len(matrix))


def widen_keys(keys: np.ndarray) -> np.ndarray:
    """Convert int32 `keys` to int64, preserving their order and the missing key."""
    return keys.astype(np.int64) << 32 | 0xFFFFFFFF


class PackedEnsemble:
    """The tables of `ensemble`, in host memory. Per-node arrays concatenate the trees."""

    def __init__(self, ensemble: TreeEnsemble, is_vectorized: bool) -> None:
        """`is_vectorized` means that sequential reads of keys are much cheaper than gathers."""
        self._ensemble, schema = ensemble, ensemble.schema
        self.node_counts = np.array([len(tree.left) for tree in ensemble.trees], np.int64)
        encoded = np.arange(len(schema.numeric_features), len(ensemble.is_categorical_split))
        is_32_bit = np.append(schema.numeric_dtypes == "float32", encoded >= 0)
        left, feature = ensemble.concat_field("left"), ensemble.concat_field("feature")
        is_split, tree_starts = left > 0, np.cumsum(self.node_counts) - self.node_counts
        is_categorical = ensemble.is_categorical_split[feature] & is_split

        key_rows = np.argsort(np.concatenate([*schema.key_groups, encoded]))
        codes = 2 * key_rows[feature] + (ensemble.concat_field("missing_left") & ~is_categorical)
        slots = np.zeros(len(left), np.int64)
        cover = ensemble.concat_field("cover")
        slots[is_split] = self._assign_slots(codes[is_split], cover[is_split], is_vectorized)

        node_count = self._assign_groups()
        local_indices = np.arange(len(left)) - np.repeat(tree_starts, self.node_counts)
        roots = np.repeat(self.roots, self.node_counts)
        bases = self.groups[self.tree_slots // TREES_PER_GROUP, GROUP_BASE]
        self.node_indices = np.repeat(bases, self.node_counts) + roots + local_indices
        max_group_size = np.diff(self.groups[:, GROUP_BASE], append=node_count).max(initial=0)
        fits = max(max_group_size, 2 * len(self.slot_codes)) <= MAX_COMPACT_NODES
        self.is_compact = bool(is_32_bit.all() and fits)
        field_bits = COMPACT_FIELD_BITS if self.is_compact else 2 * COMPACT_FIELD_BITS
        links = (
            (roots + np.where(is_split, left, local_indices)) << field_bits
            | is_categorical << field_bits - 1
            | slots
        )

        # A key above the limit goes right. A categorical limit indexes its bitset's first word.
        max_left = np.maximum(ensemble.concat_field("threshold"), MIN_WIDE_KEY + 1) - 1
        max_left[is_categorical] = 4 * np.arange(is_categorical.sum())
        limits = np.where(is_32_bit[feature], widen_keys(max_left), max_left)
        limits[~is_split] = MISSING_WIDE_KEY
        # Each group's node 0 is a padding leaf: adding -0.0 leaves a sum bitwise unchanged.
        self.leaf_values = np.full(node_count, -0.0, np.float32)
        self.leaf_values[self.node_indices] = ensemble.concat_field("value")
        table = np.tile(np.array([MISSING_WIDE_KEY, 0]), (node_count, 1))
        table[self.node_indices, 0], table[self.node_indices, 1] = limits, links
        self.table = table[:, 0] >> 32 << 32 | table[:, 1] if self.is_compact else table.ravel()
        bitsets = [
            t.bitsets[ensemble.is_categorical_split[t.feature] & (t.left > 0)]
            for t in ensemble.trees
            if len(t.bitsets)
        ]
        self.bitsets = np.concatenate([EMPTY_BITSETS, *bitsets, np.zeros((1, 4), np.int64)]).ravel()
        self.has_categorical = bool(is_categorical.any())

    def _assign_slots(
        self, codes: np.ndarray, cover: np.ndarray, is_vectorized: bool
    ) -> np.ndarray:
        """Return each split's slot. A code is 2 * key row, plus 1 if missing values go left."""
        used, slots = np.unique(codes, return_inverse=True)
        feature_count, sides = len(self._ensemble.is_categorical_split), 1 + int((used & 1).any())
        is_cheaper = is_vectorized and feature_count * sides <= GATHER_COST_RATIO * len(used)
        self.is_dense = is_cheaper or not len(used)
        if self.is_dense:
            all_codes = np.add.outer(range(sides), 2 * np.arange(feature_count))
            self.slot_codes = all_codes.ravel().astype(np.int32)
            return (codes & 1) * feature_count + (codes >> 1)
        # Sort by descending cover, since a GPU caches only the first slots in shared memory.
        order = np.argsort(-np.bincount(slots, cover))
        self.slot_codes = used[order].astype(np.int32)
        return np.argsort(order)[slots]

    def _assign_groups(self) -> int:
        """Assign each tree to a slot of a group. Returns the node count, including padding."""
        ensemble, output_count = self._ensemble, self._ensemble.objective.output_count
        group_count = -(-ensemble.round_count // TREES_PER_GROUP)  # per output
        trees = np.arange(len(ensemble.trees))
        first_slots = ensemble.get_output_index(trees) * group_count * TREES_PER_GROUP
        self.tree_slots = first_slots + ensemble.get_round_index(trees)
        sizes, depths = np.zeros((2, output_count * group_count, TREES_PER_GROUP), np.int64)
        sizes.flat[self.tree_slots] = self.node_counts
        depths.flat[self.tree_slots] = [tree.depth for tree in ensemble.trees]
        roots, lengths = (1 + sizes.cumsum(axis=1) - sizes) * (sizes > 0), 1 + sizes.sum(axis=1)
        outputs = np.repeat(range(output_count), group_count)
        fields = lengths.cumsum() - lengths, depths.max(axis=1), outputs
        self.groups, self.roots = np.column_stack([*fields, roots]), roots.ravel()[self.tree_slots]
        return int(lengths.sum())

    def get_specialization(self, source_dtype: np.dtype) -> dict[str, Any]:
        """Return the kernel overrides for these tables and keys or floats of `source_dtype`."""
        return {
            "load_node": load_compact_node if self.is_compact else load_wide_node,
            "HAS_CATEGORICAL": self.has_categorical,
            "IS_FLOAT_INPUT": source_dtype.kind == "f",
            "IS_32_BIT": source_dtype.itemsize == 4,
        }


def load_compact_node(table: Array, node: Scalar) -> tuple[Scalar, ...]:
    """Return the limit, slot, categorical flag and left child of `node` in `table`.

    A leaf's left child is itself. The lower half of a key is zero here, so the link in the lower
    half of the limit does not affect the comparison.
    """
    word = table[u(node)]
    slot = word & (0x7FFF if HAS_CATEGORICAL else 0xFFFF)
    return word, slot, word >> 15 & 1, np.int64(np.uint32(word) >> np.uint32(16))


def load_wide_node(table: Array, node: Scalar) -> tuple[Scalar, ...]:
    """Like `load_compact_node`, for a `table` with two words per `node`."""
    link = table[u(2 * node + 1)]
    return table[u(2 * node)], link & 0x7FFFFFFF, link >> 31 & 1, link >> 32


load_node: Function = load_compact_node


def read_slot_key(source: Array, start: Scalar, feature_stride: Scalar, code: Scalar) -> Scalar:
    """Return the int64 key of slot `code`, for the row of `source` at offset `start`."""
    return to_wide_key(source[u(start + (code >> 1) * feature_stride)], code & 1)


def to_wide_key(bits: Scalar, missing_left: Scalar) -> Scalar:
    """Convert `bits`, a key or with IS_FLOAT_INPUT a float, to the int64 key of a slot.

    A missing value becomes the minimum key if `missing_left`, and otherwise the maximum.
    """
    key = np.int64(bits)
    max_key = 0x7FFFFFFF if IS_32_BIT else MISSING_WIDE_KEY
    missing = key == max_key
    if IS_FLOAT_INPUT:
        magnitude = key & max_key
        key, missing = (
            -magnitude if key < 0 else magnitude,
            magnitude > (0x7F800000 if IS_32_BIT else 0x7FF << 52),
        )
    key = max_key ^ -np.int64(missing_left) if missing else key  # the maximum or minimum
    return key << 32 if IS_32_BIT else key


def is_right_branch(key: Scalar, limit: Scalar, is_categorical: Scalar, bitsets: Array) -> Scalar:
    """Return 1 if `key` exceeds `limit`, or if `is_categorical`, is not in its bitset; else 0."""
    right = np.int64(key > limit)
    if HAS_CATEGORICAL:  # branchless, since the branch would be unpredictable
        category = 0 if key >> 32 == 0x7FFFFFFF else key >> 32
        word = bitsets[u((limit >> 32) + (category >> 6) & -is_categorical)]
        right = right & ~is_categorical | ~word >> (category & 63) & is_categorical
    return right


def load_staged_key(row: tuple, slot: Scalar) -> Scalar:
    """Return the key of `slot`. `row` is the staged keys and the row's offset in them."""
    staged, start = row
    return staged[u(start + slot)]


load_key: Function = load_staged_key


def get_child(table: Array, base: Scalar, bitsets: Array, row: tuple, node: Scalar) -> Scalar:
    """Return the child of `node`, relative to `base`, that `row` goes to."""
    limit, slot, is_categorical, left = load_node(table, base + node)
    return left + is_right_branch(load_key(row, slot), limit, is_categorical, bitsets)


def traverse_group(
    tables: NodeTables, group: int, row: tuple, result: Array, column: Scalar
) -> None:
    """Add the leaf values of `group` for `row` to `result[output, column]`, in tree order.

    With PREDICT_LEAVES, write the leaf indices to `result[tree_slot, column]` instead.
    """
    _, table, values, groups, bitsets = tables
    fields = groups[u(group)]
    base = fields[GROUP_BASE]
    a, b = fields[GROUP_ROOTS], fields[GROUP_ROOTS + 1]
    c, d = fields[GROUP_ROOTS + 2], fields[GROUP_ROOTS + 3]
    e, f = fields[GROUP_ROOTS + 4], fields[GROUP_ROOTS + 5]
    g, h = fields[GROUP_ROOTS + 6], fields[GROUP_ROOTS + 7]
    for _ in range(fields[GROUP_DEPTH]):
        a, b = get_child(table, base, bitsets, row, a), get_child(table, base, bitsets, row, b)
        c, d = get_child(table, base, bitsets, row, c), get_child(table, base, bitsets, row, d)
        e, f = get_child(table, base, bitsets, row, e), get_child(table, base, bitsets, row, f)
        g, h = get_child(table, base, bitsets, row, g), get_child(table, base, bitsets, row, h)
    if PREDICT_LEAVES:
        for tree_slot, leaf in enumerate((a, b, c, d, e, f, g, h)):
            result[u(group * TREES_PER_GROUP + tree_slot), u(column)] = leaf
    else:
        total = result[u(fields[GROUP_OUTPUT]), u(column)]
        total = total + values[u(base + a)] + values[u(base + b)] + values[u(base + c)]
        total = total + values[u(base + d)] + values[u(base + e)] + values[u(base + f)]
        total = total + values[u(base + g)] + values[u(base + h)]
        result[u(fields[GROUP_OUTPUT]), u(column)] = total
