"""The interface between a data source and the code that shards and reads it.

A new source needs a subclass of `Fragment`, and a branch in `source.open_fragments` that returns
its fragments with their Arrow schemas. Only `read_batches` is abstract.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import pyarrow as pa

from tallyboost.data.column_batch import ColumnBatch, RowOrigin
from tallyboost.io.column_size import WINDOW_ROWS, ColumnSize, measure_array, sample_items

if TYPE_CHECKING:
    from distributed import Future

FRAGMENT_SAMPLE_COUNT = 2  # small, since Dask may have to load each partition from disk


@dataclass(frozen=True)
class CudfOptions:
    """What cuDF decodes. It decodes entire row groups, so Arrow reads those over `max_rows`."""

    columns: frozenset[str]
    min_rows: int  # of a fragment
    max_rows: int
    batch_rows: int  # of a frame that is already on the GPU


@dataclass(frozen=True)
class ScanOptions:
    """The columns to read, and how to decode them."""

    columns: Sequence[str]
    list_lengths: Mapping[str, int] = field(default_factory=dict)  # of the lists to expand
    text_columns: frozenset[str] = frozenset()
    cudf: CudfOptions | None = None


@dataclass(frozen=True)
class Fragment(ABC):
    """Consecutive rows of one file or frame that a worker can read. It must be picklable."""

    is_file: ClassVar[bool] = False  # whether the rows are decoded from storage

    name: str  # for messages, so without credentials
    start: int  # the index of the first row in the file or frame
    row_count: int
    _: KW_ONLY
    row_bytes: int = 0  # the mean uncompressed size of a stored row, or 0 if unknown
    schema_index: int = 0  # in `DataSource.schemas`
    partition_values: Mapping[str, pa.Scalar] = field(default_factory=dict)  # if not stored
    worker_address: str | None = None  # of the worker that has the rows in memory

    @abstractmethod
    def read_batches(self, options: ScanOptions, batch_rows: int) -> Iterator[ColumnBatch]:
        """Yield `options.columns` in row order, in batches of about `batch_rows` rows."""

    def get_max_batch_rows(self, options: ScanOptions, batch_rows: int) -> int:
        """The maximum length of a batch from `read_batches(options, batch_rows)`."""
        return batch_rows

    @property
    def max_group_rows(self) -> int:
        """The length of the longest row group, which bounds the decoder's buffers, or 0."""
        return 0

    def slice_rows(self, start: int, stop: int) -> Self:
        """Rows `start` to `stop`, counted from this fragment's first row."""
        return replace(self, start=self.start + start, row_count=stop - start)

    def split_rows(self, options: ScanOptions, batch_rows: int) -> Iterator[Fragment]:
        """Slices that threads can read concurrently with `options` and `batch_rows`."""
        yield self

    def parse_partition(self) -> dict[str, str | None]:
        """The text of each partition key's value. The typed values become `partition_values`."""
        return {}

    def get_coalescing_key(self, max_rows: int) -> Hashable | None:
        """Equal for fragments under `max_rows` that `read_coalesced` can combine, else None."""
        return None

    @classmethod
    def read_coalesced(
        cls, fragments: Sequence[Self], options: ScanOptions
    ) -> tuple[ColumnBatch, RowOrigin] | None:
        """Read `options.columns` of all `fragments` in one call. None to read them separately."""
        return None

    @classmethod
    def measure_columns(
        cls, fragments: Sequence[Self], options: ScanOptions
    ) -> Iterator[tuple[str, ColumnSize]]:
        """Yield the decoded size of each of `options.columns` in each sample of `fragments`."""
        for fragment in sample_items(fragments, FRAGMENT_SAMPLE_COUNT, lambda f: f.row_count):
            step = max(fragment.row_count // fragment.sample_window_count, WINDOW_ROWS)
            for stop in range(fragment.row_count, 0, -step):
                window = fragment.slice_rows(max(stop - WINDOW_ROWS, 0), stop)
                for batch in window.read_batches(options, WINDOW_ROWS):
                    yield from ((name, measure_array(batch[name])) for name in options.columns)

    @property
    def sample_window_count(self) -> int:
        """How many windows of rows `measure_columns` reads from this fragment."""
        return 1

    @property
    def future(self) -> Future | None:
        """The Dask future of the rows, if they are on a cluster."""
        return None

    def call_function[Result](self, function: Callable[..., Result], *args: object) -> Result:
        """Call `function(fragment, *args)` in a process that can read the rows."""
        return function(self, *args)

    def detach_frame(self, export_frame: Callable[[Any, int, int], object]) -> Fragment:
        """Before a transfer: replace in-memory rows with `export_frame(frame, start, stop)`."""
        return self

    def attach_frame(self, import_frame: Callable[[Any], object]) -> Fragment:
        """On the worker: replace the handle from `detach_frame` with `import_frame(handle)`."""
        return self
