"""Opens a Parquet file for decoding in bounded memory, with few requests to an object store."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec import AbstractFileSystem

from tallyboost.exceptions import TallyboostError
from tallyboost.filesystem import format_storage_error, redact_urls
from tallyboost.io._compat import release_cache_on_close
from tallyboost.io.file_identity import FileIdentity, get_file_status

PARQUET_READ_OPTIONS = {"coerce_int96_timestamp_unit": "us", "page_checksum_verification": True}
REMOTE_BUFFER_BYTES = 1 << 16  # of Arrow's buffer, when fsspec's cache is the larger one
MAX_DICTIONARY_BYTES = 1 << 19  # of a column chunk that is read as a dictionary, less its indices


@dataclass(frozen=True, repr=False)
class FileLocation:
    """A Parquet file's path and filesystem, and the identity that it must keep during a job."""

    path: str  # may contain credentials, so messages use `name`
    filesystem: AbstractFileSystem | None  # None for a local file
    identity: FileIdentity | None = None  # recorded by the client when it planned the job

    @property
    def name(self) -> str:
        return redact_urls(self.path)

    @contextmanager
    def open_file(
        self,
        buffer_bytes: int = 0,
        column_count: int = 0,
        metadata: pq.FileMetaData | None = None,
        dictionary_columns: Sequence[str] = (),
    ) -> Iterator[pq.ParquetFile]:
        """Open the file, reusing `metadata`. Any failure in the context names the file.

        Each of `column_count` columns is streamed through `buffer_bytes`; with 0, entire column
        chunks are read. `dictionary_columns` are read as dictionary arrays.
        """
        is_remote = self.filesystem is not None
        buffer_size = min(buffer_bytes, REMOTE_BUFFER_BYTES) if is_remote else buffer_bytes
        with self._translate_errors():
            try:
                with self._open_stream(buffer_bytes, column_count) as stream:
                    yield pq.ParquetFile(
                        stream,
                        metadata=metadata,
                        read_dictionary=dictionary_columns or None,
                        buffer_size=buffer_size,
                        pre_buffer=is_remote and not buffer_bytes,  # merges adjacent requests
                        **PARQUET_READ_OPTIONS,
                    )
            except Exception:
                self.verify_identity()  # a changed file is the root cause
                raise

    @contextmanager
    def open_and_identify(self) -> Iterator[tuple[FileLocation, pq.ParquetFile]]:
        """Yield a location with the file's current `identity`, and the open file."""
        with self._translate_errors():
            # Status, checksum, footer: in this order, a concurrent change is detected later.
            status = get_file_status(self.path, self.filesystem)
            with self._open_stream() as stream:
                identity = FileIdentity.from_file(stream, status)
                location = FileLocation(self.path, self.filesystem, identity)
                yield location, pq.ParquetFile(stream, **PARQUET_READ_OPTIONS)

    def verify_identity(self) -> None:
        """Raise if the file has changed. Call this between reading data and using it."""
        if self.identity is None:
            return
        with self._translate_errors():
            if self.filesystem is not None:
                self.filesystem.invalidate_cache(self.path)
            status = get_file_status(self.path, self.filesystem)
            if not self.identity.verify_status(status, self._open_stream):
                raise self.create_change_error()

    def create_change_error(self) -> TallyboostError:
        """The error for a file that no longer matches `identity`."""
        return TallyboostError(
            f"{self.name} changed during the job: it was replaced, rewritten or damaged, or a "
            "worker has a different copy. Run the job again, and do not modify its input files."
        )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (TallyboostError, MemoryError):
            raise
        except FileNotFoundError:
            raise TallyboostError(
                f"{self.name} is missing. Input files must exist until the job ends, at a path "
                "that every worker can access."
            ) from None
        except Exception as error:  # each storage library has different exception classes
            storage_options = getattr(self.filesystem, "storage_options", None)
            cause = format_storage_error(error, storage_options).rstrip(".\n")
            hint = "If it is damaged, rewrite or omit it. For another format, pass a frame."
            if self.name.lower().removesuffix(".gz").endswith((".csv", ".tsv")):
                hint = "For a CSV file, pass a frame: pandas.read_csv(path)."
            raise TallyboostError(f"Cannot read {self.name} as Parquet: {cause}. {hint}") from None

    def _open_stream(
        self, buffer_bytes: int = 0, column_count: int = 0
    ) -> AbstractContextManager[IO[bytes]]:
        if self.filesystem is None:
            return pa.OSFile(self.path)
        if not buffer_bytes:  # readahead would fetch unrequested columns
            return self.filesystem.open(self.path, cache_type="none")
        # Arrow refills its buffer after each small page. Uncached, each refill would be a request.
        cache = {"block_size": 2 * buffer_bytes, "cache_options": {"maxblocks": column_count + 4}}
        file = self.filesystem.open(self.path, cache_type="blockcache", **cache)
        return release_cache_on_close(file)


def coalesce_row_groups(offsets: np.ndarray, groups: range, max_rows: int) -> Iterator[range]:
    """Split `groups`, whose first rows are `offsets`, into ranges of `max_rows` or of one group."""
    start = groups.start
    while start < groups.stop:
        limit = int(np.searchsorted(offsets, offsets[start] + max_rows, "right"))
        stop = min(max(limit - 1, start + 1), groups.stop)
        yield range(start, stop)
        start = stop


def find_dictionary_columns(
    file: pq.ParquetFile, groups: range, text_columns: Collection[str]
) -> list[str]:
    """The `text_columns` that have a small dictionary in each of the row `groups` of `file`."""
    if not text_columns:
        return []
    leaf_indices = {file.schema.column(index).path: index for index in range(len(file.schema))}
    row_groups = list(map(file.metadata.row_group, groups))
    return [
        name
        for name in leaf_indices.keys() & text_columns
        if all(has_small_dictionary(group.column(leaf_indices[name])) for group in row_groups)
    ]


def has_small_dictionary(
    chunk: pq.ColumnChunkMetaData, max_bytes: int = MAX_DICTIONARY_BYTES
) -> bool:
    """Whether `chunk` can be read as a dictionary of at most `max_bytes`.

    Arrow would accumulate PLAIN pages in one growing dictionary, and fails on DELTA pages.
    """
    is_small = chunk.total_uncompressed_size <= max_bytes + 3 * chunk.num_values
    return chunk.has_dictionary_page and is_small and "DELTA" not in str(chunk.encodings)
