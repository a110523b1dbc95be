"""Selects a dataset's feature columns, infers their dtypes, and validates its role columns."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from tallyboost.data.dtypes import (
    TEXT,
    find_category_columns,
    get_canonical_type,
    infer_dtype,
    is_list_type,
)
from tallyboost.data.list_columns import get_element_names, infer_list_lengths, parse_element_name
from tallyboost.data.schema import (
    MAX_FEATURES,
    NUMBER_DTYPES,
    ColumnRoles,
    FeatureMetadata,
    FeatureSchema,
)
from tallyboost.data.sparse_rows import check_sparse_types
from tallyboost.data.time_zones import requires_time_zone
from tallyboost.exceptions import TallyboostError, format_suggestion
from tallyboost.io.arrow_schema import (
    find_common_dtype,
    find_non_null_fragments,
    get_column_type,
    get_value_type,
    is_partition_column,
)
from tallyboost.io.source import DataSource


def infer_schema(
    dataset: DataSource,
    roles: ColumnRoles,
    features: Sequence[str] | None,
    exclude: Sequence[str],
    categorical: Sequence[str],
    sparse: tuple[str, ...] = (),
) -> FeatureSchema:
    """The training schema of `dataset`, from the `train` arguments of the same names.

    If `features` is None, every column outside `roles`, `sparse` and `exclude` is a feature.
    """
    for name, count in Counter([*roles.names, *sparse]).items():
        if count > 1:
            raise TallyboostError(f"Column {name!r} is assigned more than one role.")
    columns = dict.fromkeys(name for _, schema in dataset.schemas for name in schema.names)
    list_columns = {f.name for _, schema in dataset.schemas for f in schema if is_list_type(f.type)}
    for parameter, names in (("exclude", exclude), ("categorical", categorical)):
        for name in (name for name in names if name not in columns):
            hint = _format_list_hint(name, list_columns) or format_suggestion(name, columns)
            raise TallyboostError(f"{parameter} names {name!r}, which is not a column.{hint}")
    if features is None:
        reserved = {*roles.names, *sparse, *dataset.ignored_columns}
        features = [name for name in columns if name not in reserved]
    elif roles.label in features:
        raise TallyboostError(f"The label {roles.label!r} cannot also be a feature.")
    elif roles.position in features:
        raise TallyboostError(f"The position {roles.position!r} cannot also be a feature.")
    excluded = set(exclude)
    requested = [name for name in dict.fromkeys(features) if name not in excluded]
    elements = _expand_lists(dataset, requested, columns, list_columns)
    expanded = tuple(
        dict.fromkeys(element for name in requested for element in elements.get(name, [name]))
    )
    categorical = [element for name in categorical for element in elements.get(name, [name])]
    if not (expanded or sparse) or len(expanded) > MAX_FEATURES:
        raise TallyboostError(f"Training needs 1 to {MAX_FEATURES} features, not {len(expanded)}.")
    _check_roles(dataset, roles, sparse)
    return _build_schema(dataset, expanded, roles, frozenset(categorical), sparse)


def _build_schema(
    dataset: DataSource,
    features: tuple[str, ...],
    roles: ColumnRoles,
    declared: frozenset[str],
    sparse: tuple[str, ...],
) -> FeatureSchema:
    """`declared` has the columns that the parameter `categorical` names."""
    common_dtypes = (find_common_dtype(dataset, name) for name in features)
    dtypes = tuple("float32" if dtype == "null" else dtype for dtype in common_dtypes)
    schemas, metadata = dataset.schemas, {}
    declared = declared.union(*(find_category_columns(schema) for _, schema in schemas))
    categorical = set(declared.intersection(features))
    for name, dtype in zip(features, dtypes, strict=True):
        if dtype == TEXT and name not in declared:
            categorical.add(name)
            is_partition = any(is_partition_column(schema, name) for _, schema in schemas)
            metadata[name] = FeatureMetadata(is_inferred_text=not is_partition)
        elif dtype == "timestamp":
            types = [(source, get_value_type(source, schema, name)) for source, schema in schemas]
            metadata[name] = FeatureMetadata(requires_time_zone=requires_time_zone(name, types))
    return FeatureSchema(
        features, dtypes, roles, frozenset(categorical), sparse, metadata=metadata, is_new=True
    )


def _expand_lists(
    dataset: DataSource, requested: list[str], columns: Mapping[str, None], list_columns: set[str]
) -> dict[str, list[str]]:
    """The element features of each list that is requested by name or as all of its elements."""
    requested_set, elements = set(requested), {}
    used = requested_set | infer_list_lengths(requested_set.difference(columns)).keys()
    for column in sorted(list_columns & used):
        for source, schema in dataset.schemas:
            get_value_type(source, schema, f"{column}[0]")
        elements[column] = get_element_names(column, _find_list_length(dataset, column))
        if column not in requested_set and not requested_set.issuperset(elements[column]):
            hint = _format_list_hint(elements[column][0], list_columns)
            raise TallyboostError(f"features names only part of column {column!r}.{hint}")
    for column in elements.keys() & infer_list_lengths(columns).keys():
        raise TallyboostError(
            f"The features of column {column!r} would be named {column + '[0]'!r} and so on, as "
            "other columns are. Rename one or the other, or add the list to exclude."
        )
    return elements


def _find_list_length(dataset: DataSource, column: str) -> int:
    if all(is_list_type(get_column_type(*pair, column)) for pair in dataset.schemas):
        return dataset.read_list_length(column)
    fragments = []
    for fragment, arrow_type in find_non_null_fragments(dataset, column):
        if not is_list_type(arrow_type):
            raise TallyboostError(
                f"Column {column!r} has lists, but type {arrow_type} in {fragment.name}."
            )
        fragments.append(fragment)
    if not fragments:
        raise TallyboostError(f"Column {column!r} has lists with no values. Add it to exclude.")
    return replace(dataset, fragments=fragments).read_list_length(column)


def _format_list_hint(name: str, list_columns: set[str]) -> str:
    column, _ = parse_element_name(name) or (None, 0)
    return f" A list is selected as a unit: specify {column!r}." if column in list_columns else ""


def check_schema(dataset: DataSource, schema: FeatureSchema) -> None:
    """Raise if `dataset` lacks a usable column of `schema`. Values are checked as they are read."""
    _check_roles(dataset, schema.roles, schema.sparse_columns)
    for (source, arrow_schema), name in itertools.product(dataset.schemas, schema.features):
        get_value_type(source, arrow_schema, name)


def _check_roles(dataset: DataSource, roles: ColumnRoles, sparse: Sequence[str]) -> None:
    for source, schema in dataset.schemas if sparse else ():
        types = [get_column_type(source, schema, name) for name in sparse]
        check_sparse_types(source, sparse, types)
    for (source, schema), name in itertools.product(dataset.schemas, roles.names):
        if infer_dtype(arrow_type := get_column_type(source, schema, name)) is None:
            raise TallyboostError(
                f"Column {name!r} of {source} has type {arrow_type}, not single values."
            )
    for name, dtype in [(name, find_common_dtype(dataset, name)) for name in roles.names]:
        allowed = (*NUMBER_DTYPES, "null", *[TEXT] * (name == roles.label))
        if name != roles.group and dtype not in allowed:
            raise TallyboostError(
                f"Column {name!r} of {dataset.schemas[0][0]} must contain numbers, not {dtype}."
            )


def unify_arrow_schemas(dataset: DataSource, names: Sequence[str]) -> pa.Schema:
    """A schema that can represent the columns `names` of every fragment of `dataset`."""
    fields = []
    for name in names:
        types = [get_canonical_type(get_column_type(*pair, name)) for pair in dataset.schemas]
        try:
            schemas = [pa.schema([(name, column_type)]) for column_type in types]
            fields += pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise TallyboostError(f"Column {name!r} differs between files: {error}") from error
    return pa.schema(fields)
