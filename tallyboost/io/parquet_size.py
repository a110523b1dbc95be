"""Measures the decoded size of Parquet columns from footers and sampled values.

A footer records the encoded size, which for dictionary-encoded text can be thousands of times less.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tallyboost.data.dtypes import TEXT, infer_dtype
from tallyboost.io.column_size import (
    ELEMENT_BYTES,
    SAMPLE_COUNT,
    ColumnSize,
    get_text_lengths,
    measure_array,
    sample_items,
)
from tallyboost.io.parquet import FileLocation, has_small_dictionary

DECODED_SAMPLE_ROWS = 16
DICTIONARY_BATCH_ROWS = 1 << 14
MAX_SAMPLED_DICTIONARY_BYTES = 1 << 22
SHORT_TEXT_BYTES = 256
SAMPLE_BUFFER_BYTES = 1 << 16


class _ColumnChunk(NamedTuple):
    location: FileLocation
    metadata: pq.FileMetaData
    row_group_index: int
    size: ColumnSize  # according to the footer
    text_bytes: int  # encoded, in the entire column chunk
    is_dictionary: bool  # whether to read it as a dictionary


def measure_files(
    locations: Sequence[FileLocation], names: set[str]
) -> Iterator[tuple[str, ColumnSize]]:
    """Yield samples of the size of each column in `names`, from the files at `locations`."""
    is_remote = any(location.filesystem for location in locations)
    chunks = defaultdict(list)
    with ThreadPoolExecutor(2 * SAMPLE_COUNT) as pool:
        map_items: Callable = pool.map if is_remote else map
        for footer in map_items(lambda location: list(_sample_chunks(location, names)), locations):
            for name, chunk in footer:
                chunks[name].append(chunk)
                yield name, chunk.size
        # A long value in a dictionary makes its chunk the largest, though only slightly.
        largest = {name: max(chunks[name], key=lambda chunk: chunk.text_bytes) for name in chunks}
        text_chunks = {name: chunk for name, chunk in largest.items() if chunk.text_bytes}
        sizes = map_items(_measure_text, text_chunks, text_chunks.values())
        yield from zip(text_chunks, sizes, strict=True)


def _sample_chunks(location: FileLocation, names: set[str]) -> Iterator[tuple[str, _ColumnChunk]]:
    with location.open_file() as file:
        metadata, schema, leaves = file.metadata, file.schema_arrow, defaultdict(list)
        for leaf_index, path in enumerate(file.reader.column_paths):
            if path[0] in names:
                leaves[path[0]].append(leaf_index)
        widths = {i: file.schema.column(i).length for indices in leaves.values() for i in indices}
    groups = [(index, metadata.row_group(index)) for index in range(metadata.num_row_groups)]
    groups = [(index, group) for index, group in groups if group.num_rows]
    groups = sample_items(groups, SAMPLE_COUNT, lambda g: g[1].total_byte_size / g[1].num_rows)
    for name, leaf_indices in leaves.items():
        is_text = infer_dtype(schema.field(schema.get_all_field_indices(name)[0]).type) == TEXT
        for group_index, group in groups:
            count = fixed_bytes = text_bytes = 0
            for leaf_index in leaf_indices:
                leaf = group.column(leaf_index)
                count += leaf.num_values
                fixed_bytes += leaf.num_values * max(widths[leaf_index], ELEMENT_BYTES)
                text_bytes += leaf.total_uncompressed_size * (leaf.physical_type == "BYTE_ARRAY")
            size = ColumnSize(*(-(-n // group.num_rows) for n in (count, fixed_bytes + text_bytes)))
            is_small = is_text and has_small_dictionary(leaf, MAX_SAMPLED_DICTIONARY_BYTES)
            yield name, _ColumnChunk(location, metadata, group_index, size, text_bytes, is_small)


def _measure_text(name: str, chunk: _ColumnChunk) -> ColumnSize:
    """Decode the first rows; or if the dictionary has a long value, count its uses in all rows."""
    dictionary_columns, decoded_bytes = [name] * chunk.is_dictionary, 0
    batch_rows = DICTIONARY_BATCH_ROWS if chunk.is_dictionary else DECODED_SAMPLE_ROWS
    with chunk.location.open_file(SAMPLE_BUFFER_BYTES, 1, chunk.metadata, dictionary_columns) as f:
        for batch in f.iter_batches(batch_rows, [chunk.row_group_index], [name], False):
            column = batch.column(0)
            decoded_bytes = max(decoded_bytes, measure_array(column).decoded_bytes)
            if not (chunk.is_dictionary and isinstance(column, pa.DictionaryArray)):
                break
            if get_text_lengths(column.dictionary).max(initial=0) <= SHORT_TEXT_BYTES:
                break
    return ColumnSize(1, decoded_bytes)
