"""Every use of a private API of fsspec or distributed in this package.

tests/io/test_io_compat.py has a contract test for each.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distributed import Worker


@contextmanager
def release_cache_on_close(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """On exit, close the fsspec `file` and free its cached blocks.

    The cache is in a reference cycle, so its blocks would wait for the garbage collector.
    """
    cache_attributes = getattr(getattr(file, "cache", None), "__dict__", {})
    try:
        with file:
            yield file
    finally:
        cache_attributes.clear()


def evict_worker_key(worker: Worker) -> bool:
    """Spill the least recently used result of `worker` to disk. False if none can be spilled."""
    data: Any = worker.data  # a SpillBuffer, unless spilling is disabled
    return bool(getattr(data, "fast", None)) and data.evict() >= 0
