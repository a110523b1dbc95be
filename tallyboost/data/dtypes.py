"""Classifies Arrow column types, and identifies the library that a value comes from."""

from __future__ import annotations

import functools
from typing import Any

import pyarrow as pa

type ArrowColumn = pa.Array | pa.ChunkedArray
TEXT = "text"
CATEGORY_TYPE_NAME, VENDOR_NAME = "category", "tallyboost"  # of the opaque extension type
_VIEW_REPLACEMENTS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
_LIST_TYPES = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)


def infer_dtype(column_type: pa.DataType) -> str | None:
    """Return the dtype of `column_type`: a number or time dtype, TEXT, "null", or None.

    None means that the type is unsupported.
    """
    types, column_type = pa.types, get_canonical_type(column_type)
    if types.is_null(column_type):
        return "null"
    if column_type in (pa.float16(), pa.float32()):
        return "float32"
    if types.is_floating(column_type) or types.is_decimal(column_type):
        return "float64"
    if types.is_integer(column_type) or types.is_boolean(column_type):
        return "uint64" if column_type == pa.uint64() else "int64"
    if types.is_timestamp(column_type) or types.is_date(column_type):
        return "timestamp"
    if types.is_duration(column_type) or types.is_time(column_type):
        return "duration"
    text_types = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
    return TEXT if column_type in text_types or types.is_fixed_size_binary(column_type) else None


def get_canonical_type(column_type: pa.DataType) -> pa.DataType:
    """Return `column_type` without dictionary encoding, extension, or view layout.

    Few Arrow compute functions accept those.
    """
    if pa.types.is_dictionary(column_type):
        return get_canonical_type(column_type.value_type)
    if isinstance(column_type, pa.BaseExtensionType):
        return get_canonical_type(column_type.storage_type)
    return _VIEW_REPLACEMENTS.get(column_type, column_type)


def is_list_type(column_type: pa.DataType) -> bool:
    """Return whether the canonical type of `column_type` is a list type."""
    return isinstance(get_canonical_type(column_type), _LIST_TYPES)


def decode_column(column: ArrowColumn) -> pa.Array:
    """Return `column` as one Arrow array of its canonical type."""
    if isinstance(column, pa.ChunkedArray):
        if column.num_chunks > 1:  # one by one, since not all dictionaries can be merged
            return pa.concat_arrays([decode_column(chunk) for chunk in column.chunks])
        column = column.chunk(0) if column.num_chunks else column.combine_chunks()
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    canonical = get_canonical_type(column.type)
    if pa.types.is_dictionary(column.type):
        return column.dictionary.cast(canonical).take(column.indices)
    return column if column.type == canonical else column.cast(canonical)  # a no-op cast is slow


def is_all_missing(column: pa.Array) -> bool:
    """Return whether every value of `column`, a result of `decode_column`, is null or NaN."""
    return not column.is_null(nan_is_null=True).false_count


def get_library_name(value: object) -> str:
    """Return the package that defines the class of `value` or its nearest recognized base class."""
    return _get_type_library(type(value))  # type: ignore[arg-type]


@functools.cache
def _get_type_library(value_type: type) -> str:
    packages = [base.__module__.partition(".")[0] for base in value_type.__mro__]
    return next((p for p in packages if p in ("dask", "cudf", "pandas", "polars")), packages[0])


def is_cudf(value: object) -> bool:
    """Return whether `value` is a cuDF object, without importing cuDF."""
    return get_library_name(value) == "cudf"


def mark_category_type(column_type: pa.DataType, dtype: Any) -> pa.DataType:
    """Wrap `column_type` in an extension type if the pandas or cuDF `dtype` is a category.

    That dtype declares a feature categorical, but Arrow converts it to a dictionary, which is
    otherwise only an encoding. Unlike field metadata, a type survives when columns are moved into
    another table.
    """
    if getattr(dtype, "name", None) == "category" and _is_categorical(column_type, dtype.ordered):
        return pa.opaque(column_type, CATEGORY_TYPE_NAME, VENDOR_NAME)
    return column_type


def find_category_columns(schema: pa.Schema) -> set[str]:
    """Return the columns of `schema` that `mark_category_type` or pandas metadata declares."""
    ordered_by_name = {
        entry.get("field_name", entry.get("name")): (entry.get("metadata") or {}).get("ordered")
        for entry in (schema.pandas_metadata or {}).get("columns", ())
        if entry.get("pandas_type") == "categorical"
    }
    return {
        field.name
        for field in schema
        if getattr(field.type, "vendor_name", None) == VENDOR_NAME
        or (
            field.name in ordered_by_name
            and _is_categorical(field.type, ordered_by_name[field.name])
        )
    }


def _is_categorical(column_type: pa.DataType, is_ordered: bool | None) -> bool:
    """An ordered category of numbers or times stays numeric, so it accepts monotone constraints."""
    dtype = infer_dtype(column_type)
    return dtype == TEXT or (dtype not in (None, "null") and not is_ordered)
