"""Arrays and Arrow tables on local disk.

They are stored in an unlinked file, so no other user can open it, and the operating system deletes
it when it is closed or its process dies. Arrays are read rather than memory-mapped, since mapped
pages count as the worker's memory.
"""

from __future__ import annotations

import errno
import functools
import math
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tallyboost.exceptions import TallyboostError

SPILL_ALIGNMENT_BYTES = 4096
MIN_READAHEAD_BYTES = 1 << 22
DEFAULT_REMEDY = "set spill_directory to another volume, increase host_memory, or add workers"


class SpillFile:
    """An append-only temporary file in `directory`. Its error messages end with `remedy`."""

    def __init__(self, directory: str | None, remedy: str = DEFAULT_REMEDY) -> None:
        self._directory, self._remedy = directory or tempfile.gettempdir(), remedy
        with self._translate_errors():
            self._file = tempfile.TemporaryFile(dir=self._directory, prefix="tallyboost-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.nbytes = 0

    def close(self) -> None:
        """Delete the file now, rather than when this object is collected."""
        self._file.close()

    def allocate_array(self, shape: tuple[int, ...], dtype: np.dtype) -> SpilledArray:
        """An array of zeros with `shape` and `dtype`, which uses no disk space until written."""
        array = SpilledArray(self, self.nbytes, shape, np.dtype(dtype))
        self._extend_file(array.nbytes)
        return array

    def write_array(self, values: np.ndarray) -> SpilledArray:
        """Append `values`."""
        array = self.allocate_array(values.shape, values.dtype)
        array.write(values)
        return array

    def write_table(self, table: pa.Table) -> Callable[[], pa.Table]:
        """Append `table`. Returns a function that maps it, so unused columns are not read."""
        with self._translate_errors():
            offset = self._file.seek(self.nbytes)
            with pa.ipc.new_stream(self._file, table.schema) as writer:
                writer.write_table(table)
            self._file.flush()
        self._extend_file(nbytes := self._file.tell() - offset)
        return functools.partial(self._map_table, offset, nbytes)

    def transfer_bytes(self, memory: np.ndarray, offset: int, writing: bool) -> None:
        """Read the contiguous array `memory` from byte `offset`, or write it if `writing`."""
        remaining, descriptor = memory.reshape(-1).view(np.uint8).data, self._file.fileno()
        with self._translate_errors():
            if sys.platform == "linux" and not writing:
                # Readahead speeds up a long read, but after a short one it fetches unused bytes.
                is_long = len(remaining) >= MIN_READAHEAD_BYTES
                advice = os.POSIX_FADV_NORMAL if is_long else os.POSIX_FADV_RANDOM
                os.posix_fadvise(descriptor, 0, 0, advice)
            while len(remaining):
                count = (os.pwritev if writing else os.preadv)(descriptor, [remaining], offset)
                if not count:
                    raise OSError(errno.EIO, "the file was truncated")
                remaining, offset = remaining[count:], offset + count

    def _extend_file(self, nbytes: int) -> None:
        self.nbytes += -(-nbytes // SPILL_ALIGNMENT_BYTES) * SPILL_ALIGNMENT_BYTES
        with self._translate_errors():
            os.ftruncate(self._file.fileno(), self.nbytes)

    def _map_table(self, offset: int, nbytes: int) -> pa.Table:
        mapped = np.memmap(self._file, np.uint8, "r", offset, nbytes)
        return pa.ipc.open_stream(pa.py_buffer(mapped)).read_all()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TallyboostError(
                f"Spill file I/O failed in {self._directory}: {error.strerror or error}. "
                f"Free disk space, {self._remedy}."
            ) from error


@dataclass(frozen=True)
class SpilledArray:
    """A C-contiguous array at byte `offset` of `file`."""

    file: SpillFile
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Indices `start` to `stop` of the first axis."""
        stop = self.shape[0] if stop is None else stop
        values = np.empty((stop - start, *self.shape[1:]), self.dtype)
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self.file.transfer_bytes(values, self.offset + start * row_bytes, writing=False)
        return values

    def write(self, values: np.ndarray, first_row: int = 0, start: int = 0) -> None:
        """Write the vector or matrix `values` at row `first_row` and last-axis index `start`."""
        values, length = np.atleast_2d(np.ascontiguousarray(values, self.dtype)), self.shape[-1]
        for row, segment in enumerate([values] if values.shape[1] == length else values, first_row):
            offset = self.offset + (row * length + start) * self.dtype.itemsize
            self.file.transfer_bytes(segment, offset, writing=True)
