"""An ensemble's encoded features as float32 columns that XGBoost can split on."""

from __future__ import annotations

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from tallyboost.data.block import Block
from tallyboost.data.keys import get_missing_key, keys_to_floats
from tallyboost.data.schema import NUMBER_DTYPES, get_key_dtype
from tallyboost.devices import Device
from tallyboost.model.inspection import get_encoded_names, get_feature_encodings
from tallyboost.model.serialization.tree import (
    CATEGORY_DTYPE,
    TARGET_STATISTIC_DTYPE,
    get_encoded_dtypes,
)
from tallyboost.model.tree import TreeEnsemble
from tallyboost.sketch.category_encoding import CategoryEncoder

MAX_EXPORT_FLOAT = np.finfo(np.float32).max
MAX_FLOAT32_KEY = int(MAX_EXPORT_FLOAT.view(np.int32))
MAX_EXACT_FLOAT32_INT = 1 << 24  # float32 represents every integer up to this


class ExportedColumn:
    """Maps the `thresholds` of an encoded feature of `dtype` to distinct float32 values."""

    def __init__(self, dtype: str, thresholds: np.ndarray) -> None:
        self.dtype, missing_key = dtype, get_missing_key(get_key_dtype(dtype))
        self._missing_key = 0 if dtype in (TARGET_STATISTIC_DTYPE, CATEGORY_DTYPE) else missing_key
        self._cuts = np.unique(thresholds[thresholds != missing_key])
        nearest, order = self._round_keys(self._cuts), np.arange(len(self._cuts))
        increasing = np.maximum.accumulate(np.maximum(nearest, 1 - MAX_FLOAT32_KEY) - order)
        self._keys = np.minimum(increasing, MAX_FLOAT32_KEY + 1 - len(order)) + order
        float32_cuts = keys_to_floats(nearest.astype(np.int32))
        limit = MAX_EXPORT_FLOAT if dtype == "float32" else MAX_EXACT_FLOAT32_INT
        is_in_range = dtype in NUMBER_DTYPES and np.abs(float32_cuts).max(initial=0) < limit
        self.is_passthrough = bool(is_in_range and np.array_equal(self._keys, nearest))
        if dtype == "float64":
            # Training rounds a threshold to float32 unless the values on either side of it are
            # closer than float32's spacing, in which case XGBoost could not separate them.
            float64_cuts = keys_to_floats(self._cuts.astype(np.int64))
            self.is_passthrough &= np.array_equal(float32_cuts, float64_cuts)
        # A value just below a threshold can still round up to it.
        self.has_rounding_risk = self.is_passthrough and dtype == "float64" and len(self._cuts) > 0

    def get_split_conditions(self, thresholds: np.ndarray) -> np.ndarray:
        """Return the float32 values of `thresholds`. The missing key maps to infinity."""
        keys = np.append(self._keys, MAX_FLOAT32_KEY + 1)[np.searchsorted(self._cuts, thresholds)]
        return keys_to_floats(keys.astype(np.int32))

    def encode_keys(self, keys: np.ndarray) -> np.ndarray:
        """Map `keys` to the nearest finite float32 values on the same side of every threshold."""
        values = (keys - 1).astype(np.float32)  # XGBoost numbers categories from 0
        if self.dtype != CATEGORY_DTYPE:
            bounds = np.concatenate([[-MAX_FLOAT32_KEY], self._keys, [MAX_FLOAT32_KEY + 1]])
            interval = np.searchsorted(self._cuts, keys, "right")
            clipped = self._round_keys(keys).clip(bounds[interval], bounds[interval + 1] - 1)
            values = keys_to_floats(clipped.astype(np.int32))
        return np.where(keys == self._missing_key, np.float32("nan"), values)

    def _round_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return the keys of the float32 values that are nearest to the values of `keys`."""
        values, dtype = keys, self.dtype
        if dtype.startswith("float"):
            present = np.where(keys == self._missing_key, 0, keys)
            values = keys_to_floats(present.astype(get_key_dtype(dtype)))
        elif dtype == "uint64":
            values = (keys ^ -(1 << 63)).view(np.uint64)
        with np.errstate(over="ignore"):
            floats = values.astype(np.float32)
        magnitudes = np.minimum(np.abs(floats).view(np.int32), MAX_FLOAT32_KEY).astype(np.int64)
        return np.where(floats < 0, -magnitudes, magnitudes)


class ExportedFeatures:
    """The exported columns, in feature order. A categorical feature may have several."""

    def __init__(self, ensemble: TreeEnsemble) -> None:
        self._ensemble, is_split = ensemble, ensemble.concat_field("left") > 0
        feature = ensemble.concat_field("feature")[is_split]
        threshold = ensemble.concat_field("threshold")[is_split]
        dtypes, order = get_encoded_dtypes(ensemble).tolist(), np.argsort(feature)
        offsets = np.searchsorted(feature[order], range(1, len(dtypes)))
        thresholds = np.split(threshold[order], offsets)
        self.columns = [ExportedColumn(*pair) for pair in zip(dtypes, thresholds, strict=True)]
        self.order = np.argsort(ensemble.source_indices, kind="stable")
        self.column_indices = np.argsort(self.order)
        self.encodings = get_feature_encodings(ensemble)
        # The suffix makes XGBoost reject the raw values of a column that needs `Model.encode`.
        names = get_encoded_names(ensemble)
        suffixes = ["" if column.is_passthrough else ":encoded" for column in self.columns]
        self.names = _deduplicate_names(
            re.sub(r"[\[\]<\x00-\x1f]", "_", names[i]) + suffixes[i] for i in self.order
        )

    def get_source_features(self, indices: Iterable[int]) -> list[str]:
        """Return the names of the source columns of the encoded features `indices`."""
        names, sources = self._ensemble.schema.features, self._ensemble.source_indices
        return [names[i] for i in sorted({sources[i] for i in indices})]

    def encode_blocks(self, device: Device, blocks: Iterable[Block]) -> pa.Table:
        """Return the exported float32 columns of `blocks`, which are on the CPU `device`."""
        schema, tables = self._ensemble.schema, []
        encoder = CategoryEncoder(device, schema.categorical_features, self._ensemble.encodings)
        for block in blocks:
            encoded = encoder.encode_categories(block.category_keys).astype(np.int64)
            keys = dict(enumerate(encoded, len(schema.numeric_features)))
            for group, matrix in zip(schema.key_groups, block.keys, strict=True):
                keys.update(zip(group.tolist(), matrix, strict=True))
            arrays = [self.columns[i].encode_keys(keys[i]) for i in self.order]
            tables.append(pa.table(arrays, self.names))
        return pa.concat_tables(tables)


def _deduplicate_names(names: Iterable[str]) -> list[str]:
    unique: dict[str, None] = {}
    for name in names:
        while name in unique:
            name += "_"
        unique[name] = None
    return list(unique)
