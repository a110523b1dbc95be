"""Validates a matrix, or one row as a dict, and converts it to an Arrow table."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from tallyboost.data.dtypes import get_library_name
from tallyboost.data.schema import FeatureSchema
from tallyboost.devices.base import as_host_array
from tallyboost.devices.primitives import Array
from tallyboost.exceptions import TallyboostError

ARROW_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)


def is_matrix(data: object) -> bool:
    """Whether `data` is a NumPy or CuPy array."""
    return isinstance(data, np.ndarray) or get_library_name(data) == "cupy"


def coerce_to_frame(data: Any, schema: FeatureSchema) -> Any:
    """A table of `schema`'s features if `data` is a matrix or a dict, and otherwise `data`."""
    if is_matrix(data):
        check_matrix(data, schema)
        return build_arrow_table(zip(schema.features, as_host_array(data).T, strict=True))
    if isinstance(data, Mapping):
        _check_row(data, schema)
        return build_arrow_table((str(name), [to_lossless_scalar(data[name])]) for name in data)
    return data


def to_lossless_scalar(value: Any) -> Any:
    """`value` in a type that Arrow converts exactly.

    Arrow would drop the nanoseconds of pandas' times, and reject an integer beyond int64.
    """
    type_name = type(value).__name__
    if type_name == "Timedelta":
        return value.to_timedelta64()
    if type_name == "Timestamp" and value.nanosecond:
        return pa.scalar(value.value, pa.timestamp("ns", value.tz))
    if type(value) is int and not -(2**63) <= value < 2**63:
        return np.uint64(value) if 0 < value < 2**64 else Decimal(value)
    return value


def build_arrow_table(columns: Iterable[tuple[str, Any]]) -> pa.Table:
    """A table of `columns`, which are pairs of a name and values."""
    arrays = {}
    for name, values in columns:
        try:
            arrays[name] = pa.array(values, from_pandas=True)
        except ARROW_CONVERSION_ERRORS:  # rejected by name only if it is used
            arrays[name] = pa.nulls(len(values), pa.struct([("mixed values", pa.null())]))
    return pa.table(arrays)


def _check_row(row: Mapping, schema: FeatureSchema) -> None:
    for name in schema.features:
        value = row.get(name)
        if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
            raise TallyboostError(
                f"A dict is one row, so {name!r} must be one value. For many rows, pass a frame."
            )


def check_matrix(matrix: Array, schema: FeatureSchema) -> None:
    """Raise unless `matrix` can supply all the columns of `schema`."""
    if matrix.ndim != 2 or matrix.shape[1] != len(schema.features):
        raise TallyboostError(
            f"An array must have the shape (rows, {len(schema.features)}), with columns in the "
            f"order of model.features, not {matrix.shape}."
        )
    if schema.roles.offset:
        raise TallyboostError(
            f"An array cannot contain the offset column {schema.roles.offset!r}. Pass a frame."
        )
