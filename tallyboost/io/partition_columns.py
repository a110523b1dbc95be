"""Hive-style partition columns, which depend on the files and not on how the caller named them.

Each `key=value` directory of a file's absolute path is a column. It is a default feature if its
value differs between the files of a call. Its type is the writer's if a footer or another source
records that, and otherwise the first type that parses every value and keeps them distinct. A stored
column of the same name must equal the directory's value.
"""

from __future__ import annotations

import datetime
import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tallyboost.data.dtypes import TEXT, decode_column, get_canonical_type, infer_dtype
from tallyboost.exceptions import TallyboostError

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# Hive writes the empty string as null, and Iceberg, DuckDB and Dask have written null as these.
NULL_PARTITION_VALUES = (None, "", "null", "NULL", "None", "<NA>", "NaT", "nan", "NaN")
PARTITION_PATTERN = re.compile(r"([^/=]+)=([^/]*)(?=/)")
_INTEGER = r"0|-?[1-9][0-9]*"
# As Arrow, Python, Rust and Java print floats. None of them writes 1.10 or 1E3.
_FLOAT = (
    r"-?((0|[1-9][0-9]{0,15})(\.0|\.[0-9]*[1-9])?(e[-+]?[0-9]+)?|[1-9]\.[0-9]+E-?[0-9]+"
    r"|inf|Infinity)|nan|NaN"
)
_DATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
_TIME = r"[ T][0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]{1,9})?)?"
_ZONE = r"(Z|[-+][0-9]{2}(:?[0-9]{2})?)"
DECIMAL_PRECISION = 15  # a float64 feature keeps this many digits
INFERRED_TYPES = [
    (_INTEGER, pa.int64()),
    (_INTEGER, pa.uint64()),
    (_FLOAT, pa.float64()),
    (r"(?i)true|false", pa.bool_()),
    (_DATE, pa.date32()),
    *((f"{_DATE}({_TIME})?", pa.timestamp(unit)) for unit in ("us", "ns")),
    *((_DATE + _TIME + _ZONE, pa.timestamp(unit, "UTC")) for unit in ("us", "ns")),
]


@dataclass(frozen=True)
class PartitionColumn:
    type: pa.DataType
    values: Mapping[str | None, pa.Scalar]  # by the text in the directory name


def parse_partition_path(path: str) -> dict[str, str | None]:
    """The text of each directory such as `day=3/` in `path`. The innermost of a key is used."""
    return {
        unquote(key): None if value == HIVE_NULL else unquote(value)
        for key, value in PARTITION_PATTERN.findall(path)
    }


def collect_partition_values(
    partitions: Iterable[Mapping[str, str | None]],
) -> dict[str, set[str | None]]:
    """The distinct values of each key in `partitions`."""
    texts_by_key: dict[str, set[str | None]] = {}
    for partition in partitions:
        for key, text in partition.items():
            texts_by_key.setdefault(key, set()).add(text)
    return texts_by_key


def infer_partition_column(
    key: str,
    directory_texts: Collection[str | None],
    schemas: Sequence[pa.Schema],
    pandas_metadata: Sequence[Mapping],
) -> PartitionColumn:
    """Parse the `directory_texts` of partition `key`.

    `schemas` and `pandas_metadata` are those of all sources, without partition columns.
    """
    texts = [text for text in directory_texts if text is not None]
    stored_types = [
        get_canonical_type(schema.field(index).type)
        for schema in schemas
        for index in schema.get_all_field_indices(key)
    ]
    writer_types = stored_types or [
        writer_type
        for metadata in pandas_metadata
        for column in metadata.get("columns", [])
        if column.get("name") == key and (writer_type := _convert_pandas_type(column))
    ]
    values = _parse_as_common_type(texts, writer_types)
    if values is None:
        values = _parse_as_inferred_type(texts)
    scalars: dict[str | None, pa.Scalar] = dict(zip(texts, values, strict=True))
    scalars[None] = pa.scalar(None, values.type)
    return PartitionColumn(values.type, scalars)


def parse_partition_values(texts: Sequence[str], value_type: pa.DataType) -> pa.Array | None:
    """`texts` parsed as `value_type`, or None if any is invalid."""
    strings, types = pa.array(texts, pa.string()), pa.types
    with suppress(pa.ArrowException, ValueError, ArithmeticError):
        if types.is_time(value_type):
            return pa.array(map(datetime.time.fromisoformat, texts), value_type)
        if types.is_duration(value_type):
            return strings.cast(pa.int64()).cast(value_type)
        return strings.cast(value_type)
    return None


def _parse_as_common_type(texts: list[str], value_types: list[pa.DataType]) -> pa.Array | None:
    schemas = [pa.schema([("value", value_type)]) for value_type in dict.fromkeys(value_types)]
    with suppress(pa.ArrowException):
        if schemas:
            common_type = pa.unify_schemas(schemas, promote_options="permissive").types[0]
            return parse_partition_values(texts, common_type)
    return None


def _parse_as_inferred_type(texts: list[str]) -> pa.Array:
    if not texts:
        return pa.nulls(0)
    scale = min(len(texts[0].partition(".")[2]), DECIMAL_PRECISION)
    decimal = rf"-?(0|[1-9][0-9]*)\.[0-9]{{{scale}}}", pa.decimal128(DECIMAL_PRECISION, scale)
    for pattern, value_type in (*INFERRED_TYPES, decimal):
        if all(re.fullmatch(pattern, text) for text in texts):
            values = parse_partition_values(texts, value_type)
            if values is not None and _is_lossless(texts, values):
                return values
    return pa.array(texts, pa.string())


def _is_lossless(texts: list[str], values: pa.Array) -> bool:
    if values.type == pa.float64():
        for text, value in zip(texts, values.to_pylist(), strict=True):
            if value == value and Decimal(text) != Decimal(repr(value)):  # not NaN, and rounded
                return False
    return len(values.unique()) == len(texts)


def _convert_pandas_type(column: Mapping) -> pa.DataType | None:
    """The type of an entry of the pandas metadata. That of a category's values is not recorded."""
    pandas_type, numpy_type = str(column.get("pandas_type")), str(column.get("numpy_type"))
    type_metadata = column.get("metadata") or {}
    if pandas_type == "unicode" or numpy_type.startswith(("str", "large_string")):
        return pa.string()
    if unit := re.match(r"(datetime64|timestamp|timedelta64|duration)\[(s|ms|us|ns)\b", numpy_type):
        if unit[1] in ("timedelta64", "duration"):
            return pa.duration(unit[2])
        return pa.timestamp(unit[2], type_metadata.get("timezone"))
    if pandas_type == "decimal" and 0 < type_metadata.get("precision", 0) <= 38:
        return pa.decimal128(type_metadata["precision"], type_metadata.get("scale", 0))
    if re.fullmatch(r"bool|u?int(8|16|32|64)|float(32|64)", pandas_type):
        return pa.type_for_alias(pandas_type)
    return {"date": pa.date32(), "time": pa.time64("us")}.get(pandas_type)


def check_stored_column(file: pq.ParquetFile, file_name: str, key: str, text: str | None) -> None:
    """Raise, naming `file_name`, unless every row of column `key` in `file` equals `text`."""
    schema = file.schema_arrow
    value_type = get_canonical_type(schema.field(schema.get_all_field_indices(key)[0]).type)
    expected = _parse_equal_values(text, value_type)
    if _match_statistics(file, key, expected, pa.types.is_floating(value_type)):
        return
    for batch in file.iter_batches(columns=[key], use_threads=False):
        column = decode_column(batch.column(0))
        for value in (column.unique() if infer_dtype(value_type) else column[:1]).to_pylist():
            if (value if value == value else None) not in expected:  # NaN is missing too
                raise TallyboostError(
                    f"Column {key!r} of {file_name} has {value!r}, but its directory is named "
                    f"{key}={'null' if text is None else text}. Rename the directory, or write "
                    "the file again with that value or without the column."
                )


@functools.lru_cache(maxsize=4096)
def _parse_equal_values(text: str | None, value_type: pa.DataType) -> list[Any]:
    """The values of `value_type` that a writer may format as `text`."""
    values: list[Any] = [None] if text in NULL_PARTITION_VALUES else []
    types, text = pa.types, text or ""
    candidates = [(text, value_type)]
    if infer_dtype(value_type) == TEXT:
        candidates.append((text.replace("+", " "), value_type))  # Iceberg's escape for a space
    elif types.is_integer(value_type):
        candidates.append((text, pa.decimal128(38, 0)))  # 1.0 or 1E3
    arrays = [parse_partition_values([candidate], target) for candidate, target in candidates]
    if infer_dtype(value_type) == "timestamp":
        naive, tz_aware = (
            parse_partition_values([text], pa.timestamp("us", zone)) for zone in (None, "UTC")
        )
        instants = [array for array in (naive, tz_aware) if array is not None]
        if naive is not None and (zone := getattr(value_type, "tz", None)):
            local = pc.assume_timezone(naive, zone, ambiguous="earliest", nonexistent="latest")
            instants.append(local)
        for instant in instants:
            converted = instant.cast(value_type, safe=False)
            arrays += [converted] if converted.cast(instant.type).equals(instant) else []
    return values + [array[0].as_py() for array in arrays if array is not None]


def _match_statistics(file: pq.ParquetFile, key: str, expected: list[Any], is_float: bool) -> bool:
    """Whether the footer proves that all values are `expected`. Bounds exclude NaN."""
    paths = file.reader.column_paths
    if [key] not in paths:
        return False
    leaf_index = paths.index([key])
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        statistics = group.column(leaf_index).statistics
        if statistics is None or not statistics.has_null_count:
            return False
        if statistics.null_count and None not in expected:
            return False
        if statistics.null_count < group.num_rows and (
            is_float
            or not statistics.has_min_max
            or statistics.min_raw != statistics.max_raw
            or statistics.min not in expected
        ):
            return False
    return True
