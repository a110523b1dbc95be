"""Encodes blocks as the row buffers that a linear model reads.

"dense_values" has the dense features in row-major order. "sparse_entries" has int32 pairs of a
weight index and the bits of a value, and "row_ends" has the end offset of each row's pairs.
"squared_norm" is each row's squared L2 norm.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tallyboost.data.block import Block
from tallyboost.data.schema import FeatureSchema
from tallyboost.data.sparse_rows import SparseRows
from tallyboost.data.values import INT64_MIN, MISSING_KEY
from tallyboost.devices import Device
from tallyboost.devices.math import bits_to_float, float_to_bits
from tallyboost.devices.primitives import (
    WARP_SIZE,
    Array,
    Function,
    Kernel,
    Scalar,
    WorkRange,
    get_lane_id,
    iter_warp_items,
    prefetch,
    warp_kernel,
    warp_reduce_sum,
)
from tallyboost.model.linear import LinearFeatures, truncate_keys

FLOAT_CODE, SIGNED_CODE, UNSIGNED_CODE = range(3)
MAX_RAW_VALUE = 1e140  # larger magnitudes count as missing, since their squares would overflow
MAX_SCALED_VALUE = 1e12  # standardized values are clipped to this magnitude
ROW_PREFETCH_DISTANCE = 32  # in values
MASK_HASH_THRESHOLD = 2**32 // 10  # training rows with a lower hash have their categories masked
u = np.uint64


class SparseInput(NamedTuple):
    """The categorical and sparse features of a block."""

    categories: Array  # int32 (vocabularies, rows): weight indices, or -1 if masked
    offsets: Array  # these three are the arrays of `SparseRows`
    indices: Array
    values: Array
    lookup: Array  # int32 (max index + 2, 2): weight index and bits of 1 / scale; zeros if unseen


def decode_value32(key: Scalar, code: Scalar) -> Scalar:
    """Decode a 32-bit `key` to float64, or NaN if missing. `code` is unused."""
    return np.float64(bits_to_float(abs(key) | key & -(1 << 31)))


def decode_value64(key: Scalar, code: Scalar) -> Scalar:
    """Decode a 64-bit `key`, whose dtype has `code`, to float64, or NaN if missing."""
    if code == FLOAT_CODE or key == MISSING_KEY:
        return np.int64(abs(key) | key & INT64_MIN).view(np.float64)
    return np.float64(key) if code == SIGNED_CODE else np.float64(u(key ^ INT64_MIN))


decode_value: Function = decode_value32


def bind_value_decoder(kernel: Kernel, keys: Array) -> Kernel:
    """Specialize `kernel` with the `decode_value` for the width of `keys`."""
    return kernel.specialize(decode_value=decode_value32 if keys.itemsize == 4 else decode_value64)


def get_dtype_codes(schema: FeatureSchema, group: np.ndarray) -> np.ndarray:
    """Return the dtype code of each feature in `group`, an element of `schema.key_groups`."""
    dtypes = schema.numeric_dtypes[group]
    integer_codes = np.where(dtypes == "uint64", UNSIGNED_CODE, SIGNED_CODE)
    return np.where(np.strings.startswith(dtypes, "float"), FLOAT_CODE, integer_codes)


@warp_kernel
def write_dense_rows(
    span: WorkRange,
    keys: Array,
    fields: Array,
    scaling: Array,
    targets: Array,
    width: int,
    dense: Array,
    norms: Array,
) -> None:
    """Standardize (features, rows) `keys` into float32 `dense`, and add to float32 (rows) `norms`.

    `fields` is int64 (features, 3): dtype code, dense index, and missing indicator index or 0.
    `scaling` is float64 (features, 2): centre and reciprocal scale. Row r is written to row
    `targets[r]` (int64) of `dense`, which is flat (rows * `width`).
    """
    for row in iter_warp_items(span):
        first, norm = targets[u(row)] * width, np.float32(0)
        for index in range(get_lane_id(), len(keys), WARP_SIZE):
            feature = u(index)
            prefetch(keys, index * keys.shape[1] + row + ROW_PREFETCH_DISTANCE)
            value = decode_value(keys[feature, u(row)], fields[feature, 0])
            is_present = abs(value) < MAX_RAW_VALUE
            value = (value - scaling[feature, 0]) * scaling[feature, 1] if is_present else 0.0
            if abs(value) > MAX_SCALED_VALUE:
                value = MAX_SCALED_VALUE if value > 0 else -MAX_SCALED_VALUE
            dense[u(first + fields[feature, 1])] = value
            norm += np.float32(value) * np.float32(value)
            if fields[feature, 2]:
                dense[u(first + fields[feature, 2])] = np.float32(0 if is_present else 1)
                norm += np.float32(0 if is_present else 1)
        norm = warp_reduce_sum(norm)
        if get_lane_id() == 0:
            norms[targets[u(row)]] += norm


@warp_kernel
def write_sparse_rows(
    span: WorkRange, source: SparseInput, targets: Array, ends: Array, entries: Array, norms: Array
) -> None:
    """Write the int32 `entries` of each row of `source`, and add to float32 (rows) `norms`.

    Row r ends at entry `ends[targets[r]]`. Both arrays are int64 (rows).
    """
    categories, offsets, indices, values, lookup = source
    for row in iter_warp_items(span):
        low, high, norm = offsets[row], offsets[row + 1], np.float32(0)
        first = ends[targets[row]] - (high - low) - len(categories)
        for index in range(get_lane_id(), len(categories), WARP_SIZE):
            entries[u(2 * (first + index))] = max(categories[index, row], 0)
            indicator = np.float32(categories[index, row] >= 0)
            entries[u(2 * (first + index) + 1)] = float_to_bits(indicator)
        for index in range(low + get_lane_id(), high, WARP_SIZE):
            prefetch(lookup, 2 * indices[u(min(index + ROW_PREFETCH_DISTANCE, len(indices) - 1))])
            key = u(min(indices[u(index)], len(lookup) - 1))
            value = values[u(index)] * bits_to_float(lookup[key, 1])
            value = min(max(value, np.float32(-MAX_SCALED_VALUE)), np.float32(MAX_SCALED_VALUE))
            position = 2 * (first + len(categories) + index - low)
            entries[u(position)], entries[u(position + 1)] = lookup[key, 0], float_to_bits(value)
            norm += value * value
        norm = warp_reduce_sum(norm)
        if get_lane_id() == 0:
            norms[targets[row]] += norm + np.float32(len(categories))


class LinearRowEncoder:
    """Encodes blocks of `schema` as `features`, on `device`.

    `weight_indices` has the weight index of each encoded feature; it is the identity for dense
    ones. An unseen category reads its vocabulary's extra weight in `LinearModel.scoring_weights`. A
    training row has one only if its weight is 0, and with `is_training` reads the null's weight
    instead. In `masked_vocabularies`, the categories of a tenth of the rows are masked.
    """

    def __init__(
        self,
        device: Device,
        schema: FeatureSchema,
        features: LinearFeatures,
        weight_indices: np.ndarray,
        is_training: bool = False,
        masked_vocabularies: Sequence[int] = (),
    ) -> None:
        self._device, self._features, xp = device, features, device.xp
        self.masked_vocabularies = masked_vocabularies
        self.has_sparse = bool(features.vocabularies or schema.sparse_columns)
        flags = (len(features.centres) + np.cumsum(features.has_missing) - 1) * features.has_missing
        scaling = np.stack([features.centres, 1 / features.scales], axis=1)
        self._groups = []
        for group in schema.key_groups:
            fields = np.stack([get_dtype_codes(schema, group), group, flags[group]], 1)
            self._groups.append((xp.asarray(fields), xp.asarray(scaling[group])))
        self._vocabularies = []
        for index, vocabulary in enumerate(features.vocabularies):
            indices = weight_indices[features.offsets[index] : features.offsets[index + 1]].copy()
            unseen, keys = features.offsets[-1] + index, xp.asarray(vocabulary.keys)
            if is_training or vocabulary.row_counts is None:
                unseen = int(indices[-1])
            elif vocabulary.row_counts and not vocabulary.row_counts[-1]:  # training had no null
                indices[-1] = unseen
            self._vocabularies.append((keys, vocabulary.hash_bits, xp.asarray(indices), unseen))
        self._lookup = xp.zeros((int(features.indices.max(initial=0)) + 2, 2), np.int32)
        pairs = [weight_indices[features.offsets[-2] :], (1 / features.index_scales).view(np.int32)]
        self._lookup[xp.asarray(features.indices)] = xp.asarray(np.stack(pairs, 1), np.int32)

    def encode_block(
        self, block: Block, order: Array | None = None, row_hashes: Array | None = None
    ) -> dict[str, Array]:
        """Return the buffers of `block`, permuted by `order`. Masking needs uint32 `row_hashes`."""
        device, xp = self._device, self._device.xp
        row_count, width = block.row_count, self._features.dense_count
        targets = xp.arange(row_count)
        if order is not None:
            targets[order] = xp.arange(row_count)
        dense = device.allocate_scratch((row_count * width,), np.float32)
        norms = xp.ones(row_count, np.float32)
        for keys, group in zip(block.keys, self._groups, strict=True):
            args = keys, *group, targets, width, dense, norms
            kernel = bind_value_decoder(write_dense_rows, keys)
            device.run_kernel(kernel, row_count, *args, cost=len(keys))
        if not self.has_sparse:
            return {"dense_values": dense, "squared_norm": norms}
        sparse = block.sparse or SparseRows.empty(row_count)
        offsets, indices, values = map(xp.asarray, (sparse.offsets, sparse.indices, sparse.values))
        lengths = xp.diff(offsets) + len(self._vocabularies)
        ends = xp.cumsum(lengths if order is None else lengths[order])
        entry_count = len(indices) + row_count * len(self._vocabularies)
        entries = device.allocate_scratch((2 * entry_count,), np.int32)
        categories = self._lookup_categories(block)
        for index in self.masked_vocabularies:
            assert row_hashes is not None
            categories[index] = xp.where(row_hashes < MASK_HASH_THRESHOLD, -1, categories[index])
        source = SparseInput(categories, offsets, indices, values, self._lookup)
        buffers, cost = (targets, ends, entries, norms), 1 + len(entries) // max(row_count, 1)
        device.run_kernel(write_sparse_rows, row_count, source, *buffers, cost=cost)
        return {
            "dense_values": dense,
            "squared_norm": norms,
            "row_ends": ends,
            "sparse_entries": entries,
        }

    def _lookup_categories(self, block: Block) -> Array:
        """Return int32 (vocabularies, rows): the weight index of each category."""
        xp = self._device.xp
        categories = xp.empty((len(self._vocabularies), block.row_count), np.int32)
        for index, (keys, bits, indices, unseen) in enumerate(self._vocabularies):
            truncated = truncate_keys(block.category_keys[index], bits)
            positions = xp.searchsorted(keys, truncated)
            categories[index] = xp.where(keys[positions] == truncated, indices[positions], unseen)
        return categories
