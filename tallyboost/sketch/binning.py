"""Maps keys to bins. Bin 0 is for missing values; bin b starts at cut b - 2."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tallyboost.data.block import Block
from tallyboost.data.keys import get_missing_key
from tallyboost.data.schema import ColumnRoles, FeatureSchema, get_key_dtype
from tallyboost.devices import Device
from tallyboost.devices.primitives import (
    WARP_SIZE,
    Array,
    WorkRange,
    get_lane_id,
    iter_warp_items,
    warp_kernel,
)
from tallyboost.sketch.category_encoding import (
    CategoryEncoder,
    CategoryEncoding,
    get_categorical_split_mask,
)

BINNING_CHUNK_ROWS = 2048
SEARCH_DEPTH = 8  # a constant, so that the binary search unrolls and several rows overlap


@warp_kernel
def bin_keys(
    span: WorkRange, keys: Array, cuts: Array, features: Array, missing: int, bins: Array
) -> None:
    """Write the bins of `keys[column]` to `bins[features[column]]`; an item is a chunk of rows.

    `keys` is int32 or int64 (columns, rows), and `bins` is uint8 or uint16 (features, rows). `cuts`
    is (columns, 2**SEARCH_DEPTH), padded with `missing`, so the search has no bounds or branches.
    """
    chunk_count = (keys.shape[1] + BINNING_CHUNK_ROWS - 1) // BINNING_CHUNK_ROWS
    for item in iter_warp_items(span):
        column, start = item // chunk_count, item % chunk_count * BINNING_CHUNK_ROWS
        column_cuts = cuts[column]
        source = keys[column, start : start + BINNING_CHUNK_ROWS]
        target = bins[features[column], start : start + BINNING_CHUNK_ROWS]
        for row in range(get_lane_id(), len(source), WARP_SIZE):
            key, cut_count = source[np.uint64(row)], 0
            for step in range(SEARCH_DEPTH):
                level = SEARCH_DEPTH - 1 - step
                cut_count += int(column_cuts[np.uint64(cut_count + (1 << level))] <= key) << level
            target[np.uint64(row)] = 0 if key == missing else cut_count + 1


def get_max_value_bins(max_bin: int) -> int:
    """Return `max_bin`, less one if the missing bin would otherwise need a wider dtype."""
    return max_bin - 1 if max_bin in (1 << 8, 1 << 16) else max_bin


@dataclass(frozen=True, eq=False)
class BinMapper:
    """The encoded features that trees split on: numeric ones, then those of each encoding."""

    schema: FeatureSchema
    cuts: np.ndarray  # a row of keys for each numeric feature, padded with its missing key
    encodings: tuple[CategoryEncoding, ...] = ()

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8 if self.cuts.shape[1] < 255 else np.uint16)

    @cached_property
    def source_columns(self) -> list[str]:
        """The column of each encoded feature."""
        encoded = [e.column for e in self.encodings for _ in range(e.feature_count)]
        return [*self.schema.numeric_features, *encoded]

    @cached_property
    def is_categorical_split(self) -> np.ndarray:
        return get_categorical_split_mask(len(self.cuts), self.encodings)

    @cached_property
    def bin_counts(self) -> np.ndarray:
        """The number of bins of each encoded feature, including the missing bin."""
        counts = ((self.cuts != self._missing_keys).sum(axis=1) + 2).tolist()
        for encoding in self.encodings:
            counts += [len(encoding.keys) + 1] * (encoding.categories is not None)
            max_bins = encoding.out_of_fold_bins.max(axis=(1, 2), initial=0)
            max_bins = np.maximum(encoding.target_bins.max(axis=1, initial=0), max_bins)
            counts += (max_bins.astype(np.int64) + 1).tolist()
        return np.maximum(counts, 2)

    @cached_property
    def thresholds(self) -> np.ndarray:
        """Keys below thresholds[feature, b] are in bin b or lower. An encoding's keys are bins."""
        numeric_count, width = self.cuts.shape
        columns = max(width + 2, 256 if self.encodings else 0)
        thresholds = np.tile(np.arange(1, columns + 1), (len(self.source_columns), 1))
        thresholds[:numeric_count] = self._missing_keys
        thresholds[:numeric_count, 1 : width + 1] = self.cuts
        return thresholds

    @property
    def _missing_keys(self) -> np.ndarray:
        keys = [get_missing_key(get_key_dtype(name)) for name in self.schema.numeric_dtypes]
        return np.array(keys, np.int64)[:, None]

    def select_features(self, features: Sequence[str], roles: ColumnRoles) -> tuple[BinMapper, int]:
        """Return the mapper of `features` with `roles`, and its first encoded feature's index.

        `features` must be consecutive in the numeric features followed by the categorical ones.
        """
        schema = self.schema.select_features(features, roles)
        first = self.source_columns.index(features[0])
        cuts = self.cuts[first : first + len(schema.numeric_features)]
        encodings = tuple(e for e in self.encodings if e.column in schema.categorical_set)
        return BinMapper(schema, cuts, encodings), first


class Binner:
    """Applies `mapper` to blocks on `device`."""

    def __init__(self, device: Device, mapper: BinMapper) -> None:
        self._device, self._mapper, self._groups = device, mapper, []
        schema, width = mapper.schema, mapper.cuts.shape[1]
        self._encoder = CategoryEncoder(device, schema.categorical_features, mapper.encodings)
        depth = max((width + 1).bit_length(), SEARCH_DEPTH)
        self._kernel = bin_keys.specialize(SEARCH_DEPTH=depth)
        for features in schema.key_groups:
            dtype = schema.get_group_dtype(features)
            cuts = np.full((len(features), 1 << depth), get_missing_key(dtype), dtype)
            cuts[:, 1 : width + 1] = mapper.cuts[features]
            indices = device.xp.asarray(features)
            self._groups.append((device.xp.asarray(cuts), indices, get_missing_key(dtype)))

    def bin_block(self, block: Block, folds: Array | None) -> Array:
        """Return the (features, rows) bins of `block`. Only training rows have `folds`."""
        row_count, mapper = block.row_count, self._mapper
        bins = self._device.xp.empty((len(mapper.source_columns), row_count), mapper.dtype)
        for keys, group in zip(block.keys, self._groups, strict=True):
            item_count = len(keys) * -(-row_count // BINNING_CHUNK_ROWS)
            cost = min(row_count, BINNING_CHUNK_ROWS)
            self._device.run_kernel(self._kernel, item_count, keys, *group, bins, cost=cost)
        if mapper.encodings:
            bins[len(mapper.cuts) :] = self._encoder.encode_categories(block.category_keys, folds)
        return bins
