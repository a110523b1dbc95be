"""Converts a column whose type differs from its feature's dtype in training."""

from __future__ import annotations

import bisect

import pyarrow as pa
import pyarrow.compute as pc

from tallyboost.data.column_batch import RowOrigin
from tallyboost.data.dtypes import TEXT, decode_column, infer_dtype, is_all_missing
from tallyboost.data.schema import NUMBER_DTYPES, FeatureSchema
from tallyboost.data.text_categories import CategoryMismatchError
from tallyboost.data.text_parsing import can_parse, parse_texts
from tallyboost.data.time_zones import reject_naive_times
from tallyboost.data.value_ids import widen_decimals
from tallyboost.exceptions import TallyboostError

EXPECTED_TEXT_FORMATS = {
    "timestamp": "an ISO 8601 date or timestamp",
    "duration": "a time as HH:MM:SS",
}


def is_compatible_dtype(dtype: str | None, expected_dtype: str) -> bool:
    """Whether a column of `dtype` can be read as `expected_dtype` without conversion."""
    return dtype in (expected_dtype, "null") or (
        dtype in NUMBER_DTYPES and expected_dtype in NUMBER_DTYPES
    )


def convert_column(
    column: pa.Array | pa.ChunkedArray, name: str, schema: FeatureSchema, origin: RowOrigin
) -> pa.Array | pa.ChunkedArray:
    """`column` in a type compatible with feature `name` of `schema`. Errors name its `origin`."""
    dtype, expected_dtype = infer_dtype(column.type), schema.dtype_by_name[name]
    if not is_compatible_dtype(dtype, expected_dtype):
        column = decode_column(column)
        if is_all_missing(column):
            return pa.nulls(len(column))
        if dtype == TEXT:
            column = _parse_column(column, name, expected_dtype, origin)
        elif expected_dtype == TEXT:
            column = _match_categories(column, name, schema, origin)
        else:
            source = _get_source(origin, pc.invert(column.is_null(nan_is_null=True)))
            raise TallyboostError(
                f"Column {name!r} of {source} has type {dtype}, but had type "
                f"{expected_dtype} in training."
            )
    if schema.get_metadata(name).requires_time_zone:
        reject_naive_times(column, name, origin.get_name(0))
    return column


def _parse_column(column: pa.Array, name: str, dtype: str, origin: RowOrigin) -> pa.Array:
    encoded = column.cast(pa.large_binary()).dictionary_encode()
    texts = encoded.dictionary
    try:
        return parse_texts(texts, dtype).take(encoded.indices)
    except ValueError:
        index = bisect.bisect(
            range(len(texts)), False, key=lambda last: not can_parse(texts[: last + 1], dtype)
        )
    cause = f"is not {EXPECTED_TEXT_FORMATS.get(dtype, 'a number or boolean')}"
    if can_parse(texts[index : index + 1], dtype):
        cause = "differs from earlier values in its UTC offset or precision"
    raise TallyboostError(
        f"Column {name!r} of {_get_source(origin, pc.equal(encoded.indices, index))} holds the "
        f"text {texts[index].as_py().decode(errors='replace')!r}, which {cause}. The column had "
        f"type {dtype} in training. Correct the value or replace it with null."
    ) from None


def _match_categories(
    column: pa.Array, name: str, schema: FeatureSchema, origin: RowOrigin
) -> pa.Array:
    if pa.types.is_floating(column.type):
        column = column.cast(pa.float64())
        column = pc.if_else(pc.is_nan(column), None, column)
    encoded = widen_decimals(column).dictionary_encode()
    try:
        categories = schema.get_metadata(name).text_categories.match_values(encoded.dictionary)
    except CategoryMismatchError as error:
        source = _get_source(origin, pc.equal(encoded.indices, error.index))
        raise TallyboostError(
            f"Column {name!r} of {source} has type {infer_dtype(column.type)}, such as "
            f"{encoded.dictionary[error.index]}, but was text in training{error}. "
            "Pass the column as text, formatted as in the training data."
        ) from None
    return pa.DictionaryArray.from_arrays(encoded.indices, categories)


def _get_source(origin: RowOrigin, mask: pa.Array) -> str:
    return origin.get_name(pc.index(mask, True).as_py())
