"""Encodes a categorical feature for trees: as its category index, target statistics, or both.

Each encoded feature is a uint8 bin; 0 is missing. Null is a category if it occurs in training.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tallyboost.data.categories import Category
from tallyboost.data.values import MISSING_KEY
from tallyboost.devices import Device
from tallyboost.devices.math import hash_uint32
from tallyboost.devices.primitives import Array, Scalar, WorkRange, iter_thread_items, kernel

FOLD_COUNT = 8
NULL_KEY = MISSING_KEY & -FOLD_COUNT  # sorts after the keys of all other categories
COMMON_MASK_SALT = 0x5BD1E995
u = np.uint64


@dataclass(frozen=True, eq=False)
class CategoryEncoding:
    """The encoded features of one categorical column."""

    column: str
    keys: np.ndarray  # of the categories, ascending
    # Only if they are few; the first encoded feature is then the category's index.
    categories: tuple[Category | None, ...] | None
    target_bins: np.ndarray  # (statistics, categories): target statistics, as 255 quantiles
    # (statistics, FOLD_COUNT, categories): the same without each fold, for training on that fold.
    out_of_fold_bins: np.ndarray = field(
        default_factory=lambda: np.empty((0, FOLD_COUNT, 0), np.uint8)
    )
    unseen_bins: tuple[int, ...] = ()  # each feature's bin for a category not in `keys`; default 0
    mask_fraction: float = 0.0  # of the training rows, whose category is treated as unseen

    @property
    def feature_count(self) -> int:
        return (self.categories is not None) + len(self.target_bins)

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.target_bins.nbytes + self.out_of_fold_bins.nbytes

    def is_equivalent(self, other: CategoryEncoding) -> bool:
        """Return whether `other` encodes rows identically at prediction time."""
        names = "column", "categories", "unseen_bins"
        arrays = (self.keys, other.keys), (self.target_bins, other.target_bins)
        has_same_fields = all(getattr(self, name) == getattr(other, name) for name in names)
        return has_same_fields and all(np.array_equal(*pair) for pair in arrays)


def get_categorical_split_mask(
    numeric_count: int, encodings: Sequence[CategoryEncoding]
) -> np.ndarray:
    """Flag the features that are split by set, among `numeric_count` and those of `encodings`."""
    flags = [e.categories is not None and i == 0 for e in encodings for i in range(e.feature_count)]
    return np.array([False] * numeric_count + flags, bool)


def is_masked(row_hash: Scalar, salt: int, limit: int) -> bool:
    """Return whether either hash of `row_hash` is below `limit`; one uses the feature's `salt`.

    Half of the masked rows are common to all features, as a new session has several new ids.
    """
    return min(hash_uint32(row_hash ^ salt), hash_uint32(row_hash ^ COMMON_MASK_SALT)) < limit


class LookupTables(NamedTuple):
    """A `CategoryEncoding` on a device."""

    keys: Array  # int64 (categories,)
    target_bins: Array  # uint8 (statistics, categories)
    out_of_fold_bins: Array  # uint8 (statistics, FOLD_COUNT, categories), or empty
    unseen_bins: Array  # uint8 (features,)
    mask_salt: int
    mask_limit: int


@kernel
def look_up_categories(
    span: WorkRange, row_keys: Array, folds: Array, tables: LookupTables, bins: Array
) -> None:
    """Encode int64 (rows,) `row_keys` as uint8 (features, rows) `bins`.

    `folds` is uint32 (rows,), from `assign_folds`, for training rows; otherwise it is empty.
    """
    keys, target_bins, out_of_fold_bins, unseen_bins, mask_salt, mask_limit = tables
    first_statistic = len(bins) - len(target_bins)
    for index in iter_thread_items(span):
        row, category, remaining = u(index), 0, len(keys)
        key = row_keys[row] & -FOLD_COUNT
        while remaining > 1:  # branchless, because the comparison is unpredictable
            half = remaining >> 1
            category += half * (keys[u(category + half)] <= key)
            remaining -= half
        is_known = remaining > 0 and keys[u(category)] == key
        if folds.size and is_masked(folds[row], mask_salt, mask_limit):
            is_known = False
        if first_statistic:
            bins[0, row] = category + 1 if is_known else unseen_bins[0]
        for statistic in range(len(target_bins)):
            target_bin = unseen_bins[first_statistic + statistic]
            if is_known and folds.size and out_of_fold_bins.size:
                target_bin = out_of_fold_bins[statistic, folds[row] & FOLD_COUNT - 1, u(category)]
            elif is_known:
                target_bin = target_bins[statistic, u(category)]
            bins[first_statistic + statistic, row] = target_bin


class CategoryEncoder:
    """Applies `encodings` on `device`. `columns` names the rows of a block's `category_keys`."""

    def __init__(
        self, device: Device, columns: Sequence[str], encodings: Sequence[CategoryEncoding]
    ) -> None:
        self._device, self._encodings = device, encodings
        self._column_indices = {name: index for index, name in enumerate(columns)}
        self._tables = [_upload_tables(device, encoding) for encoding in encodings]

    def encode_categories(self, category_keys: Array, folds: Array | None = None) -> Array:
        """Return the uint8 (features, rows) bins of `category_keys`. Training rows have `folds`."""
        xp, row_count, offset = self._device.xp, category_keys.shape[1], 0
        bins = xp.empty((sum(e.feature_count for e in self._encodings), row_count), np.uint8)
        folds = xp.empty(0, np.uint32) if folds is None else folds
        for encoding, tables in zip(self._encodings, self._tables, strict=True):
            row_keys = category_keys[self._column_indices[encoding.column]]
            arguments = row_keys, folds, tables, bins[offset : offset + encoding.feature_count]
            self._device.run_kernel(look_up_categories, row_count, *arguments, cost=8)
            offset += encoding.feature_count
        return bins


def _upload_tables(device: Device, encoding: CategoryEncoding) -> LookupTables:
    unseen_bins = np.array(encoding.unseen_bins or [0] * encoding.feature_count, np.uint8)
    arrays = encoding.keys, encoding.target_bins, encoding.out_of_fold_bins, unseen_bins
    mask = zlib.crc32(encoding.column.encode()), int(encoding.mask_fraction / 2 * 2**32)
    return LookupTables._make([*map(device.xp.asarray, arrays), *mask])
