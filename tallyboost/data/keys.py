"""Order-preserving integer keys, by which all values are sorted, binned and compared.

A float32 maps to an int32 and every other dtype to an int64, so no value loses precision. The
maximum integer encodes a missing value, which therefore sorts last.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from tallyboost.devices import Device
from tallyboost.devices.primitives import (
    WARP_SIZE,
    Array,
    WorkRange,
    get_lane_id,
    iter_warp_items,
    warp_kernel,
)

KEY_CHUNK_ROWS = 1024  # small enough to transpose a row-major matrix within the cache


def get_missing_key(dtype: DTypeLike) -> int:
    """Return the key of a missing value in the integer `dtype`."""
    return int(np.iinfo(dtype).max)


@warp_kernel
def copy_keys(
    span: WorkRange,
    source: Array,
    start: int,
    row_count: int,
    infinity: int,
    missing_key: int,
    target: Array,
    features: Array,
    offset: int,
) -> None:
    """Copy `source[i, start : start + row_count]` to `target[features[i], offset:]`.

    `source` and `target` are (features, rows), both int32 or both int64; `features` is int64.
    Unless `infinity` is 0, `source` has the bit patterns of floats, which are converted to keys.
    -0.0 and 0.0 get the same key.
    """
    for item in iter_warp_items(span):
        feature, low = item % len(features), item // len(features) * KEY_CHUNK_ROWS
        values = source[feature, start + low : start + min(low + KEY_CHUNK_ROWS, row_count)]
        destination = target[features[feature], offset + low :]
        for row in range(get_lane_id(), len(values), WARP_SIZE):
            bits = values[np.uint64(row)]
            magnitude = bits & missing_key
            key = missing_key if magnitude > infinity else -magnitude if bits < 0 else magnitude
            destination[np.uint64(row)] = key if infinity else bits


def write_keys(
    device: Device,
    source: Array,
    start: int,
    row_count: int,
    is_float: bool,
    target: Array,
    features: Array,
    offset: int,
) -> None:
    """Copy `source[i, start : start + row_count]` to `target[features[i], offset:]` on `device`.

    If `is_float`, `source` has the bit patterns of floats, which are converted to keys.
    """
    infinity = int(np.array(np.inf, f"f{source.itemsize}").view(source.dtype)) if is_float else 0
    arguments = source, start, row_count, infinity, get_missing_key(source.dtype), target, features
    item_count = len(features) * -(-row_count // KEY_CHUNK_ROWS)
    cost = min(row_count, KEY_CHUNK_ROWS) // 8
    device.run_kernel(copy_keys, item_count, *arguments, offset, cost=cost)


def floats_to_keys(device: Device, values: Array) -> Array:
    """Overwrite the contiguous float matrix `values` with its keys, and return an integer view."""
    keys = values.view(f"i{values.dtype.itemsize}")
    write_keys(device, keys, 0, keys.shape[1], True, keys, device.xp.arange(len(keys)), 0)
    return keys


def host_floats_to_keys(floats: np.ndarray) -> np.ndarray:
    """Return the keys of `floats`, none NaN. For small arrays, this avoids loading a kernel."""
    magnitudes = np.abs(floats).view(f"i{floats.itemsize}")
    return np.where(floats < 0, -magnitudes, magnitudes)


def keys_to_values(keys: np.ndarray, dtype: str) -> np.ndarray:
    """Decode the `keys` of a feature of `dtype`."""
    if dtype.startswith("float"):
        return keys_to_floats(keys.astype(f"i{np.dtype(dtype).itemsize}"))
    return (keys ^ -(1 << 63)).view(np.uint64) if dtype == "uint64" else keys


def keys_to_floats(keys: np.ndarray) -> np.ndarray:
    """Decode int32 or int64 `keys` to floats, with NaN for missing values."""
    magnitudes = np.abs(keys).view(f"f{keys.dtype.itemsize}")
    return np.where(keys < 0, -magnitudes, magnitudes)
