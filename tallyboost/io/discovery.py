"""Lists the files that a path, directory, glob or URL matches.

Rejects directories whose Parquet files are not the dataset: those of table formats with a
transaction log, and the output of unfinished jobs.
"""

from __future__ import annotations

import functools
import glob
import os
import re
import stat
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote

from fsspec import AbstractFileSystem

from tallyboost.exceptions import TallyboostError
from tallyboost.filesystem import (
    is_local_filesystem,
    redact_urls,
    resolve_filesystem,
    wrap_storage_errors,
)

MARKER_NAMES = frozenset(["_delta_log", ".hoodie", "metadata", "_temporary"])
ICEBERG_METADATA_PATTERN = re.compile(r"v?[0-9]+([-.].*)?\.metadata\.json(\.gz)?")
TEMPORARY_SUFFIXES = (
    *(".tmp", ".temp", ".parquet.part", ".partial", ".inprogress", "._COPYING_"),
    *(".bak", ".old", ".orig", "~"),
)
REQUEST_THREAD_COUNT = 16
WILDCARD_PATTERN = re.compile(r"[*?\[]")


class FileListing(NamedTuple):
    filesystem: AbstractFileSystem | None  # None if local
    base: str  # the prefix of the URL's path before any wildcard
    paths: list[str]  # sorted; without writers' markers, checksums and temporary directories


def _check_directory_markers(
    directory: str, markers: Collection[str], list_names: Callable[[str], Collection[str]]
) -> None:
    """`markers` are the MARKER_NAMES in `directory`. `list_names` lists any directory."""
    if "_delta_log" in markers:
        raise _create_table_error(directory, "a Delta", "deltalake.DeltaTable(path).file_uris()")
    if ".hoodie" in markers:
        raise _create_table_error(
            directory, "a Hudi", 'spark.read.format("hudi").load(path).inputFiles()'
        )
    if "metadata" in markers and any(
        map(ICEBERG_METADATA_PATTERN.fullmatch, list_names(f"{directory}/metadata"))
    ):
        raise _create_table_error(
            directory, "an Iceberg", "[task.file.file_path for task in table.scan().plan_files()]"
        )
    if (
        "_temporary" in markers
        and any(map(str.isdigit, list_names(f"{directory}/_temporary")))  # Hadoop's job attempts
        and "_SUCCESS" not in list_names(directory)
    ):
        raise TallyboostError(
            f"{redact_urls(directory)} is the output of a job that has not finished: it has "
            "_temporary and no _SUCCESS. Wait for the job, rerun it, or pass a list of files."
        )


def _check_data_file(path: str, size: int | None) -> None:
    """For a file that a directory or a glob matched. Other empty files are markers."""
    if path.endswith(TEMPORARY_SUFFIXES) and size:
        raise TallyboostError(
            f"{redact_urls(path)} is named like a temporary or backup file, whose rows may "
            "duplicate those of another. Remove or rename it, or pass a list of files."
        )
    if path.endswith(".parquet") and size == 0:
        raise TallyboostError(
            f"{redact_urls(path)} has 0 bytes, so it is incomplete. Rewrite or remove it."
        )


def _create_table_error(directory: str, table_format: str, example: str) -> TallyboostError:
    return TallyboostError(
        f"{redact_urls(directory)} is {table_format} table, whose directories also contain deleted "
        f"and overwritten rows. Pass a list of its current files, such as {example}. If the table "
        "records changes outside those files (deletion vectors, delete files, log files or renamed "
        "columns), read it with the format's library and pass the frame."
    )


def list_files(url: str, storage_options: Mapping) -> FileListing:
    """The data files at `url`. `storage_options` go to fsspec."""
    return FileLister(storage_options).list_files(url)


class FileLister:
    """Lists several URLs with `storage_options`, checking their common directories only once."""

    def __init__(self, storage_options: Mapping) -> None:
        self._storage_options = storage_options
        self._checked_directories: defaultdict[AbstractFileSystem, set[str]] = defaultdict(set)

    def list_files(self, url: str) -> FileListing:
        """The data files at `url`. Raises if there are none."""
        url = url.replace("file://localhost/", "file:///")
        with wrap_storage_errors(f"Cannot list the files at {url}", self._storage_options):
            filesystem, root = resolve_filesystem(url, self._storage_options)
            is_local = is_local_filesystem(filesystem)
            listing_type = _LocalListing if is_local else _StoreListing
            listing = listing_type(filesystem, self._checked_directories[filesystem])
            base, paths = listing.find_files(root)
            if not paths and url.startswith("file:"):  # such a URL may or may not be escaped
                base, paths = listing.find_files(unquote(root))
            if not paths:
                with suppress(FileNotFoundError):
                    filesystem.info(root)  # `exists` hides why a store could not be reached
                raise TallyboostError(f"Found no Parquet files at {redact_urls(root)}.")
        return FileListing(None if is_local else filesystem, base, paths)


class _Listing(ABC):
    def __init__(self, filesystem: AbstractFileSystem, checked_directories: set[str]) -> None:
        self._filesystem, self._checked_directories = filesystem, checked_directories
        self._names: dict[str, set[str]] = {}  # the entries of each directory listed so far

    def find_files(self, root: str) -> tuple[str, list[str]]:
        """The prefix of `root` before any wildcard, and the sorted data files that it matches."""
        base, sizes = self._find_sizes(root)
        if base not in sizes or len(sizes) > 1:  # a file that the caller names is always read
            directories = {path.rpartition("/")[0] for path in sizes}
            self._check_directories(directories)
            for path in sorted(sizes.keys() - self._names.keys()):
                _check_data_file(path, sizes[path])
        return base, sorted(path for path, size in sizes.items() if size)

    def _check_directories(self, directories: Iterable[str]) -> None:
        """Check `directories` and all their ancestors, outermost first."""
        pending, unchecked = list(directories), []
        while pending:
            directory = pending.pop()
            if directory not in self._checked_directories and not directory.endswith(":/"):
                self._checked_directories.add(directory)
                unchecked.append(directory)
                pending += self._get_parents(directory)
        unlisted = [path for path in unchecked if path and path not in self._names]
        existing = self._filter_existing(
            [f"{directory}/{name}" for directory in unlisted for name in MARKER_NAMES]
        )
        for directory in sorted(unchecked):
            names = self._names.get(directory)
            if names is None:
                names = {name for name in MARKER_NAMES if f"{directory}/{name}" in existing}
            if markers := MARKER_NAMES & names:
                _check_directory_markers(directory, markers, self._list_names)

    def _list_names(self, directory: str) -> set[str]:
        """Empty if `directory` is a file or cannot be listed."""
        with suppress(OSError):
            paths = self._filesystem.ls(directory, detail=False)
            return {path.rstrip("/").rpartition("/")[2] for path in paths}
        return set()

    def _get_parents(self, directory: str) -> list[str]:
        return [directory.rpartition("/")[0]]

    @abstractmethod
    def _filter_existing(self, paths: list[str]) -> set[str]: ...

    @abstractmethod
    def _find_sizes(self, root: str) -> tuple[str, dict[str, int]]:
        """The prefix of `root` before any wildcard, and the size of each visible file."""


class _LocalListing(_Listing):
    """fsspec does not follow links to directories, so it would omit their rows."""

    def _find_sizes(self, root: str) -> tuple[str, dict[str, int]]:
        base = root
        while WILDCARD_PATTERN.search(base) and not os.path.exists(base):
            base = os.path.dirname(base)
        if not os.path.exists(base):
            return base, {}
        matches = [""]
        if pattern := root[len(base) :].lstrip("/"):
            matches = glob.glob(pattern, root_dir=base, recursive=True)
        sizes: dict[str, int] = {}
        for match in filter(_is_visible, matches):
            sizes.update(self._walk_tree(_normalize_path(f"{base}/{match}"), ()))
        return _normalize_path(base), sizes

    def _walk_tree(
        self, path: str, ancestors: tuple[os.stat_result, ...]
    ) -> Iterator[tuple[str, int]]:
        """Yield files and their sizes. An unreadable entry is an error."""
        status = os.stat(path)
        if not stat.S_ISDIR(status.st_mode):
            yield path, status.st_size
            return
        if any(os.path.samestat(status, ancestor) for ancestor in ancestors) and status.st_ino:
            raise OSError(f"{path} is a symbolic link to an ancestor directory")
        self._names[path] = names = set(os.listdir(path))
        for name in filter(_is_visible, names):
            yield from self._walk_tree(f"{path.rstrip('/')}/{name}", (*ancestors, status))

    def _get_parents(self, directory: str) -> list[str]:
        targets = [os.path.realpath(directory)] if os.path.islink(directory) else []
        return super()._get_parents(directory) + targets

    def _filter_existing(self, paths: list[str]) -> set[str]:
        return {path for path in paths if os.access(path, os.F_OK)}


class _StoreListing(_Listing):
    def _find_sizes(self, root: str) -> tuple[str, dict[str, int]]:
        filesystem, base = self._filesystem, root
        if filesystem.exists(root):
            matches = {root: filesystem.info(root)}
        else:
            base = WILDCARD_PATTERN.split(root)[0].rpartition("/")[0]
            matches = filesystem.glob(root, detail=True)
            matches = {path: matches[path] for path in matches if _is_visible(path[len(base) :])}
            # Listing a directory takes one request; probing for each marker would take several.
            parents = {parent for path in matches for parent, _ in _split_ancestors(path, base)}
            parents.discard(base)
            with ThreadPoolExecutor(REQUEST_THREAD_COUNT) as pool:
                self._names.update(zip(parents, pool.map(self._list_names, parents), strict=True))
        sizes: dict[str, int] = {}
        for match, info in matches.items():
            is_file = info["type"] == "file" and info["size"]  # an empty one may mark a directory
            entries = {match: info} if is_file else filesystem.find(match, detail=True)
            for path, entry in entries.items():
                for parent, name in _split_ancestors(path, match.rstrip("/")):
                    self._names.setdefault(parent, set()).add(name)
                if _is_visible(path[len(base) :]):
                    sizes[path] = entry.get("size")
        return base, sizes

    def _filter_existing(self, paths: list[str]) -> set[str]:
        with ThreadPoolExecutor(REQUEST_THREAD_COUNT) as pool:
            results = pool.map(functools.partial(_is_accessible, self._filesystem), paths)
            return {path for path, exists in zip(paths, results, strict=True) if exists}


def _is_accessible(filesystem: AbstractFileSystem, path: str) -> bool:
    """Credentials may cover only the dataset's prefix. The exception class varies by store."""
    with suppress(Exception):
        return filesystem.exists(path)
    return False


def _split_ancestors(path: str, base: str) -> Iterator[tuple[str, str]]:
    """Each directory from the parent of `path` up to `base`, with its entry on that path."""
    while len(path) > len(base):
        path, _, name = path.rpartition("/")
        yield path, name


def _is_visible(relative_path: str) -> bool:
    return not any(
        name.startswith((".", "_")) and "=" not in name and name not in (".", "..")
        for name in relative_path.split("/")
    )


def _normalize_path(path: str) -> str:
    """Absolute, and without `.` or `..`. Links keep their names, which may be partition values."""
    head, separator, tail = f"{path}/".partition("/../")
    if not separator:
        return os.path.abspath(path).replace(os.sep, "/")
    head = os.path.abspath(head or "/")
    parent = os.path.dirname(os.path.realpath(head) if os.path.islink(head) else head)
    return _normalize_path(f"{parent.rstrip('/')}/{tail}")
