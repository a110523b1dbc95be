"""Joins scikit-learn's separate X, y and weights into the single table that `train` takes.

Rows are matched by position, as scikit-learn does, and never by a frame's index.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from tallyboost.data.column_batch import MatrixFrame
from tallyboost.data.dtypes import get_library_name, is_cudf
from tallyboost.exceptions import TallyboostError
from tallyboost.io.dataframe import to_arrow_table
from tallyboost.io.matrix_input import build_arrow_table

SPARSE_COLUMN_NAMES = ("indices", "values")  # the columns that represent a sparse matrix
PRIMITIVE_DTYPE_NAMES = ("float32", "float64", "bool", "int8", "uint8", "int16", "int32", "int64")


def sparse_to_table(matrix: Any) -> pa.Table:
    """Convert the SciPy sparse `matrix` to the list columns SPARSE_COLUMN_NAMES."""
    csr = sparse.csr_array(matrix)
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    offsets, arrays = csr.indptr.astype(np.int64), (csr.indices, csr.data.astype(np.float32))
    columns = [pa.LargeListArray.from_arrays(offsets, array) for array in arrays]
    return pa.table(columns, SPARSE_COLUMN_NAMES)


def is_dask_collection(data: Any) -> bool:
    return get_library_name(data) == "dask"


def is_dataframe(data: Any) -> bool:
    return hasattr(data, "columns")


def get_column_labels(frame: Any) -> list[str]:
    """Return the column labels of `frame` as strings."""
    return list(map(str, frame.column_names if isinstance(frame, pa.Table) else frame.columns))


def select_columns(frame: Any, indices: list[int]) -> Any:
    """Return the columns of `frame` at the positions `indices`."""
    if hasattr(frame, "iloc"):
        return frame.iloc[:, indices]
    return to_arrow_table(frame).select(indices)


def to_numpy(values: Any) -> Any:
    """Copy cuDF or CuPy `values` to the host. Other types are returned unchanged."""
    library = get_library_name(values)
    return values.to_numpy() if library == "cudf" else values.get() if library == "cupy" else values


def materialize_values(values: Any) -> Any:
    """Return `values` in host memory, computing a Dask collection."""
    return to_numpy(values.compute() if is_dask_collection(values) else values)


def with_column_names(data: Any, names: Sequence[str]) -> Any:
    """Return the dataframe or matrix `data` as a dataframe whose columns are `names`."""
    if not is_dataframe(data):
        return build_arrow_table(zip(names, to_numpy(data).T, strict=True))
    if get_column_labels(data) == list(names):
        return data
    if is_dask_collection(data) or is_cudf(data):
        return data.rename(columns=dict(zip(data.columns, names, strict=True)))
    return to_arrow_table(data).rename_columns(names)


def append_columns(data: Any, names: Sequence[str], extras: Mapping[str, Any]) -> Any:
    """Return a table of the columns of `data`, renamed to `names`, followed by `extras`."""
    if is_dask_collection(data):
        return _append_columns_lazily(data, names, extras)
    arrays = {name: _to_vector(values) for name, values in extras.items()}
    _check_lengths(len(data), {name: len(array) for name, array in arrays.items()})
    if not is_dataframe(data) and data.dtype.name in PRIMITIVE_DTYPE_NAMES and data.dtype.isnative:
        return MatrixFrame.from_matrix(data, names, build_arrow_table(arrays.items()))
    frame = with_column_names(data, names)
    if is_cudf(frame):
        return frame.assign(**arrays)
    table, extra_table = to_arrow_table(frame), build_arrow_table(arrays.items())
    return pa.table([*table.columns, *extra_table.columns], [*names, *arrays])


def map_predictions(result: Any, function: Callable[[np.ndarray], np.ndarray]) -> Any:
    """Apply the row-wise `function` to `result` on the host, lazily if it is a Dask array."""
    if not is_dask_collection(result):
        return function(to_numpy(result))
    meta = function(np.empty((0, *result.shape[1:]), result.dtype))
    shape_options = {
        "drop_axis": range(1, result.ndim),
        "new_axis": list(range(1, meta.ndim)) or None,
        "chunks": (result.chunks[0], *((size,) for size in meta.shape[1:])),
    }
    return result.map_blocks(
        lambda b: function(to_numpy(b)), meta=meta, dtype=meta.dtype, **shape_options
    )


def find_unique_values(values: Any) -> np.ndarray:
    """Return the sorted unique `values`, computed per partition for a Dask collection."""
    if not is_dask_collection(values):
        return np.unique(values)
    import dask

    tasks = map(dask.delayed(_find_unique_in_partition), _to_partitions(values))
    return np.unique(np.concatenate(dask.compute(*tasks)))


def ones_like(values: Any) -> Any:
    """Return a 1.0 for each of `values`, lazily if they are lazy. None of them may be NaN."""
    return (values == values).astype(float)


def _find_unique_in_partition(values: Any) -> np.ndarray:
    return np.unique(_to_vector(values))


def _to_vector(values: Any) -> np.ndarray:
    array = np.asarray(materialize_values(values))
    if array.ndim != 1 and array.shape[1:] != (1,):
        raise TallyboostError(f"Expected one value per row, not an array of shape {array.shape}.")
    return array.ravel()


def _check_lengths(row_count: int, lengths: Mapping[str, int]) -> None:
    for name, length in lengths.items():
        if length != row_count:
            raise TallyboostError(f"X has {row_count} rows, but {name.strip('_')} has {length}.")


def _to_partitions(data: Any) -> list[Any]:
    import dask

    if not is_dask_collection(data):
        return [dask.delayed(_to_vector(data))]
    if not hasattr(data, "chunks"):
        return data.to_delayed()
    return list((data.rechunk({1: -1}) if data.ndim > 1 else data).to_delayed().ravel())


def _append_columns_lazily(data: Any, names: Sequence[str], extras: Mapping[str, Any]) -> Any:
    """Even X and y from one `read_parquet` may be partitioned differently, so count rows first."""
    import dask
    import dask.dataframe as dd

    collections = [_to_partitions(collection) for collection in (data, *extras.values())]
    (lengths,) = dask.compute([[*map(dask.delayed(len), partitions)] for partitions in collections])
    data_offsets, *extra_offsets = (np.cumsum([0, *row_counts]) for row_counts in lengths)
    _check_lengths(data_offsets[-1], dict(zip(extras, map(sum, lengths[1:]), strict=True)))
    frames = []
    for partition, start, stop in zip(collections[0], data_offsets, data_offsets[1:], strict=False):
        columns = {}  # by name: the overlapping partitions, and the row offset in the first
        for name, partitions, offsets in zip(extras, collections[1:], extra_offsets, strict=True):
            first, end = offsets.searchsorted(start, "right") - 1, offsets.searchsorted(stop)
            columns[name] = partitions[first:end], int(start - offsets[first])
        if stop > start:
            frames.append(dask.delayed(_join_partition)(partition, list(names), columns))
    if not frames:
        raise TallyboostError("X has no rows.")
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_delayed(frames, verify_meta=False)


def _join_partition(
    partition: Any, names: list[str], columns: Mapping[str, tuple[list[Any], int]]
) -> Any:
    import pandas

    frame = (
        partition.copy(deep=False)
        if is_dataframe(partition)
        else pandas.DataFrame(to_numpy(partition))
    )
    frame.columns = names
    for name, (partitions, start) in columns.items():
        frame[name] = np.concatenate([*map(_to_vector, partitions)])[start:][: len(frame)]
    return frame
