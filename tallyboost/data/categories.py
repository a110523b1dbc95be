"""Category keys: 64-bit hashes of values, independent of any file's or frame's dictionary codes.

Models store these keys, so the hash is part of the format: see docs/model-format.md.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tallyboost.data.dtypes import ArrowColumn
from tallyboost.data.value_ids import hash_texts
from tallyboost.data.values import KEY_VERSION, MISSING_KEY, compute_value_ids

Category = int | str
RESERVED_KEY_BITS = 3  # low bits that are 0 in every key, so no key equals MISSING_KEY
MAX_CATEGORY_NAMES = 255  # per categorical feature


def hash_ids(ids: pa.Array) -> np.ndarray:
    """Return the int64 keys of `ids`, a result of `compute_value_ids` without nulls."""
    if ids.type == pa.int64():
        return _mix_bits(ids.to_numpy().view(np.uint64))
    return _mix_bits(hash_texts(ids))


def _mix_bits(words: np.ndarray) -> np.ndarray:
    words = (words ^ words >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> 27) * np.uint64(0x94D049BB133111EB)
    return (words ^ words >> 31).view(np.int64) >> RESERVED_KEY_BITS << RESERVED_KEY_BITS


def hash_column(column: ArrowColumn, key_version: int = KEY_VERSION) -> tuple[np.ndarray, pa.Array]:
    """Return the keys of `column` under `key_version`, and its distinct ids. Nulls are missing."""
    if isinstance(column, pa.ChunkedArray) and column.num_chunks == 1:
        column = column.chunk(0)
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if isinstance(column, pa.DictionaryArray) and 0 < 2 * len(column.dictionary) < len(column):
        keys = np.append(hash_column(column.dictionary, key_version)[0], MISSING_KEY)
        codes = column.indices
        used = hash_column(column.dictionary.take(codes.unique()), key_version)[1]
        return keys[codes.cast(pa.int64()).fill_null(len(keys) - 1).to_numpy()], used
    encoded = compute_value_ids(column, key_version).dictionary_encode()
    keys = np.append(hash_ids(encoded.dictionary), MISSING_KEY)
    return keys[encoded.indices.fill_null(len(keys) - 1).to_numpy()], encoded.dictionary


def to_categories(distinct: pa.Array) -> list[Category]:
    """Convert the value ids `distinct` to Python integers or strings."""
    values = distinct.to_pylist()
    return [v.decode(errors="surrogateescape") if isinstance(v, bytes) else v for v in values]


def hash_categories(names: Sequence[Any]) -> np.ndarray:
    """Return the keys of `names`, which are all integers or all strings."""
    if all(isinstance(name, str) for name in names):
        encoded = [name.encode(errors="surrogateescape") for name in names]
        return hash_ids(pa.array(encoded, pa.large_binary()))
    return _mix_bits(np.array(names, np.int64).view(np.uint64))  # `pa.array` would import pandas
