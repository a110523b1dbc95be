"""The commit protocol of an output directory: readers find all of its rows, or none.

Workers write uniquely named files in the job's `StagingDirectory`, and only the client moves those
of the successful attempt to the output. A new local directory is one rename. An existing one
may be a mount point or a working directory, and an object store has no rename, so there the client:

1. creates `_COMMITTING` exclusively, which marks the part files beside it as uncommitted;
2. removes every other job's staging directory, after which that job can move nothing;
3. puts a guard file that is not Parquet at the name of part 0, so that readers fail;
4. moves the other parts, then replaces the guard with part 0, which is atomic;
5. moves its lease file to `_SUCCESS`, and deletes `_COMMITTING`.

A job that starts and finds `_COMMITTING` without `_SUCCESS` does step 2, and undoes the others.
"""

from __future__ import annotations

import errno
import hashlib
import logging
import os
import posixpath
import re
import shutil
import socket
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import psutil
from fsspec import AbstractFileSystem

from tallyboost.exceptions import TallyboostError
from tallyboost.filesystem import (
    format_storage_error,
    is_local_filesystem,
    is_object_store,
    redact_urls,
    resolve_filesystem,
    wrap_storage_errors,
)
from tallyboost.io.staging import StagingDirectory

WRITE_ERROR_MESSAGE = "Cannot write the predictions"
SUCCESS_NAME, COMMITTING_NAME = "_SUCCESS", "_COMMITTING"  # both empty, or Polars would read them
PART_NAME_PATTERN = re.compile(r"part-[0-9]{8}\.parquet")

logger = logging.getLogger("tallyboost")


@contextmanager
def open_output(url: str, storage_options: Mapping | None) -> Iterator[OutputTransaction]:
    """A transaction on the new or empty directory `url`. Without a `commit`, it leaves no files.

    `storage_options` go to fsspec.
    """
    with wrap_storage_errors(f"{WRITE_ERROR_MESSAGE} to {url}", storage_options):
        transaction = OutputTransaction(*resolve_filesystem(url, storage_options))
        try:
            transaction.begin()
            yield transaction
        except Exception:
            transaction.check_not_superseded()
            raise
        finally:
            transaction.close()


class OutputTransaction:
    """One job's attempt to write the directory `path` on `filesystem`."""

    def __init__(self, filesystem: AbstractFileSystem, path: str) -> None:
        is_local = is_local_filesystem(filesystem)
        self._filesystem = filesystem
        self._path = os.path.realpath(path) if is_local else path.rstrip("/")
        self._parent, name = posixpath.split(self._path)
        self._renames_directory = is_local and not os.path.lexists(self._path)
        # The name is hashed, since readers parse a hidden name that contains "=" as a partition.
        self._prefix, self._host = f".tallyboost-{_hash_name(name)}-", socket.gethostname()
        job_id = f"{_hash_name(self._host)}-{os.getpid()}-{uuid.uuid4().hex[:16]}"
        self._staging_name = self._prefix + job_id
        self._staging_pattern = re.compile(rf"{re.escape(self._prefix)}(\w{{12}})-([0-9]+)-[\w.]+")
        # A sibling of the output, where a stale worker's late upload cannot affect it.
        is_sibling = self._renames_directory or is_object_store(filesystem, self._path)
        self.staging = self._get_staging(
            self._parent if is_sibling and self._parent else self._path
        )
        self._begun = self._claimed = self._committed = False

    def begin(self) -> None:
        """Create the staging directory, and roll back any incomplete commit."""
        self._list_uncommitted()
        try:
            self.staging.create()
        except PermissionError:  # a policy may allow only keys under the output's prefix
            if not is_object_store(self._filesystem, self._path):
                raise
            self.staging = self._get_staging(self._path)
            self.staging.create()
        if is_local_filesystem(self._filesystem) and not self._renames_directory:
            with suppress(OSError):  # workers may run as another user
                shutil.copymode(self._path, self.staging.path)
        self._begun = True
        if self._list_uncommitted():
            self._remove_other_jobs()
            self._roll_back()
        else:
            with suppress(OSError):  # this only frees space
                self._remove_other_jobs(only_dead=True)

    def commit(self, staged_paths: Sequence[str]) -> None:
        """Publish the files at `staged_paths`, in that order, and delete other attempts' files."""
        required = {*staged_paths, self.staging.lease_path, self.staging.guard_path}
        self.staging.delete_files(sorted(self.staging.list_files().keys() - required))
        if self._renames_directory:
            os.mkdir(directory := f"{self.staging.path}/output")
            self._move_parts(staged_paths, directory)
            self._filesystem.pipe_file(f"{directory}/{SUCCESS_NAME}", b"")
            try:
                os.rename(directory, self._path)
            except OSError:
                self._list_uncommitted()  # names the conflicting file
                raise
        else:
            self._claim_directory()
            self._move_parts(staged_paths, self._path)
            self.staging.move_file(self.staging.lease_path, f"{self._path}/{SUCCESS_NAME}")
        self._committed = True

    def check_not_superseded(self) -> None:
        """Raise if another job has revoked this job's lease."""
        with suppress(OSError):
            if self._begun and not self._committed and not self.staging.has_lease():
                raise self._create_conflict_error() from None

    def close(self) -> None:
        """Roll back unless committed, and delete staged files. Errors are logged, never raised."""
        try:
            if self._claimed and SUCCESS_NAME in self._list_names(self._path):
                self.staging.delete_files([f"{self._path}/{COMMITTING_NAME}"])
            elif self._claimed and self.staging.has_lease():
                self._roll_back()
            self.staging.remove()
            if self._committed:
                self._remove_other_jobs()
        except Exception as error:
            if self._begun:
                cause = format_storage_error(error, self._filesystem.storage_options)
                url = redact_urls(self._path)
                logger.warning("Cannot delete staged files of %s: %s", url, cause)
        self._filesystem.invalidate_cache()

    def _claim_directory(self) -> None:
        self.staging.check_lease()
        if self._list_uncommitted():
            raise self._create_conflict_error()
        try:
            _create_exclusively(self._filesystem, f"{self._path}/{COMMITTING_NAME}")
        except FileExistsError:
            raise self._create_conflict_error() from None
        self._claimed = True
        self.staging.check_lease()
        self._remove_other_jobs()
        if self._list_uncommitted() != [COMMITTING_NAME]:
            raise self._create_conflict_error()

    def _move_parts(self, staged_paths: Sequence[str], directory: str) -> None:
        targets = [_get_part_path(directory, index) for index in range(len(staged_paths))]
        self.staging.move_file(self.staging.guard_path, targets[0])
        self.staging.move_files(staged_paths[1:], targets[1:])
        self.staging.move_file(staged_paths[0], targets[0])

    def _roll_back(self) -> None:
        """Undo an incomplete commit, in an order that never leaves a readable subset of rows."""
        names, first_path = self._list_names(self._path), _get_part_path(self._path, 0)
        if COMMITTING_NAME not in names or SUCCESS_NAME in names:
            self._list_uncommitted()  # raises if the other job has completed its commit
            return
        if paths := {f"{self._path}/{name}" for name in names if PART_NAME_PATTERN.fullmatch(name)}:
            self.staging.check_lease()
            self.staging.write_guard(first_path)
            for path in sorted(paths | {first_path}, reverse=True):
                self.staging.discard_file(path)
        self.staging.discard_file(f"{self._path}/{COMMITTING_NAME}")

    def _list_uncommitted(self) -> list[str]:
        """The names that an incomplete commit has put in the output. Any other file is an error."""
        names = [n for n in self._list_names(self._path) if not self._staging_pattern.fullmatch(n)]
        for name in names:
            is_commit_file = name == COMMITTING_NAME or PART_NAME_PATTERN.fullmatch(name)
            if not (is_commit_file and COMMITTING_NAME in names):
                raise TallyboostError(
                    f"{redact_urls(self._path)} is not empty ({name}). Choose a new or empty "
                    "directory."
                )
        return names

    def _remove_other_jobs(self, only_dead: bool = False) -> None:
        """With `only_dead`, remove only those whose client was on this host and has exited."""
        listings = {self._path: self._list_names(self._path)}
        with suppress(PermissionError):
            listings[self._parent] = self._list_names(self._parent) if self._parent else []
        for directory, names in listings.items():
            for job in filter(None, map(self._staging_pattern.fullmatch, names)):
                is_dead = job[1] == _hash_name(self._host) and not psutil.pid_exists(int(job[2]))
                if job[0] != self._staging_name and (is_dead or not only_dead):
                    StagingDirectory(self._filesystem, posixpath.join(directory, job[0])).remove()

    def _list_names(self, directory: str) -> list[str]:
        """Without the empty object that marks `directory` itself in an object store."""
        self._filesystem.invalidate_cache()
        try:
            entries = self._filesystem.ls(directory, detail=True)
        except FileNotFoundError:
            return []
        has_markers = is_object_store(self._filesystem, directory)
        return sorted(
            posixpath.basename(path)
            for entry in entries
            if (path := entry["name"].rstrip("/")) != directory or entry["size"] or not has_markers
        )

    def _get_staging(self, directory: str) -> StagingDirectory:
        return StagingDirectory(self._filesystem, posixpath.join(directory, self._staging_name))

    def _create_conflict_error(self) -> TallyboostError:
        return TallyboostError(
            f"Another job is writing or has written {redact_urls(self._path)}, or this job's "
            "staged files were deleted. Use a separate output directory for each job."
        )


def _hash_name(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:12]


def _get_part_path(directory: str, index: int) -> str:
    return f"{directory}/part-{index:08d}.parquet"


def _create_exclusively(filesystem: AbstractFileSystem, path: str) -> None:
    if is_local_filesystem(filesystem):  # fsspec would test for the file, then write it
        open(path, "xb").close()
        return
    try:
        filesystem.pipe_file(path, b"", mode="create")
    except OSError as error:
        if error.errno != errno.ENOSYS:
            raise
        # Some S3 servers lack conditional writes. There, two simultaneous commits may both fail.
        filesystem.pipe_file(path, b"")
