"""The fragment of a Parquet file, decoded by Arrow or cuDF."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tallyboost.data.column_batch import ArrowColumns, ColumnBatch, RowOrigin
from tallyboost.data.list_columns import ListExpander
from tallyboost.io.column_size import SAMPLE_COUNT, ColumnSize, get_stored_names, sample_items
from tallyboost.io.cudf_columns import CudfColumns, read_with_cudf
from tallyboost.io.fragment import CudfOptions, Fragment, ScanOptions
from tallyboost.io.parquet import (
    PARQUET_READ_OPTIONS,
    FileLocation,
    coalesce_row_groups,
    find_dictionary_columns,
)
from tallyboost.io.parquet_size import measure_files
from tallyboost.io.partition_columns import parse_partition_path

MAX_FILE_SPLITS = 16  # each split parses the footer again
CUDF_BATCH_COUNT = 4  # how many batches cuDF may decode in one call
MIN_THREADED_VALUES = 1 << 18
COLUMN_BUFFER_BYTES = 1 << 19  # per column of a row group that is long enough to be streamed
MAX_BUFFER_BYTES = 1 << 21  # for a list column, which takes the buffers of all its elements


@dataclass(frozen=True)
class ParquetFragment(Fragment):
    """Consecutive rows of one Parquet file."""

    is_file = True

    location: FileLocation
    offsets: np.ndarray  # the first row of each row group, then the file's row count

    def read_batches(self, options: ScanOptions, batch_rows: int) -> Iterator[ColumnBatch]:
        stop, offset = self.start + self.row_count, int(self.offsets[self._row_groups.start])
        keys = [key for key in self.partition_values if key in options.columns]
        constants = {key: self._get_partition_value(key, options) for key in keys}
        is_local = self.location.filesystem is None
        with self.location.open_file() as file:
            for batch in self._decode_row_groups(file, options, batch_rows):
                low, high = max(self.start - offset, 0), min(stop - offset, batch.row_count)
                is_first, offset = offset <= self.start, offset + batch.row_count
                if low < high:
                    if is_local or is_first or offset >= stop:  # each remote check is a request
                        self.location.verify_identity()
                    batch = batch.slice(low, high - low)
                    columns = {key: pa.repeat(constants[key], batch.row_count) for key in keys}
                    partition = [ArrowColumns(pa.record_batch(columns))] if columns else []
                    yield replace(batch, column_sets=[*batch.column_sets, *partition])
                if offset >= stop:
                    return
        raise self.location.create_change_error()  # its pages have fewer rows than its footer had

    def get_max_batch_rows(self, options: ScanOptions, batch_rows: int) -> int:
        if options.cudf and self._suits_cudf(options.cudf):
            return max(CUDF_BATCH_COUNT * batch_rows, self.max_group_rows)
        return batch_rows

    @cached_property
    def max_group_rows(self) -> int:
        if len(self.offsets) == 2:  # NumPy's call overhead matters over thousands of small files
            return int(self.offsets[1])
        return int(np.diff(self.offsets[self._row_groups.start : self._row_groups.stop + 1]).max())

    def split_rows(self, options: ScanOptions, batch_rows: int) -> Iterator[Fragment]:
        if self.row_count <= batch_rows:
            yield self
            return
        max_rows = max(batch_rows, self.row_count // MAX_FILE_SPLITS)
        for groups in coalesce_row_groups(self.offsets, self._row_groups, max_rows):
            start, stop = (self.offsets[[groups.start, groups.stop]] - self.start).tolist()
            if start < stop:  # a row group may be empty
                yield self.slice_rows(max(start, 0), min(stop, self.row_count))

    def parse_partition(self) -> dict[str, str | None]:
        return parse_partition_path(self.name)

    def get_coalescing_key(self, max_rows: int) -> Hashable | None:
        """Entire local files with one schema can be read together."""
        if self.location.filesystem or not self.row_count == self.offsets[-1] < max_rows:
            return None
        return type(self), self.schema_index, *self.partition_values

    @classmethod
    def read_coalesced(
        cls, fragments: Sequence[Self], options: ScanOptions
    ) -> tuple[ColumnBatch, RowOrigin] | None:
        """None if a file is invalid: reading it separately raises an error that names it."""
        import pyarrow.dataset as ds

        row_counts, keys = [f.row_count for f in fragments], fragments[0].partition_values.keys()
        stored_columns = [name for name in options.columns if name not in keys]
        try:
            file_format = ds.ParquetFileFormat(**PARQUET_READ_OPTIONS, pre_buffer=False)
            dataset = ds.dataset([f.location.path for f in fragments], format=file_format)
            # Scheduling short columns would dominate Arrow's threads. Prefetching is concurrent.
            table = dataset.to_table(stored_columns, use_threads=False)
        except (pa.ArrowException, OSError):
            return None
        for fragment in fragments:
            fragment.location.verify_identity()
        if len(table) != sum(row_counts):
            return None
        for key in keys & options.columns:
            values = [pa.repeat(f._get_partition_value(key, options), 1) for f in fragments]
            file_indices = np.repeat(np.arange(len(fragments)), row_counts)
            table = table.append_column(key, pa.concat_arrays(values).take(file_indices))
        origin = RowOrigin([fragment.name for fragment in fragments], np.cumsum(row_counts))
        return ColumnBatch(len(table), [ArrowColumns(table)]), origin

    @classmethod
    def measure_columns(
        cls, fragments: Sequence[Self], options: ScanOptions
    ) -> Iterator[tuple[str, ColumnSize]]:
        sample = sample_items(fragments, SAMPLE_COUNT, lambda fragment: fragment.row_bytes)
        return measure_files([f.location for f in sample], get_stored_names(options.columns))

    @cached_property
    def _row_groups(self) -> range:
        first = int(np.searchsorted(self.offsets, self.start, side="right")) - 1
        return range(first, int(np.searchsorted(self.offsets, self.start + self.row_count)))

    def _suits_cudf(self, cudf: CudfOptions) -> bool:
        return self.max_group_rows <= cudf.max_rows and self.row_count >= cudf.min_rows

    def _get_partition_value(self, key: str, options: ScanOptions) -> pa.Scalar:
        """The value of `zip=12345` is text if the training data also had `zip=01234`."""
        if key in options.text_columns:
            return pa.scalar(self.parse_partition()[key], pa.string())
        return self.partition_values[key]

    def _decode_row_groups(
        self, file: pq.ParquetFile, options: ScanOptions, batch_rows: int
    ) -> Iterator[ColumnBatch]:
        location, offsets, groups = self.location, self.offsets, self._row_groups
        if file.metadata.num_rows != offsets[-1]:
            raise location.create_change_error()
        names = [name for name in options.columns if name not in self.partition_values]
        stored_names = set(file.schema_arrow.names) if options.list_lengths else set(names)
        expander = ListExpander(names, stored_names, options.list_lengths, self.name)
        step, columns = expander.get_batch_size(batch_rows), expander.stored_columns
        is_local, cudf = location.filesystem is None, options.cudf
        uses_cudf = cudf and is_local and not expander.element_indices and self._suits_cudf(cudf)
        buffer_bytes = 0
        if columns and self.max_group_rows > 2 * step and not uses_cudf:
            buffer_bytes = min(COLUMN_BUFFER_BYTES * len(names) // len(columns), MAX_BUFFER_BYTES)
        with ExitStack() as stack:
            dictionary_columns = find_dictionary_columns(file, groups, options.text_columns)
            if dictionary_columns or buffer_bytes:
                file = stack.enter_context(
                    location.open_file(
                        buffer_bytes, len(columns), file.metadata, dictionary_columns
                    )
                )
            if cudf and uses_cudf:
                max_rows = min(CUDF_BATCH_COUNT * batch_rows, cudf.max_rows)
                for span in coalesce_row_groups(offsets, groups, max_rows):
                    sets = read_with_cudf(location.path, file, span, cudf.columns, names)
                    library = "cudf" if CudfColumns in map(type, sets) else "pyarrow"
                    yield ColumnBatch(int(offsets[span.stop] - offsets[span.start]), sets, library)
                return
            # Arrow retains all the bytes that it fetches for one call.
            is_bounded = is_local or buffer_bytes
            spans = [groups] if is_bounded else coalesce_row_groups(offsets, groups, 2 * step)
            use_threads = self.row_count * len(columns) >= MIN_THREADED_VALUES
            batches = (
                batch
                for span in spans
                for batch in file.iter_batches(step, list(span), columns, use_threads)
            )
            for batch in expander.expand_batches(batches, batch_rows):
                yield ColumnBatch(batch.num_rows, [ArrowColumns(batch)])
