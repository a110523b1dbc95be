"""Batches of rows with named columns, backed by the arrays of one or more libraries.

Every column is available as an Arrow array. The Python overhead per column is significant in a wide
table or over many small files, so columns of one primitive type are also available as a
`ColumnMatrix`.
"""

from __future__ import annotations

import bisect
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from tallyboost.data.dtypes import TEXT, ArrowColumn, infer_dtype
from tallyboost.devices.base import as_host_array
from tallyboost.devices.primitives import Array

FLOAT_TYPE_IDS = {pa.float32().id, pa.float64().id}
INTEGER_TYPE_IDS = {pa.from_numpy_dtype(np.dtype(code)).id for code in np.typecodes["AllInteger"]}


class ColumnMatrix(NamedTuple):
    indices: Sequence[int]  # into the requested names
    values: Array  # (columns, rows), with any strides, on the host or a GPU
    null_mask: Array | None  # None if there are no nulls, or they are NaN in `values`


class RowOrigin(NamedTuple):
    """The files or frames that a batch's rows come from, for error messages."""

    names: Sequence[str]
    end_offsets: Sequence[int] | np.ndarray = ()  # of each source's rows, if there are several

    @property
    def has_multiple(self) -> bool:
        return len(self.names) > 1

    def get_name(self, row: int) -> str:
        """Return the name of the source of `row`."""
        return self.names[bisect.bisect(self.end_offsets, row)]

    def find_name(self, mask: Array) -> str:
        """Return the name of the source of the first row in which `mask` is true."""
        return self.get_name(int(mask.argmax()))


class ColumnSet(ABC):
    """Columns that are stored in one library's container. `indices` maps their names."""

    indices: dict[str, int]

    @abstractmethod
    def slice(self, start: int, length: int) -> Self:
        """Return `length` rows from `start`, as `pyarrow.Table.slice` does."""

    @abstractmethod
    def get_column(self, index: int) -> ArrowColumn:
        """Return column `index` as an Arrow array."""

    @abstractmethod
    def iter_matrices(self, names: Sequence[str]) -> Iterator[ColumnMatrix]:
        """Yield those of `names` that are in this set and have a primitive numeric type."""

    def _find_indices(self, names: Sequence[str]) -> Iterator[tuple[int, int]]:
        """Yield the index in `names` and the column index of each name in this set."""
        return ((i, self.indices[name]) for i, name in enumerate(names) if name in self.indices)


class ArrowColumns(ColumnSet):
    """The columns of an Arrow table or record batch."""

    def __init__(
        self, table: pa.Table | pa.RecordBatch, indices: dict[str, int] | None = None
    ) -> None:
        self.table, self.indices = table, indices or build_name_index(table.schema.names)

    def slice(self, start: int, length: int) -> Self:
        return type(self)(self.table.slice(start, length), self.indices)

    def get_column(self, index: int) -> ArrowColumn:
        return self.table.column(index)

    def iter_matrices(self, names: Sequence[str]) -> Iterator[ColumnMatrix]:
        pairs_by_type, schema = defaultdict(list), self.table.schema
        for name_index, index in self._find_indices(names):
            type_id = schema.field(index).type.id
            if type_id in FLOAT_TYPE_IDS or (
                type_id in INTEGER_TYPE_IDS and not self.get_column(index).null_count
            ):
                pairs_by_type[type_id].append((name_index, index))
        for type_id, pairs in pairs_by_type.items():
            name_indices, indices = zip(*pairs, strict=True)
            batch = self.table.select(indices)
            batch = batch.combine_chunks().to_batches()[0] if type(batch) is pa.Table else batch
            tensor = batch.to_tensor(null_to_nan=type_id in FLOAT_TYPE_IDS, row_major=False)
            yield ColumnMatrix(name_indices, tensor.to_numpy().T, None)


class ArrayColumns(ColumnSet):
    """A NumPy or CuPy matrix of (rows, columns)."""

    def __init__(self, matrix: Array, indices: dict[str, int]) -> None:
        self.matrix, self.indices = matrix, indices

    def __reduce__(self) -> tuple[type, tuple[np.ndarray, dict[str, int]]]:
        return ArrayColumns, (as_host_array(self.matrix), self.indices)  # a worker may have no GPU

    def slice(self, start: int, length: int) -> Self:
        return type(self)(self.matrix[start : start + length], self.indices)

    def get_column(self, index: int) -> ArrowColumn:
        return pa.array(as_host_array(self.matrix[:, index]), from_pandas=True)

    def iter_matrices(self, names: Sequence[str]) -> Iterator[ColumnMatrix]:
        if pairs := list(self._find_indices(names)):
            name_indices, indices = map(list, zip(*pairs, strict=True))
            is_all_columns = indices == list(range(self.matrix.shape[1]))
            matrix = self.matrix if is_all_columns else self.matrix[:, indices]
            yield ColumnMatrix(name_indices, matrix.T, None)


@dataclass(frozen=True)
class ColumnBatch:
    """`row_count` rows, whose columns are divided among `column_sets`."""

    row_count: int
    column_sets: Sequence[ColumnSet]
    library: str = "pyarrow"  # the decoder

    def __len__(self) -> int:
        return self.row_count

    def __getitem__(self, name: str) -> ArrowColumn:
        column_set = next(s for s in self.column_sets if name in s.indices)
        return column_set.get_column(column_set.indices[name])

    def is_text_column(self, name: str) -> bool:
        """Return whether column `name` has a string or binary type."""
        tables = (s for s in self.column_sets if isinstance(s, ArrowColumns) and name in s.indices)
        return any(infer_dtype(s.get_column(s.indices[name]).type) == TEXT for s in tables)

    def slice(self, start: int, length: int) -> ColumnBatch:
        """Return `length` rows from `start`, without copying."""
        if length == self.row_count:
            return self
        return ColumnBatch(length, [s.slice(start, length) for s in self.column_sets], self.library)

    def get_matrices(self, names: Sequence[str]) -> list[ColumnMatrix]:
        """Return those of `names` that have a primitive numeric type, grouped into matrices."""
        return [matrix for s in self.column_sets for matrix in s.iter_matrices(names)]


@dataclass(frozen=True, kw_only=True)
class MatrixFrame(ColumnBatch):
    """A feature matrix and a table of other columns, as a frame that copies neither."""

    schema: pa.Schema

    @staticmethod
    def from_matrix(matrix: Array, names: Sequence[str], table: pa.Table) -> MatrixFrame:
        """Combine `matrix`, of shape (rows, len(`names`)), with the columns of `table`."""
        value_type = pa.from_numpy_dtype(matrix.dtype)
        schema = pa.schema([*((name, value_type) for name in names), *table.schema])
        column_sets = ArrayColumns(matrix, build_name_index(names)), ArrowColumns(table)
        return MatrixFrame(len(matrix), column_sets, schema=schema)


def build_name_index(names: Sequence[str]) -> dict[str, int]:
    """Map each of `names` to its index."""
    return dict(zip(names, range(len(names)), strict=True))
