"""Looks up a column in every Arrow schema of a data source, and finds a dtype common to them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import pyarrow as pa

from tallyboost.data.dtypes import (
    decode_column,
    get_canonical_type,
    infer_dtype,
    is_all_missing,
    is_list_type,
)
from tallyboost.data.list_columns import parse_element_name
from tallyboost.data.schema import NUMBER_DTYPES
from tallyboost.exceptions import TallyboostError, format_suggestion
from tallyboost.io.fragment import Fragment, ScanOptions
from tallyboost.io.source import PARTITION_FIELD_METADATA, DataSource

PROBE_BATCH_ROWS = 1 << 14


def find_non_null_fragments(
    dataset: DataSource, name: str
) -> Iterator[tuple[Fragment, pa.DataType]]:
    """For each schema of `dataset`, the first fragment with a value in column `name`, and its type.

    Writers choose an arbitrary type for an all-null column: pandas float64, DuckDB int32.
    """
    resolved_schemas = set()
    for fragment in dataset.fragments:
        if fragment.schema_index not in resolved_schemas and (
            arrow_type := fragment.call_function(_probe_type, name)
        ):
            resolved_schemas.add(fragment.schema_index)
            yield fragment, arrow_type


def _probe_type(fragment: Fragment, name: str) -> pa.DataType | None:
    batches = fragment.read_batches(ScanOptions([name]), PROBE_BATCH_ROWS)
    columns = (decode_column(batch[name]) for batch in batches)
    return next((column.type for column in columns if not is_all_missing(column)), None)


def find_common_dtype(dataset: DataSource, name: str) -> str:
    """The dtype that represents the values of column `name` in every fragment of `dataset`."""
    types = [(source, get_value_type(source, schema, name)) for source, schema in dataset.schemas]
    try:
        return _promote_types(name, types)
    except TallyboostError:
        if any(name not in schema.names for _, schema in dataset.schemas):  # a list element
            raise
    non_null = find_non_null_fragments(dataset, name)
    return _promote_types(name, ((fragment.name, arrow_type) for fragment, arrow_type in non_null))


def _promote_types(name: str, types_by_source: Iterable[tuple[str, pa.DataType]]) -> str:
    common, first_source = "null", ""
    for source, arrow_type in types_by_source:
        dtype = str(infer_dtype(arrow_type))
        if common == "null":
            common, first_source = dtype, source
        elif dtype != common and {dtype, common} <= set(NUMBER_DTYPES):
            common = "float64"
        elif dtype not in (common, "null"):
            raise TallyboostError(
                f"Column {name!r} has type {common} in {first_source} but {dtype} in {source}."
            )
    return common


def get_column_type(source: str, schema: pa.Schema, name: str) -> pa.DataType:
    """The type of the single column `name` in `schema`. Errors name the fragment `source`."""
    indices = schema.get_all_field_indices(name)
    if not indices:
        raise TallyboostError(
            f"Column {name!r} is missing from {source}.{format_suggestion(name, schema.names)}"
        )
    if len(indices) > 1:
        raise TallyboostError(f"{source} has {len(indices)} columns named {name!r}.")
    return schema.field(indices[0]).type


def get_value_type(source: str, schema: pa.Schema, name: str) -> pa.DataType:
    """As `get_column_type`, but `name` may be a list element. Raises if it cannot be a feature."""
    element = parse_element_name(name)
    if element and not schema.get_all_field_indices(name):
        if not schema.get_all_field_indices(element[0]):
            raise TallyboostError(
                f"Column {name!r} is missing from {source}, as is a list {element[0]!r}."
            )
        name, column_type = element[0], get_column_type(source, schema, element[0])
        # A column of another type must be all null, which `ListExpander` checks as it reads.
        is_list = is_list_type(column_type)
        value_type = get_canonical_type(column_type).value_type if is_list else pa.null()
    else:
        value_type = column_type = get_column_type(source, schema, name)
    if infer_dtype(value_type) is None:
        raise TallyboostError(
            f"Column {name!r} of {source} has type {column_type}, which cannot be used. "
            "Add it to exclude."
        )
    return value_type


def is_partition_column(schema: pa.Schema, name: str) -> bool:
    """Whether column `name` of `schema` is a partition key."""
    fields = map(schema.field, schema.get_all_field_indices(name))
    return any(PARTITION_FIELD_METADATA.items() <= (f.metadata or {}).items() for f in fields)
