"""The hidden directory for one job's uncommitted files, and its file operations."""

from __future__ import annotations

import os
import posixpath
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from fsspec import AbstractFileSystem

from tallyboost.exceptions import TallyboostError
from tallyboost.filesystem import is_local_filesystem, is_object_store, redact_urls

LEASE_NAME, GUARD_NAME = "lease.tmp", "guard.tmp"
# Polars and DuckDB read hidden directories too. This makes them fail, not return partial data.
GUARD_TEXT = b"tallyboost has not finished this output. If its job was stopped, run it again.\n"
REVOKED_SUFFIX = ".revoked"
STAGING_THREAD_COUNT = 16


@dataclass(frozen=True, repr=False)
class StagingDirectory:
    """A job may write and commit only while its empty lease file is in this directory."""

    filesystem: AbstractFileSystem
    path: str

    @property
    def lease_path(self) -> str:
        return f"{self.path}/{LEASE_NAME}"

    @property
    def guard_path(self) -> str:
        return f"{self.path}/{GUARD_NAME}"

    def create(self) -> None:
        """Create the directory, with its lease and guard files."""
        if not is_object_store(self.filesystem, self.path):  # where this would create the bucket
            self.filesystem.makedirs(self.path)
        self.filesystem.pipe_file(self.lease_path, b"")
        # A store that cannot move files fails here, instead of at the end of the job.
        self.write_guard(self.guard_path)

    def has_lease(self) -> bool:
        """Whether the lease file exists now, bypassing fsspec's cache."""
        self.filesystem.invalidate_cache(self.lease_path)
        return self.filesystem.exists(self.lease_path)

    def check_lease(self) -> None:
        """Raise unless this process can find the lease file."""
        if not self.has_lease():
            raise TallyboostError(
                f"Cannot find {redact_urls(self.path)}: the workers and the client do not share "
                "that directory. Write to a filesystem or object store that all of them can access."
            )

    @contextmanager
    def create_file(self, index: int) -> Iterator[str]:
        """Yield a path for part `index` that no other attempt will write."""
        self.check_lease()
        path = f"{self.path}/{index:08d}-{uuid.uuid4().hex}.tmp"
        try:
            yield path
            self.check_lease()  # an object store accepts uploads to a deleted directory
        except BaseException:
            with suppress(Exception):
                self.filesystem.rm_file(path)
            raise

    def write_guard(self, path: str) -> None:
        """Atomically replace `path` with a file that is not Parquet."""
        self.filesystem.pipe_file(temporary_path := f"{self.path}/draft.tmp", GUARD_TEXT)
        self.move_file(temporary_path, path)

    def move_file(self, source: str, target: str) -> None:
        """Move `source` to `target`, replacing it."""
        if is_object_store(self.filesystem, source):  # `mv` would expand wildcards in the paths
            self.filesystem.cp_file(source, target)
            self.filesystem.rm_file(source)
        elif is_local_filesystem(self.filesystem):
            os.replace(source, target)
        else:
            self.filesystem.mv(source, target)

    def move_files(self, sources: Sequence[str], targets: Sequence[str]) -> None:
        """Move each of `sources` to the corresponding path in `targets`."""
        self._map_files(self.move_file, sources, targets)

    def discard_file(self, path: str) -> None:
        """Delete the output file at `path`, unless the lease has been revoked."""
        if is_local_filesystem(self.filesystem):  # atomic, and fails once `self.path` is renamed
            os.replace(path, f"{self.path}/discarded.tmp")
        else:
            self.check_lease()
            self.filesystem.rm_file(path)

    def list_files(self) -> dict[str, int]:
        """The size of each file, by path."""
        self.filesystem.invalidate_cache()
        entries = self.filesystem.find(self.path, detail=True)
        return {path: entry["size"] for path, entry in entries.items()}

    def delete_files(self, paths: Sequence[str]) -> None:
        """Delete those of `paths` that exist."""

        def delete_file(path: str) -> None:
            with suppress(FileNotFoundError):
                self.filesystem.rm_file(path)

        self._map_files(delete_file, paths)

    def remove(self) -> None:
        """Revoke the lease, then delete every file. Several jobs may do this concurrently."""
        with suppress(FileNotFoundError):
            self._revoke_lease()._delete_contents()

    def _revoke_lease(self) -> StagingDirectory:
        if not is_local_filesystem(self.filesystem) or self.path.endswith(REVOKED_SUFFIX):
            self.delete_files([self.lease_path])
            return self
        os.rename(self.path, self.path + REVOKED_SUFFIX)
        return replace(self, path=self.path + REVOKED_SUFFIX)

    def _delete_contents(self) -> None:
        """A guard is deleted last, so that an interruption leaves no readable subset of rows."""
        sizes = self.list_files()
        guard_path = min((p for p in sizes if p.endswith(".parquet")), default=self.guard_path)
        if any(sizes.values()):
            self.filesystem.pipe_file(guard_path, GUARD_TEXT)
        self.delete_files(sorted(sizes.keys() - {guard_path}))
        self.delete_files([guard_path])
        if not is_object_store(self.filesystem, self.path):
            self._remove_directories(self.path)

    def _remove_directories(self, path: str) -> None:
        for child in self.filesystem.ls(path, detail=False):
            self._remove_directories(posixpath.normpath(child))
        self.filesystem.rmdir(path)

    def _map_files(self, function: Callable[..., None], *paths: Sequence[str]) -> None:
        if is_object_store(self.filesystem, self.path):
            with ThreadPoolExecutor(STAGING_THREAD_COUNT) as pool:
                list(pool.map(function, *paths))
        else:
            list(map(function, *paths))
