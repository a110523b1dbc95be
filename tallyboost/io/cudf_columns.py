"""Primitive numeric columns on a GPU, read with cuDF.

This uses the low-level pylibcudf: constructing a Series takes longer than decoding a column.
"""

from __future__ import annotations

import functools
import importlib
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from types import ModuleType
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tallyboost.data.column_batch import (
    ArrowColumns,
    ColumnBatch,
    ColumnMatrix,
    ColumnSet,
    build_name_index,
)
from tallyboost.devices.primitives import Array

# cuDF rejects Hadoop's LZ4, and silently misreads gzip pages that have several members.
CUDF_CODECS = ("UNCOMPRESSED", "SNAPPY", "ZSTD")


@functools.cache
def _import_pylibcudf() -> ModuleType:
    return importlib.import_module("pylibcudf")


class CudfColumns(ColumnSet):
    """A pylibcudf `table`, with the `indices` of its columns by name."""

    def __init__(self, table: Any, indices: dict[str, int]) -> None:
        self._table, self._columns, self.indices = table, table.columns(), indices

    def slice(self, start: int, length: int) -> Self:
        (table,) = _import_pylibcudf().copying.slice(self._table, [start, start + length])
        return type(self)(table, self.indices)

    def get_column(self, index: int) -> pa.Array:
        return self._columns[index].to_arrow()

    def iter_matrices(self, names: Sequence[str]) -> Iterator[ColumnMatrix]:
        cudf, columns_by_type = _import_pylibcudf(), defaultdict(list)
        for position, index in self._find_indices(names):
            column = self._columns[index]
            columns_by_type[column.type().id()].append((position, column))
        for pairs in columns_by_type.values():
            positions, columns = zip(*pairs, strict=True)
            concatenated = cudf.concatenate.concatenate(list(columns))
            values, null_mask = _as_matrix(concatenated, len(positions)), None
            if concatenated.null_count():
                null_mask = _as_matrix(cudf.unary.is_null(concatenated), len(positions))
            yield ColumnMatrix(positions, values, null_mask)


def _as_matrix(column: Any, column_count: int) -> Array:
    import cupy

    data, shape = column.data(), (column_count, column.size() // column_count)
    memory = cupy.cuda.UnownedMemory(data.ptr, data.size, column, cupy.cuda.runtime.getDevice())
    matrix = cupy.ndarray(shape, column.type().typestr, cupy.cuda.MemoryPointer(memory, 0))
    if (stream := cupy.cuda.get_current_stream()).ptr:  # cuDF writes and frees on the null stream
        cupy.cuda.Stream.null.synchronize()
        matrix = matrix.copy()
        stream.synchronize()
    return matrix


def get_primitive_dtypes(frame: Any) -> dict[Any, np.dtype]:
    """The dtypes of the boolean, integer and float columns of the cuDF `frame`."""
    dtypes = frame.dtypes.items()
    return {name: d for name, d in dtypes if isinstance(d, np.dtype) and d.kind in "biuf"}


def cudf_to_arrow(frame: Any, names: Container[str] | None) -> pa.Table:
    """Copy the columns `names` (or all) of the cuDF `frame` to the host."""
    selected = [name for name in frame.columns if names is None or str(name) in names]
    return frame[selected].to_arrow(preserve_index=False)


def cudf_to_batch(frame: Any, numeric_names: frozenset[str], names: Sequence[str]) -> ColumnBatch:
    """Columns `names` of the cuDF `frame`. The primitive `numeric_names` stay on the GPU."""
    on_gpu = [name for name in get_primitive_dtypes(frame) if str(name) in numeric_names]
    on_host = {*names} - {*map(str, on_gpu)}
    column_sets: list[ColumnSet] = []
    if on_host:
        column_sets.append(ArrowColumns(cudf_to_arrow(frame, on_host)))
    if on_gpu:
        table, _ = frame[on_gpu].to_pylibcudf()
        column_sets.append(CudfColumns(table, build_name_index(list(map(str, on_gpu)))))
    return ColumnBatch(len(frame), column_sets, "cudf")


def read_with_cudf(
    path: str, file: pq.ParquetFile, groups: range, numeric_names: frozenset[str], names: list[str]
) -> list[ColumnSet]:
    """Read columns `names` of the row `groups` of `file`, which is at the local `path`.

    cuDF decodes the primitive `numeric_names`. Arrow decodes the others, exactly as on a CPU.
    """
    primitive = numeric_names & {f.name for f in file.schema_arrow if _is_primitive(f.type)}
    group = file.metadata.row_group(groups.start)
    chunks = map(group.column, range(group.num_columns))
    primitive -= {chunk.path_in_schema for chunk in chunks if chunk.compression not in CUDF_CODECS}
    column_sets: list[ColumnSet] = []
    if on_host := [name for name in names if name not in primitive]:
        column_sets.append(ArrowColumns(file.read_row_groups(list(groups), on_host)))
    if on_gpu := [name for name in names if name in primitive]:
        io = _import_pylibcudf().io
        builder = io.parquet.ParquetReaderOptions.builder(io.SourceInfo([path]))
        options = builder.use_pandas_metadata(False).case_sensitive_names(True).build()
        options.set_row_groups([list(groups)])
        options.set_column_names(on_gpu)
        result = io.parquet.read_parquet(options)
        indices = build_name_index(result.column_names(include_children=False))
        column_sets.append(CudfColumns(result.tbl, indices))
    return column_sets


def _is_primitive(arrow_type: pa.DataType) -> bool:
    return pa.types.is_integer(arrow_type) or arrow_type in (pa.float32(), pa.float64(), pa.bool_())
