"""Reads the footers of all the files of a call, and checks the files against their paths."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Collection, Hashable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from tallyboost.exceptions import TallyboostError
from tallyboost.io.discovery import REQUEST_THREAD_COUNT, FileLister
from tallyboost.io.parquet import FileLocation
from tallyboost.io.parquet_fragment import ParquetFragment
from tallyboost.io.partition_columns import (
    check_stored_column,
    collect_partition_values,
    parse_partition_path,
)

LOCAL_THREAD_COUNT = 2  # more would only contend for the GIL
TRAILING_PARTITIONS_PATTERN = re.compile(r"(?:(?:^|/)[^/=]+=[^/]*)*/[^/]*$")


def open_files(
    urls: Collection[str], storage_options: Mapping
) -> list[list[tuple[ParquetFragment, pa.Schema]]]:
    """The files at each of `urls`, with their stored schemas. `storage_options` go to fsspec."""
    if not urls:
        return []
    listings = list(map(FileLister(storage_options).list_files, urls))
    locations = [FileLocation(path, item.filesystem) for item in listings for path in item.paths]
    partitions = [parse_partition_path(location.name) for location in locations]
    texts_by_key = collect_partition_values(partitions)
    varying_keys = {key for key, texts in texts_by_key.items() if len(texts) > 1}
    is_remote = any(filesystem is not None for filesystem, _, _ in listings)
    with ThreadPoolExecutor(REQUEST_THREAD_COUNT if is_remote else LOCAL_THREAD_COUNT) as pool:
        files = list(pool.map(functools.partial(_open_file, varying_keys), locations, partitions))
    _reject_duplicates((fragment for fragment, _ in files), partitions)
    remaining = iter(files)
    return [list(itertools.islice(remaining, len(paths))) for _, _, paths in listings]


def _open_file(
    varying_keys: set[str], location: FileLocation, partition: dict[str, str | None]
) -> tuple[ParquetFragment, pa.Schema]:
    with location.open_and_identify() as (location, file):
        metadata, schema = file.metadata, file.schema_arrow
        for key in filter(schema.get_all_field_indices, partition):
            if key in varying_keys or key in _parse_trailing_partitions(location.name):
                check_stored_column(file, location.name, key, partition[key])
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    offsets = np.cumsum([0, *(group.num_rows for group in groups)])
    row_count = int(offsets[-1])
    row_bytes = sum(group.total_byte_size for group in groups) // max(row_count, 1)
    return ParquetFragment(
        location.name, 0, row_count, location, offsets, row_bytes=row_bytes
    ), schema


def _parse_trailing_partitions(path: str) -> dict[str, str | None]:
    """The file's nearest partitions. In seed=3/data/part.parquet, `seed` is outside the dataset."""
    match = TRAILING_PARTITIONS_PATTERN.search(path)
    return parse_partition_path(match[0]) if match else {}


def _reject_duplicates(fragments: Iterable[ParquetFragment], partitions: Iterable[Mapping]) -> None:
    """Links to one file are different rows only if a partition column distinguishes them."""
    seen: dict[Hashable, list[tuple[ParquetFragment, Mapping]]] = {}
    for fragment, partition in zip(fragments, partitions, strict=True):
        location = fragment.location
        if not (fragment.row_count and location.identity):
            continue
        _, status = location.identity.last_verified
        file_id = id(location.filesystem), status.inode or location.path, location.identity.checksum
        aliases = seen.setdefault(file_id, [])
        for alias, other in aliases:
            if all(other.get(key, text) == text for key, text in partition.items()):
                suffix = "" if alias.name == fragment.name else f", also as {alias.name}"
                raise TallyboostError(
                    f"{fragment.name} is in the data twice{suffix}, so its rows would count twice. "
                    "Remove the overlapping source or the link. To upweight rows, pass weight."
                )
        aliases.append((fragment, partition))
