"""Converts feature values to the key matrices of a block, for scans and in-place predictions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tallyboost.data.block import Block
from tallyboost.data.categories import hash_column
from tallyboost.data.dtypes import ArrowColumn
from tallyboost.data.keys import floats_to_keys
from tallyboost.data.schema import FeatureSchema
from tallyboost.data.values import cast_column
from tallyboost.devices.base import Device
from tallyboost.devices.primitives import Array

# Features with one dtype and key version, and their concatenated columns.
type StackedColumns = tuple[Sequence[str], pa.Array]


class EncodedFeatures(NamedTuple):
    """The values of several features, and their destination in a block."""

    matrix_index: int  # in `schema.key_groups`, or its length for categorical features
    feature_indices: tuple[int, ...]  # rows of that matrix
    bits: Array  # (features, rows): keys, or the bit patterns of floats
    is_float: bool


class KeyEncoder:
    """Encodes the features of `schema` for blocks on `device`. Thread-safe."""

    def __init__(self, device: Device, schema: FeatureSchema) -> None:
        self._device, self._schema = device, schema
        groups = [[schema.numeric_features[i] for i in g.tolist()] for g in schema.key_groups]
        matrices = [*groups, schema.categorical_features]
        self._matrix_indices = {name: i for i, names in enumerate(matrices) for name in names}
        self._rows = {name: row for names in matrices for row, name in enumerate(names)}
        self._heights = list(map(len, matrices))
        self._key_dtypes = [*map(schema.get_group_dtype, schema.key_groups), np.dtype(np.int64)]
        is_float = np.strings.startswith(schema.numeric_dtypes, "float")
        self._float_counts = [int(is_float[g].sum()) for g in schema.key_groups]  # floats are first

    def encode_column(self, name: str, column: ArrowColumn) -> tuple[np.ndarray, pa.Array | None]:
        """Return the floats or keys of feature `name`, and if categorical, its distinct ids.

        The type of `column` must be compatible with the feature's dtype.
        """
        schema = self._schema
        if name in schema.categorical_set:
            return hash_column(column, schema.get_metadata(name).key_version)
        return cast_column(column, schema.dtype_by_name[name], not schema.is_new), None

    def upload_features(self, names: Sequence[str], values: Array) -> EncodedFeatures:
        """Copy encoded (features, rows) `values` of one dtype to the device, for `write_keys`."""
        index, rows = self._locate_features(names)
        bits = self._device.to_device(values).view(self._key_dtypes[index])
        return EncodedFeatures(index, tuple(rows), bits, values.dtype.kind == "f")

    def encode_block(self, row_count: int, stacks: Iterable[StackedColumns]) -> Block:
        """Return a block without roles, of `row_count` rows of all features in `stacks`.

        This is the fast path for few rows. It assembles each matrix on the host, so it needs one
        upload and at most one kernel per matrix.
        """
        shapes = zip(self._heights, self._key_dtypes, strict=True)
        matrices = [np.empty((height, row_count), dtype) for height, dtype in shapes]
        for names, array in stacks:
            index, rows = self._locate_features(names)
            bits = self.encode_column(names[0], array)[0].view(self._key_dtypes[index])
            matrices[index][rows] = bits.reshape(len(rows), row_count)
        *keys, category_keys = map(self._device.xp.asarray, matrices)
        for matrix, count in zip(keys, self._float_counts, strict=True):
            if count:
                floats_to_keys(self._device, matrix[:count].view(f"f{matrix.itemsize}"))
        return Block(0, 0, row_count, keys, category_keys, {}, None)

    def _locate_features(self, names: Sequence[str]) -> tuple[int, list[int]]:
        """Return the index of the matrix that has all of `names`, and their rows in it."""
        return self._matrix_indices[names[0]], list(map(self._rows.__getitem__, names))
