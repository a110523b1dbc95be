"""The public interface to the quantile summary that training uses."""

from __future__ import annotations

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from tallyboost.data.keys import floats_to_keys, get_missing_key, keys_to_floats
from tallyboost.devices import open_device
from tallyboost.devices.primitives import Array
from tallyboost.exceptions import TallyboostError
from tallyboost.sketch.summary import QuantileSummary


@dataclass(frozen=True)
class Sketch:
    """A summary of each column of a table. It stays on its device; results are NumPy arrays."""

    summary: QuantileSummary
    dtype: np.dtype
    max_bin: int
    device: str

    @property
    def total(self) -> np.ndarray:
        """Each column's total weight, excluding missing values."""
        return self._to_host(self.summary.ranks[:, -1])

    @property
    def error(self) -> np.ndarray:
        """For each column, an upper bound on the error of `rank`, as a weight."""
        return self._to_host(self.summary.errors)

    def merge(self, other: Sketch) -> Sketch:
        """Return the sketch of the rows of both this sketch and `other`."""
        if other._signature != self._signature:
            raise TallyboostError(
                "Only sketches with the same columns, dtype, max_bin and device can merge: "
                f"got {self._signature} and {other._signature}."
            )
        with open_device(self.device) as device:
            merged = self.summary.merge(device, other.summary)
        return Sketch(merged, self.dtype, self.max_bin, self.device)

    def rank(self, values: Any, column: int = 0) -> np.ndarray:
        """Return the weight in `column` at or below each of `values`."""
        retained = self._to_values(self.summary.keys[column])
        ranks = np.append(0.0, self._to_host(self.summary.ranks[column]))
        return ranks[np.searchsorted(retained, values, side="right")]

    def quantile(self, fractions: Any, column: int = 0) -> np.ndarray:
        """Return the smallest retained value of `column` whose rank reaches each of `fractions`."""
        retained = self._to_values(self.summary.keys[column])
        if not len(retained):
            raise TallyboostError(f"column={column} has no values with positive weight.")
        ranks = self._to_host(self.summary.ranks[column])
        indices = np.searchsorted(ranks, np.multiply(fractions, ranks[-1]))
        return retained[np.where(np.less(fractions, 1), np.minimum(indices, len(retained) - 1), -1)]

    def cuts(self) -> list[np.ndarray]:
        """Return, for each column, the lower bounds of its second and later bins."""
        with open_device(self.device) as device:
            return [self._to_values(row) for row in self.summary.compute_cuts(device, self.max_bin)]

    @property
    def _signature(self) -> tuple[int, str, int, str]:
        return len(self.summary.keys), self.dtype.name, self.max_bin, self.device

    def _to_host(self, array: Array) -> np.ndarray:
        return array.get() if self.device == "cuda" else array

    def _to_values(self, keys: Array) -> np.ndarray:
        present = self._to_host(keys[keys != get_missing_key(keys.dtype)])
        return keys_to_floats(present) if self.dtype.kind == "f" else present


def summarize(
    values: Any,
    weights: Any = None,
    *,
    query_weights: Any = None,
    query_sizes: Any = None,
    max_bin: int = 256,
) -> Sketch:
    """Sketch the vector `values`, or each column of a matrix, on its device, for `max_bin` bins.

    NaN is missing. A row's weight is `weights[row]` times its query's entry in `query_weights`. The
    rows of a query are contiguous, and `query_sizes` counts them.
    """
    if not 2 <= max_bin <= 1 << 16:
        raise TallyboostError(f"max_bin must be from 2 to 65536, not {max_bin}.")
    device_type = "cuda" if hasattr(values, "__cuda_array_interface__") else "cpu"
    with open_device(device_type) as device:
        xp = device.xp
        values = xp.asarray(values)
        dtype = _get_storage_dtype(values)
        keys = xp.array(values[None] if values.ndim == 1 else values.T, dtype, order="C")
        if dtype.kind == "f":
            keys = floats_to_keys(device, keys)
        if weights is not None:
            weights = _validate_weights(xp, weights, len(values), "weights")
        if query_weights is not None or query_sizes is not None:
            row_weights = _expand_query_weights(xp, query_weights, query_sizes, len(values))
            weights = row_weights if weights is None else weights * row_weights
        summary = QuantileSummary.from_keys(device, keys, weights, max_bin, dtype == np.float64)
        return Sketch(summary, dtype, max_bin, device_type)


def _get_storage_dtype(values: Array) -> np.dtype:
    if values.ndim in (1, 2):
        for dtype in (np.float32, np.float64) if values.dtype.kind == "f" else (np.int64,):
            if np.can_cast(values.dtype, dtype):
                return np.dtype(dtype)
    raise TallyboostError(
        "values must be a vector or matrix of floats, or of integers that fit int64, "
        f"not {values.dtype} with shape {values.shape}."
    )


def _validate_weights(xp: ModuleType, weights: Any, count: int, name: str) -> Array:
    weights = xp.asarray(weights, np.float64)
    if weights.shape != (count,) or not bool(((weights >= 0) & (weights < 1e150)).all()):
        raise TallyboostError(f"{name} must be {count} numbers from 0 to 1e150.")
    return weights


def _expand_query_weights(xp: ModuleType, weights: Any, sizes: Any, row_count: int) -> Array:
    if weights is None or sizes is None:
        raise TallyboostError("query_weights and query_sizes must be passed together.")
    sizes = xp.asarray(sizes)
    if int(sizes.sum()) != row_count or bool((sizes < 0).any()):
        raise TallyboostError(f"query_sizes must be counts that add up to the {row_count} rows.")
    queries = xp.searchsorted(xp.cumsum(sizes), xp.arange(row_count), side="right")
    return _validate_weights(xp, weights, len(sizes), "query_weights")[queries]
