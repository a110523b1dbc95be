"""Predicts from a matrix or a single row, without the overhead of opening a data source."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from tallyboost.data.dtypes import infer_dtype
from tallyboost.data.key_encoder import KeyEncoder, StackedColumns
from tallyboost.data.schema import NUMBER_DTYPES
from tallyboost.data.time_zones import is_naive_timestamp
from tallyboost.devices.base import as_host_array
from tallyboost.devices.primitives import Array
from tallyboost.io.conversion import is_compatible_dtype
from tallyboost.io.matrix_input import ARROW_CONVERSION_ERRORS, check_matrix, to_lossless_scalar
from tallyboost.io.sharding import compute_block_rows, count_block_columns
from tallyboost.predictor.base import BasePredictor, MatrixPredictor

PRIMITIVE_NUMBER_TYPES = {float, int, bool, type(None), np.float32, np.float64, np.int32, np.int64}
PARAMETRIC_TYPES = (Decimal, pa.Scalar)


class InplacePredictor:
    """Fast paths for `predictor`. Each returns None for input that needs the general path."""

    def __init__(self, predictor: BasePredictor) -> None:
        self.predictor, self._device = predictor, predictor.device
        self._schema = schema = predictor.fitted.input_schema
        self._encoder = KeyEncoder(self._device, schema)
        # Features with equal traits, and values of one type, are encoded together.
        self._traits = []
        self._indices_by_dtype: dict[str, list[int]] = {}
        for index, (name, dtype) in enumerate(schema.dtype_by_name.items()):
            metadata, is_categorical = schema.get_metadata(name), name in schema.categorical_set
            traits = dtype, metadata.requires_time_zone, is_categorical, metadata.key_version
            self._traits.append(traits)
            self._indices_by_dtype.setdefault(dtype, []).append(index)
        self._is_numeric = not schema.categorical_set and set(schema.dtypes) <= set(NUMBER_DTYPES)
        self._float_dtype = "float32" if set(schema.dtypes) == {"float32"} else "float64"
        self._matrix_predictors: dict[str, MatrixPredictor | None] = {}

    def predict_matrix(self, matrix: Array, output: str) -> Array | None:
        """Return `output` for `matrix`, of shape (rows, features)."""
        schema, xp = self._schema, self._device.xp
        check_matrix(matrix, schema)
        if not self._is_numeric or matrix.dtype.kind not in "biuf" or np.ma.is_masked(matrix):
            return None
        matrix = np.asarray(matrix) if isinstance(matrix, np.ndarray) else matrix  # no subclass
        dtype = self._select_float_dtype(matrix)
        is_contiguous = matrix.flags.c_contiguous or matrix.flags.f_contiguous
        is_direct = is_contiguous and matrix.dtype == dtype and isinstance(matrix, xp.ndarray)
        if is_direct and (matrix_predictor := self._get_matrix_predictor(dtype)):
            return matrix_predictor(matrix, output)
        step = compute_block_rows(count_block_columns(schema))
        starts = range(0, len(matrix) or 1, step)
        parts = [self._predict_batch(matrix[start : start + step], output) for start in starts]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def predict_row(self, row: Mapping, output: str) -> Array | None:
        """Return `output` for `row`, which maps feature names to scalars."""
        if self._schema.roles.offset:
            return None
        try:
            values = [row[name] for name in self._schema.features]
            is_primitive = self._is_numeric and set(map(type, values)) <= PRIMITIVE_NUMBER_TYPES
            if is_primitive and self._get_matrix_predictor(self._float_dtype):
                return self._predict_batch(np.array([values], np.float64), output)
            block = self._encoder.encode_block(1, self._stack_values(values))
        except (KeyError, *ARROW_CONVERSION_ERRORS):
            return None
        return self.predictor.predict(block, output)

    def predict_frame(self, frame: Any, output: str) -> Array | None:
        """Return `output` for a pandas `frame` of one row."""
        names = list(map(str, frame.columns.tolist()))
        row = dict(zip(names, frame.to_numpy(object)[0], strict=True))
        return self.predict_row(row, output) if len(row) == len(names) else None

    def _select_float_dtype(self, matrix: Array) -> str:
        return "float32" if matrix.dtype == np.float32 else self._float_dtype

    def _get_matrix_predictor(self, dtype: str) -> MatrixPredictor | None:
        if dtype not in self._matrix_predictors:
            matrix_predictor = self.predictor.create_matrix_predictor(dtype)
            self._device.synchronize()  # later calls may use other streams
            self._matrix_predictors[dtype] = matrix_predictor
        return self._matrix_predictors[dtype]

    def _predict_batch(self, matrix: Array, output: str) -> Array:
        predictor, dtype = self.predictor, self._select_float_dtype(matrix)
        if matrix_predictor := self._get_matrix_predictor(dtype):
            with np.errstate(over="ignore"):
                floats = matrix.astype(dtype, order="C", copy=False)
            return matrix_predictor(self._device.xp.asarray(floats), output)
        columns = as_host_array(matrix).T
        native = columns.dtype.newbyteorder("=") if columns.itemsize <= 8 else np.float64
        stacks = []
        for indices in self._indices_by_dtype.values():
            array = pa.array(columns[indices].astype(native, copy=False).ravel())
            stacks.append(([self._schema.features[i] for i in indices], array))
        return predictor.predict(self._encoder.encode_block(len(matrix), stacks), output)

    def _stack_values(self, values: list[Any]) -> Iterator[StackedColumns]:
        """Group a row's `values` into the fewest arrays that preserve the type of each value."""
        groups: defaultdict[tuple, dict[str, Any]] = defaultdict(dict)
        scalars = map(to_lossless_scalar, values)
        for name, traits, value in zip(self._schema.features, self._traits, scalars, strict=True):
            # These have parameters, such as a scale or a time zone, that an array would unify.
            is_parametric = isinstance(value, PARAMETRIC_TYPES) or getattr(value, "tzinfo", None)
            groups[traits, type(value), name if is_parametric else None][name] = value
        for ((dtype, requires_time_zone, *_), *_), group in groups.items():
            array = pa.array(list(group.values()), from_pandas=True)
            lacks_time_zone = requires_time_zone and is_naive_timestamp(array.type)
            if lacks_time_zone or not is_compatible_dtype(infer_dtype(array.type), dtype):
                raise TypeError  # the general path converts the value, or reports the error
            yield list(group), array
