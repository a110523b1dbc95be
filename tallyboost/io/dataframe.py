"""The fragment of an in-memory frame, and conversion of pandas, Polars and cuDF frames to Arrow."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from tallyboost.data.column_batch import ArrowColumns, ColumnBatch, MatrixFrame
from tallyboost.data.dtypes import get_library_name, is_cudf, mark_category_type
from tallyboost.data.list_columns import ListExpander
from tallyboost.io.column_size import SAMPLE_COUNT
from tallyboost.io.cudf_columns import cudf_to_arrow, cudf_to_batch, get_primitive_dtypes
from tallyboost.io.fragment import Fragment, ScanOptions
from tallyboost.io.matrix_input import ARROW_CONVERSION_ERRORS


@dataclass(frozen=True)
class SpillableFrame:
    """A frame that may be on disk, and is loaded only while it is read."""

    load: Callable[[Collection[str]], Any]  # takes the names of the required columns


@dataclass(frozen=True)
class FrameFragment(Fragment):
    """Consecutive rows of a frame."""

    frame: Any  # a frame, Arrow table, ColumnBatch or SpillableFrame; a handle while detached

    def read_batches(self, options: ScanOptions, batch_rows: int) -> Iterator[ColumnBatch]:
        for split in self.split_rows(options, batch_rows):
            frame = split.frame.slice(split.start, split.row_count)
            if isinstance(frame, ColumnBatch):
                yield frame
                continue
            stored_names = set(frame.schema.names)
            expander = ListExpander(options.columns, stored_names, options.list_lengths, self.name)
            step = expander.get_batch_size(batch_rows)
            slices = (frame.slice(start, step) for start in range(0, split.row_count, step))
            for table in expander.expand_batches(slices, batch_rows):
                yield ColumnBatch(len(table), [ArrowColumns(table)])

    def get_max_batch_rows(self, options: ScanOptions, batch_rows: int) -> int:
        is_on_gpu = isinstance(self.frame, ColumnBatch) and self.frame.library == "cudf"
        return options.cudf.batch_rows if options.cudf and is_on_gpu else batch_rows

    def split_rows(self, options: ScanOptions, batch_rows: int) -> Iterator[FrameFragment]:
        frame = self._load_rows(options)
        step = replace(self, frame=frame).get_max_batch_rows(options, batch_rows)
        for start in range(0, self.row_count, step):
            yield FrameFragment(self.name, start, min(step, self.row_count - start), frame)

    @property
    def sample_window_count(self) -> int:
        return SAMPLE_COUNT if isinstance(self.frame, pa.Table) else 1

    def detach_frame(self, export_frame: Callable[[Any, int, int], object]) -> Fragment:
        handle = export_frame(self.frame, self.start, self.start + self.row_count)
        return FrameFragment(self.name, 0, self.row_count, handle)

    def attach_frame(self, import_frame: Callable[[Any], object]) -> Fragment:
        return replace(self, frame=import_frame(self.frame))

    def _load_rows(self, options: ScanOptions) -> ColumnBatch | pa.Table:
        columns = {*options.columns, *options.list_lengths}
        frame = self.frame.load(columns) if isinstance(self.frame, SpillableFrame) else self.frame
        frame = slice_frame(frame, self.start, self.start + self.row_count)
        if isinstance(frame, ColumnBatch):
            return frame
        if is_cudf(frame) and options.cudf and not options.list_lengths:
            return cudf_to_batch(frame, options.cudf.columns, options.columns)
        return to_arrow_table(frame, columns)


def slice_frame(frame: Any, start: int, stop: int) -> Any:
    """Rows `start` to `stop` of `frame`, by position."""
    if stop - start == len(frame):
        return frame
    return frame.iloc[start:stop] if hasattr(frame, "iloc") else frame.slice(start, stop - start)


def to_arrow_table(frame: Any, names: Container[str] | None = None) -> pa.Table:
    """`frame` as an Arrow table without its index, with at least the columns `names` (or all)."""
    if is_cudf(frame):
        return cudf_to_arrow(frame, names)
    if (library := get_library_name(frame)) not in ("pandas", "polars"):
        return pa.table(frame)
    columns = frame.get_columns() if library == "polars" else [c for _, c in frame.items()]
    items = zip(map(str, frame.columns), columns, strict=True)
    selected = [(name, column) for name, column in items if names is None or name in names]
    return pa.Table.from_arrays([_to_array(c) for _, c in selected], [name for name, _ in selected])


def _to_array(column: Any) -> pa.Array:
    try:
        if isinstance(column.dtype, np.dtype) and column.dtype.kind == "f":
            return pa.array(column.to_numpy())  # NaN already means missing, so skip the null mask
        if get_library_name(column) == "polars":
            return column.to_arrow()
        array = pa.array(column)
        marked_type = mark_category_type(array.type, column.dtype)
        return array if marked_type == array.type else marked_type.wrap_array(array)
    except ARROW_CONVERSION_ERRORS:
        # An unsupported type, so that the column is rejected by name only if it is used.
        return pa.nulls(len(column), pa.struct([(f"{column.dtype} values", pa.null())]))


def describe_frame(frame: Any) -> tuple[int, pa.Schema]:
    """The row count and Arrow schema of `frame`. A cuDF frame stays on its GPU."""
    if not is_cudf(frame):
        table = frame if isinstance(frame, MatrixFrame) else to_arrow_table(frame)
        return len(frame), table.schema
    dtypes = get_primitive_dtypes(frame)
    types = [
        pa.from_numpy_dtype(dtypes[name]) if name in dtypes else _infer_cudf_type(frame[name])
        for name in frame.columns
    ]
    return len(frame), pa.schema(zip(map(str, frame.columns), types, strict=True))


def _infer_cudf_type(series: Any) -> pa.DataType:
    # cuDF exports all-null lists or text with the null type, so the sample must have a value.
    if (arrow_type := series.head(1).to_arrow().type) == pa.null():
        arrow_type = series.dropna().head(1).to_arrow().type
    return mark_category_type(arrow_type, series.dtype)
