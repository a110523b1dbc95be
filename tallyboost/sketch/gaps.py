"""Device functions that find wide gaps in a column's sorted keys, such as next to a sentinel.

Quantiles miss a rare value, so a summary retains the keys on both sides of such a gap, and a cut is
made there. A gap is wide if it exceeds both the column's `scale` and half of its distance from the
median.
"""

from __future__ import annotations

import math

import numpy as np

from tallyboost.devices.math import bits_to_float
from tallyboost.devices.primitives import Array, Scalar

INTEGER_KEYS, FLOAT32_KEYS, FLOAT64_KEYS = range(3)  # key types
MAX_GAPS = 4  # on each side of the median
SCALE_QUANTILE_COUNT = 16
GAP_SCALE_FACTOR = 4.0  # gives 0.8 deviations of a normal column, or a quarter of a uniform one
SortedColumn = tuple[Array, int, int]  # ascending keys, the non-missing count, and the key type


def key_to_float64(key: Scalar, key_type: int) -> float:
    """Return the value that `key`, of `key_type`, represents."""
    if key_type == INTEGER_KEYS:
        return np.float64(key)
    magnitude = np.int64(abs(key))
    if key_type == FLOAT32_KEYS:
        value = np.float64(bits_to_float(magnitude))
    else:
        value = np.int64(magnitude).view(np.float64)
    return -value if key < 0 else value


def get_distance(column: SortedColumn, first: int, second: int) -> float:
    """Return the distance between the values at indices `first` and `second` of `column`."""
    keys, _, key_type = column
    if keys[first] == keys[second]:  # the difference of two infinities is NaN
        return 0.0
    return abs(key_to_float64(keys[first], key_type) - key_to_float64(keys[second], key_type))


def float64_to_bits(value: float) -> Scalar:
    """Reinterpret the float64 `value` as int64."""
    return np.float64(value).view(np.int64)


def estimate_scale(column: SortedColumn) -> float:
    """Estimate the scale of `column` from the distances between its inner quantiles.

    Their geometric mean is robust to a gap. A mean of float bits computes it on any machine alike.
    """
    last, total, count = column[1] - 1, 0, 0
    for index in range(1, SCALE_QUANTILE_COUNT - 1):
        low = last * index // SCALE_QUANTILE_COUNT
        width = get_distance(column, low, last * (index + 1) // SCALE_QUANTILE_COUNT)
        if 0 < width < math.inf:
            total, count = total + float64_to_bits(width) // 256, count + 1
    if count:
        return GAP_SCALE_FACTOR * np.int64(total // count * 256).view(np.float64)
    return get_distance(column, min(1, last), max(last - 1, 0)) / GAP_SCALE_FACTOR


def find_gap(column: SortedColumn, median: int, scale: float, start: int, direction: int) -> int:
    """Return the index of the first key beyond a wide gap in `column`, or -1 if there is none.

    The search begins at index `start`, in `direction` 1 or -1. `median` is an index too.
    """
    end = column[1] if direction > 0 else -1
    while True:
        min_width = max(scale, get_distance(column, start, median) / 2)
        inner, outer = start, end
        while abs(outer - inner) > 1:
            middle = (inner + outer) >> 1
            if get_distance(column, middle, start) > min_width:
                outer = middle
            else:
                inner = middle
        if outer == end:
            return -1
        if get_distance(column, outer, inner) > max(scale, get_distance(column, inner, median) / 2):
            return outer
        start = outer


def list_gaps(column: SortedColumn, max_count: int, gaps: Array) -> int:
    """Write to `gaps` the lower indices of up to `max_count` gaps per side; return their count."""
    median, scale, count = column[1] // 2, estimate_scale(column), 0
    for side in range(2):
        outer = median
        for _ in range(max_count):
            outer = find_gap(column, median, scale, outer, 2 * side - 1)
            if outer < 0:
                break
            gaps[count], count = outer - side, count + 1
    return count
