"""Expands a column of equal-length lists, such as an embedding, to `name[0]`, `name[1]`..."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tallyboost.data.dtypes import TEXT, decode_column, infer_dtype, is_all_missing, is_list_type
from tallyboost.exceptions import TallyboostError

ELEMENT_PATTERN = re.compile(r"(?s)(.*)\[(0|[1-9][0-9]{0,8})\]")
MAX_LIST_BATCH_VALUES = 1 << 19  # counts all elements of a list, even if few are requested


def get_element_names(column: str, length: int) -> list[str]:
    """Return the feature names of the `length` elements of `column`."""
    return [f"{column}[{index}]" for index in range(length)]


def parse_element_name(name: str) -> tuple[str, int] | None:
    """Split `name` of the form `column[index]` into its parts, or return None."""
    match = name.endswith("]") and ELEMENT_PATTERN.fullmatch(name)
    return (match[1], int(match[2])) if match else None


def infer_list_lengths(features: Iterable[str]) -> dict[str, int]:
    """Return the length of each list column in `features`, which include all its elements."""
    lengths: dict[str, int] = {}
    for column, index in filter(None, map(parse_element_name, features)):
        lengths[column] = max(lengths.get(column, 0), index + 1)
    return lengths


class ListExpander:
    """Reads the `requested` columns from a `source` that has the `available` columns.

    `lengths` has the expected length of each list column.
    """

    def __init__(
        self,
        requested: Iterable[str],
        available: Container[str],
        lengths: Mapping[str, int],
        source: str,
    ) -> None:
        self._lengths, self._source = lengths, source
        self._scalar_columns: list[str] = []
        self.element_indices: dict[str, dict[str, int]] = {}  # by list, then by feature
        for name in requested:
            if name not in available and (element := parse_element_name(name)):
                self.element_indices.setdefault(element[0], {})[name] = element[1]
            else:
                self._scalar_columns.append(name)
        self.stored_columns = list(dict.fromkeys([*self._scalar_columns, *self.element_indices]))

    def get_batch_size(self, max_rows: int) -> int:
        """Return the number of rows to decode at once, at most `max_rows`."""
        width = sum(self._lengths[column] for column in self.element_indices)
        return max(min(MAX_LIST_BATCH_VALUES // width, max_rows), 1) if width else max_rows

    def expand_batches(
        self, batches: Iterable[pa.RecordBatch], max_rows: int
    ) -> Iterator[pa.Table]:
        """Convert `batches` of `stored_columns` to tables of at most `max_rows` requested rows."""
        if not self.element_indices:
            yield from batches
            return
        tables: list[pa.Table] = []
        row_count = 0
        for batch in batches:
            if row_count + len(batch) > max_rows:
                yield pa.concat_tables(tables)
                tables, row_count = [], 0
            columns = {name: batch[name] for name in self._scalar_columns}
            for column in self.element_indices:
                columns |= self._extract_elements(column, decode_column(batch[column]))
            tables.append(pa.table(columns))
            row_count += len(batch)
        if tables:
            yield pa.concat_tables(tables)

    def _extract_elements(self, column: str, lists: pa.Array) -> dict[str, pa.Array]:
        indices, length, row_count = self.element_indices[column], self._lengths[column], len(lists)
        if not is_list_type(lists.type):
            if not is_all_missing(lists):
                hint = " Dask converts lists to text unless dataframe.convert-string is False."
                raise TallyboostError(
                    f"Column {column!r} of {self._source} contains {lists.type}, not lists."
                    + hint * (infer_dtype(lists.type) == TEXT)
                )
            return dict.fromkeys(indices, pa.nulls(row_count))
        lengths = pc.list_value_length(lists).fill_null(length).to_numpy()
        if (lengths != length).any():
            raise TallyboostError(
                f"Column {column!r} of {self._source} has a list of length "
                f"{lengths[lengths != length][0]}, not {length}. The lists of a feature "
                f"column must be null or of equal length. Pad them, or pass exclude=[{column!r}]."
            )
        is_null = lists.is_null().to_numpy(zero_copy_only=False)
        positions = np.add.outer(list(indices.values()), (np.cumsum(~is_null) - 1) * length).ravel()
        mask = np.tile(is_null, len(indices)) if lists.null_count else None
        values = decode_column(lists.flatten()).take(pa.array(positions, mask=mask))
        return {name: values.slice(i * row_count, row_count) for i, name in enumerate(indices)}
