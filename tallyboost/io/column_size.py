"""Measures the decoded size of Arrow arrays whose values vary in length: text and lists."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tallyboost.data.dtypes import TEXT, get_canonical_type, infer_dtype, is_list_type
from tallyboost.data.list_columns import parse_element_name

SAMPLE_COUNT = 8  # of files, of row groups in each file, and of windows in a table
WINDOW_ROWS = 256
ELEMENT_BYTES = 8  # of a number, or of a text value's offset


class ColumnSize(NamedTuple):
    """The mean size of a row, in the window of the column where that is largest."""

    element_count: int
    decoded_bytes: int


def get_stored_names(names: Collection[str]) -> set[str]:
    """`names`, and the list columns of which they may be elements."""
    return {*names, *(element[0] for element in map(parse_element_name, names) if element)}


def sample_items[Item](
    items: Sequence[Item], count: int, get_size: Callable[[Item], float]
) -> list[Item]:
    """The `count` largest `items` by `get_size`, and `count` evenly spaced ones."""
    largest = sorted(range(len(items)), key=lambda index: -get_size(items[index]))[:count]
    spaced = range(0, len(items), max(-(-len(items) // count), 1))
    return [items[index] for index in sorted({*largest, *spaced})]


def measure_array(column: pa.Array | pa.ChunkedArray) -> ColumnSize:
    """The decoded size of a row of `column`, which is not empty."""
    if isinstance(column, pa.ChunkedArray):
        sizes = [measure_array(chunk) for chunk in column.chunks if len(chunk)]
        return max(sizes, default=ColumnSize(1, 0))
    if isinstance(column, pa.ExtensionArray):
        return measure_array(column.storage)
    if infer_dtype(column.type) == TEXT:
        totals = np.add.reduceat(get_text_lengths(column), np.arange(0, len(column), WINDOW_ROWS))
        return ColumnSize(1, int(totals.max()) // min(len(column), WINDOW_ROWS) + ELEMENT_BYTES)
    if is_list_type(column.type) and not isinstance(column, pa.DictionaryArray):
        if not len(elements := column.flatten()):
            return ColumnSize(1, ELEMENT_BYTES)
        count = -(-len(elements) // len(column))
        return ColumnSize(count, count * measure_array(elements).decoded_bytes)
    return ColumnSize(1, column.nbytes // len(column))


def get_text_lengths(column: pa.Array) -> np.ndarray:
    """The length in bytes of each value of `column`, without decoding a dictionary."""
    if isinstance(column, pa.DictionaryArray):
        lengths = np.append(get_text_lengths(column.dictionary), 0)
        return lengths[column.indices.cast(pa.int64()).fill_null(-1).to_numpy()]
    lengths = pc.binary_length(column.cast(get_canonical_type(column.type)))
    return lengths.fill_null(0).to_numpy().astype(np.int64)
