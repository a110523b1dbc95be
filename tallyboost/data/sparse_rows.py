"""Sparse rows, which a dataset stores as a list column of indices and one of values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tallyboost.exceptions import TallyboostError

MAX_SPARSE_FEATURES = 1 << 26


@dataclass(frozen=True)
class SparseRows:
    """CSR rows in host memory. Row r has the entries from offsets[r] to offsets[r + 1]."""

    offsets: np.ndarray  # int64, from 0
    indices: np.ndarray  # int32
    values: np.ndarray  # float32

    @staticmethod
    def empty(row_count: int) -> SparseRows:
        """Return `row_count` rows without entries."""
        return SparseRows(np.zeros(row_count + 1, np.int64), np.empty(0, "i4"), np.empty(0, "f4"))

    @staticmethod
    def concatenate(parts: Sequence[tuple[SparseRows, int, int]]) -> SparseRows:
        """Concatenate the rows [start, stop) of each (rows, start, stop) in `parts`."""
        if len(parts) == 1 and parts[0][1:] == (0, len(parts[0][0].offsets) - 1):
            return parts[0][0]
        lengths = np.concatenate([[0], *(np.diff(s.offsets[a : b + 1]) for s, a, b in parts)])
        spans = [(s, slice(s.offsets[start], s.offsets[stop])) for s, start, stop in parts]
        indices = [sparse.indices[span] for sparse, span in spans]
        values = [sparse.values[span] for sparse, span in spans]
        return SparseRows(np.cumsum(lengths), np.concatenate(indices), np.concatenate(values))


def check_sparse_types(source: str, names: Sequence[str], types: Sequence[pa.DataType]) -> None:
    """Raise unless the columns `names` of `source` have valid index and value list `types`."""
    lists = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
    integers = pa.types.is_integer, pa.types.is_null
    numbers = *integers, pa.types.is_floating, pa.types.is_boolean
    expected = {"integers": integers, "numbers": numbers}
    for name, actual, (description, tests) in zip(names, types, expected.items(), strict=True):
        if not (any(test(actual) for test in lists) and any(t(actual.value_type) for t in tests)):
            raise TallyboostError(
                f"Column {name!r} of {source} must contain lists of {description}, not {actual}."
            )


def read_sparse_rows(columns: Sequence[pa.Array], names: Sequence[str], source: str) -> SparseRows:
    """Convert the index and value `columns`, called `names` in `source`, to CSR.

    A null list is an empty row, and a null or NaN value is 0.
    """
    lengths = [pc.list_value_length(column).fill_null(0).to_numpy() for column in columns]
    if not np.array_equal(*lengths):
        raise TallyboostError(
            f"Columns {names[0]!r} and {names[1]!r} of {source} differ in the length of a row."
        )
    indices, values = map(pc.list_flatten, columns)
    if not len(indices):
        return SparseRows.empty(len(lengths[0]))
    if indices.null_count:
        raise TallyboostError(f"Column {names[0]!r} of {source} has an index that is null.")
    indices = indices.to_numpy()
    for index in (int(indices.min()), int(indices.max())):
        if not 0 <= index < MAX_SPARSE_FEATURES:
            raise TallyboostError(
                f"Column {names[0]!r} of {source} has the index {index}, and indices must be "
                f"from 0 to {MAX_SPARSE_FEATURES - 1}."
            )
    values = values.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
    if not np.isfinite(values).all():
        if np.isinf(values).any():
            raise TallyboostError(
                f"Column {names[1]!r} of {source} has a value that is infinite or beyond float32."
            )
        values = np.nan_to_num(values)
    offsets = np.cumsum(np.append(0, lengths[0]), dtype=np.int64)
    return SparseRows(offsets, indices.astype(np.int32, copy=False), values)
