"""Casts columns to a feature's dtype, on the device where they are stored."""

from __future__ import annotations

import contextlib

import numpy as np
import pyarrow as pa

from tallyboost.data.dtypes import TEXT, ArrowColumn, decode_column, infer_dtype
from tallyboost.data.value_ids import (
    compute_decimal_ids,
    compute_float_ids,
    compute_unsigned_ids,
    hash_digits,
    widen_decimals,
)
from tallyboost.devices.primitives import Array

Ratio = tuple[int, int]  # numerator, denominator
INT64_MIN, MISSING_KEY = -(1 << 63), (1 << 63) - 1
KEY_VERSION = 2  # of the rule that `compute_value_ids` applies
VERSIONED_DTYPES = ("float32", "float64", "uint64", "timestamp")  # whose ids depend on the version
_FLOAT_DTYPES = ("float32", "float64")
_TICKS_PER_DAY = {"s": 86_400, "ms": 86_400_000, "us": 86_400_000_000, "ns": 86_400_000_000_000}


def cast_column(column: ArrowColumn, dtype: str, is_prediction: bool = False) -> Array:
    """Apply `cast_values` for `dtype` to `column`. See `_convert_decimals` for `is_prediction`."""
    column = decode_column(column)
    if pa.types.is_decimal(column.type):
        column = _convert_decimals(widen_decimals(column), dtype, is_prediction)
    values, missing, scale = _to_primitive(column, dtype)
    return cast_values(values, missing, dtype, scale)


def _convert_decimals(column: pa.Array, dtype: str, is_prediction: bool) -> pa.Array:
    """Exact integers where `dtype` and the values allow, else the nearest float64 values.

    Arrow's cast can miss the nearest float by an ulp or two, and models of format version 2 have
    its results as thresholds. Values below a threshold go left, so with `is_prediction` the larger
    of the two results is used, which goes right of either.
    """
    if dtype in ("int64", "uint64"):
        with contextlib.suppress(pa.ArrowInvalid):
            return column.cast(dtype)
    approximate = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
    scale, factor = column.type.scale, 10.0**column.type.scale
    unscaled = np.rint(approximate * factor)
    nearest = unscaled / factor  # correctly rounded if both operands are exact
    if (is_inexact := np.abs(unscaled) >= (2.0**48 if 0 <= scale <= 22 else 0)).any():
        texts = column.filter(is_inexact).cast(pa.large_string())
        nearest[is_inexact] = texts.cast(pa.float64()).to_numpy()
    use_larger = is_prediction and dtype == "float64"
    return pa.array(np.maximum(nearest, approximate) if use_larger else nearest)


def cast_values(values: Array, missing: Array | None, dtype: str, scale: Ratio = (1, 1)) -> Array:
    """Cast `values` to floats with NaN where `missing`, or for a non-float `dtype`, to int64 keys.

    Keys are multiplied by `scale`.
    """
    if dtype in _FLOAT_DTYPES:
        with np.errstate(over="ignore", invalid="ignore"):  # a file may contain signalling NaNs
            values = values.astype(dtype, copy=False)
        return values if missing is None else np.where(missing, np.dtype(dtype).type("nan"), values)
    if values.dtype.kind == "f":
        is_nan = np.isnan(values)
        missing = is_nan if missing is None else missing | is_nan
        values = _floor_floats(np.where(is_nan, 0, values).astype(np.float64), dtype)
    keys = _rescale(_to_signed_keys(values, dtype), scale)
    return keys if missing is None else np.where(missing, MISSING_KEY, keys)


def compute_value_ids(column: ArrowColumn, key_version: int = KEY_VERSION) -> pa.Array:
    """Return the ids of `column` under `key_version`: binary for text, otherwise int64.

    Equal values of any type have the same id.
    """
    column = decode_column(column)
    dtype = infer_dtype(column.type)
    if dtype == TEXT:
        return column.cast(pa.large_binary())
    if key_version == 1:
        return _compute_version_1_ids(column)
    if pa.types.is_decimal(column.type):
        return compute_decimal_ids(column)
    values, missing, scale = _to_primitive(
        column, dtype if dtype in ("timestamp", "duration") else "int64"
    )
    if values.dtype.kind == "f":
        with np.errstate(invalid="ignore"):  # a file may contain signalling NaNs
            ids, missing = compute_float_ids(values.astype(np.float64)), np.isnan(values)
    elif dtype == "uint64":
        ids = compute_unsigned_ids(values)
    else:
        ids = _rescale(values.astype(np.int64), scale)
        if scale[1] > 1 and (has_nanoseconds := ids * scale[1] != values).any():
            ids[has_nanoseconds] = hash_digits(values[has_nanoseconds])
    return pa.array(ids, mask=missing)


def _compute_version_1_ids(column: pa.Array) -> pa.Array:
    """Frozen: the category encodings of saved models depend on it."""
    if pa.types.is_decimal(column.type):  # a float would merge long ids
        short = column.type.scale == 0 and column.type.precision <= 18
        column = column.cast(pa.int64() if short else pa.string())
    if infer_dtype(column.type) == TEXT:
        return column.cast(pa.large_binary())
    dtype = infer_dtype(column.type)
    values, missing, scale = _to_primitive(
        column, dtype if dtype in ("timestamp", "duration") else "int64"
    )
    if values.dtype.kind != "f":
        return pa.array(_rescale(values.astype(np.int64), scale), mask=missing)
    values = values.astype(np.float64)
    is_missing = np.isnan(values) if missing is None else np.isnan(values) | missing
    is_integer = (values == np.floor(values)) & (np.abs(values) < 2.0**63)
    ids = np.where(
        is_integer, np.where(is_integer, values, 0).astype(np.int64), values.view(np.int64)
    )
    return pa.array(ids, mask=is_missing)


def _to_primitive(column: pa.Array, dtype: str) -> tuple[Array, Array | None, Ratio]:
    """Return the primitive values, the null mask, and the ratio that converts to `dtype`'s unit."""
    source_type, scale = column.type, (1, 1)
    if pa.types.is_temporal(source_type):
        unit = getattr(source_type, "unit", "ms")
        ticks = 1 if source_type == pa.date32() else _TICKS_PER_DAY[unit]
        target_ticks = _TICKS_PER_DAY["us" if dtype == "timestamp" else "ns"]
        scale = max(target_ticks // ticks, 1), max(ticks // target_ticks, 1)
        column = column.view(pa.int32() if source_type.bit_width == 32 else pa.int64())
    elif not (pa.types.is_integer(source_type) or source_type in (pa.float32(), pa.float64())):
        column = column.cast(pa.int8() if source_type == pa.bool_() else pa.float64())
    if not column.null_count or pa.types.is_floating(column.type):
        return column.to_numpy(zero_copy_only=False), None, scale
    return column.fill_null(0).to_numpy(), column.is_null().to_numpy(zero_copy_only=False), scale


def _floor_floats(values: Array, dtype: str) -> Array:
    """Floor `values`. For an integer threshold t, x < t exactly when floor(x) < t."""
    if dtype == "uint64":
        return np.floor(values).clip(0, np.nextafter(2.0**64, 0)).astype(np.uint64)
    return np.floor(values).clip(INT64_MIN, np.nextafter(2.0**63, 0)).astype(np.int64)


def _to_signed_keys(values: Array, dtype: str) -> Array:
    """Convert integer `values` to int64 keys, saturating at MISSING_KEY - 1."""
    if dtype == "uint64":
        unsigned = values if values.dtype == np.uint64 else np.maximum(values.astype(np.int64), 0)
        return np.minimum(unsigned.view(np.int64) ^ INT64_MIN, MISSING_KEY - 1)
    if values.dtype.itemsize < 8:
        return values.astype(np.int64)
    return np.minimum(values, MISSING_KEY - 1).astype(np.int64, copy=False)


def _rescale(keys: Array, scale: Ratio) -> Array:
    numerator, denominator = scale
    if numerator > 1:
        return keys.clip(-(MISSING_KEY // numerator), (MISSING_KEY - 1) // numerator) * numerator
    return keys // denominator if denominator > 1 else keys
