"""Opens the user's `data` argument as fragments and Arrow schemas."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from tallyboost.data.column_batch import MatrixFrame
from tallyboost.data.dtypes import decode_column, get_library_name, is_cudf
from tallyboost.exceptions import TallyboostError
from tallyboost.io.dataframe import FrameFragment, describe_frame, to_arrow_table
from tallyboost.io.footers import open_files
from tallyboost.io.fragment import Fragment, ScanOptions
from tallyboost.io.partition_columns import collect_partition_values, infer_partition_column

if TYPE_CHECKING:
    from distributed import Client

UNNAMED_INDEX_PATTERN = re.compile(r"__index_level_[0-9]+__|__null_dask_index__")
PARTITION_FIELD_METADATA = {b"tallyboost": b"partition"}  # marks the field of a partition key
LIST_PROBE_ROWS = 256


@dataclass(frozen=True)
class DataSource:
    """The fragments and schemas of one dataset."""

    fragments: list[Fragment]  # in row order; none is empty
    schemas: list[tuple[str, pa.Schema]]  # each distinct one, with the name of its first fragment
    ignored_columns: set[str]  # not default features: saved indexes and constant partition columns

    @property
    def row_count(self) -> int:
        return sum(fragment.row_count for fragment in self.fragments)

    def read_list_length(self, column: str) -> int:
        """The length of the first list in `column`. The others are checked as they are read."""
        lengths = ((f, f.call_function(_read_list_length, column)) for f in self.fragments)
        fragment, length = next((p for p in lengths if p[1] is not None), (self.fragments[0], 0))
        if not length:
            raise TallyboostError(
                f"Column {column!r} of {fragment.name} has lists with no values, which cannot be "
                "used. Add it to exclude."
            )
        return length

    def require_rows(self, name: str) -> None:
        """Raise if this source, which the argument `name` supplied, is empty."""
        if not self.fragments:
            raise TallyboostError(f"There are no rows in {name!r}.")


def _read_list_length(fragment: Fragment, column: str) -> int | None:
    """The length of the first non-null list, which a Parquet footer does not record."""
    for batch in fragment.read_batches(ScanOptions([column]), LIST_PROBE_ROWS):
        if len(lists := decode_column(batch[column]).drop_null()):
            return len(lists[0])
    return None


def open_data_source(
    data: Any, storage_options: Mapping | None = None, client: Client | None = None
) -> DataSource:
    """Open `data`: a path, URL or frame, or a list of them.

    `storage_options` go to fsspec. A Dask frame is computed with `client`, or else locally.
    """
    sources = data if isinstance(data, list | tuple) else [data]
    storage_options = storage_options or {}
    results = [open_fragments(source, storage_options, client) for source in sources]
    urls = [os.fsdecode(s) for s, result in zip(sources, results, strict=True) if result is None]
    files = iter(open_files(urls, storage_options))
    opened: list[tuple[Fragment, pa.Schema]] = []
    for result in results:
        opened += next(files) if result is None else result
    return _combine_fragments([pair for pair in opened if pair[0].row_count] or opened[:1])


def open_fragments(
    source: Any, storage_options: Mapping, client: Client | None
) -> list[tuple[Fragment, pa.Schema]] | None:
    """The fragments of one `source`, each with its stored schema. Each source type has a branch.

    None means a Parquet path: those are opened together, to detect overlaps and share requests.
    `storage_options` and `client` are those of `open_data_source`.
    """
    if isinstance(source, str | os.PathLike):
        return None
    is_frame = hasattr(source, "columns")
    if is_frame and get_library_name(source) == "dask":
        from tallyboost.io.dask_dataframe import compute_locally, compute_on_cluster  # imports Dask

        return compute_locally(source) if client is None else compute_on_cluster(client, source)
    if isinstance(source, MatrixFrame) or (is_frame and is_cudf(source)):
        return [_open_frame(source)]
    if is_frame and hasattr(source, "__arrow_c_stream__"):
        return [_open_frame(to_arrow_table(source))]
    raise TallyboostError(
        f"Cannot use a {type(source).__name__} as data. Pass Parquet paths; a Dask, pandas, cuDF "
        "or Polars frame; or an Arrow table. For arrays, use an estimator such as "
        "BoostedClassifier."
    )


def _open_frame(frame: Any) -> tuple[Fragment, pa.Schema]:
    row_count, schema = describe_frame(frame)
    return FrameFragment("the frame", 0, row_count, frame), schema


def _combine_fragments(opened: list[tuple[Fragment, pa.Schema]]) -> DataSource:
    """Deduplicate the schemas, and add the partition columns to them."""
    pandas_metadata = _collect_pandas_metadata(schema for _, schema in opened)
    stored_schemas, stored_indices = _index_schemas(schema for _, schema in opened)
    partitions = [fragment.parse_partition() for fragment, _ in opened]
    texts_by_key = collect_partition_values(partitions)
    columns = {
        key: infer_partition_column(key, texts, stored_schemas, pandas_metadata)
        for key, texts in texts_by_key.items()
    }
    stored_names = [set(schema.names) for schema in stored_schemas]
    schemas: list[tuple[str, pa.Schema]] = []
    schema_indices: dict[tuple[int | str, ...], int] = {}
    fragments = []
    for (fragment, schema), index, partition in zip(
        opened, stored_indices, partitions, strict=True
    ):
        keys = [key for key in partition if key not in stored_names[index]]
        schema_index = schema_indices.setdefault((index, *partition), len(schemas))
        if schema_index == len(schemas):
            for key in partition:
                schema = _add_partition_field(schema, key, columns[key].type)
            schemas.append((fragment.name, schema))
        if keys or schema_index:
            values = {key: columns[key].values[partition[key]] for key in keys}
            fragment = replace(fragment, partition_values=values, schema_index=schema_index)
        if fragment.row_count:
            fragments.append(fragment)
    all_stored_names = set().union(*stored_names)
    ignored = {key for key, texts in texts_by_key.items() if len(texts) == 1} - all_stored_names
    ignored.update(filter(UNNAMED_INDEX_PATTERN.fullmatch, all_stored_names))
    for metadata in pandas_metadata:
        ignored.update(n for n in metadata.get("index_columns", []) if isinstance(n, str))
    return DataSource(fragments, schemas, ignored)


def _add_partition_field(schema: pa.Schema, key: str, value_type: pa.DataType) -> pa.Schema:
    """A column that the file also stores keeps its index and type, and is only marked."""
    for index in schema.get_all_field_indices(key):
        return schema.set(index, schema.field(index).with_metadata(PARTITION_FIELD_METADATA))
    return schema.append(pa.field(key, value_type, True, PARTITION_FIELD_METADATA))


def _collect_pandas_metadata(schemas: Iterable[pa.Schema]) -> list[dict[str, Any]]:
    """Parse each distinct metadata document once."""
    distinct = {(schema.metadata or {}).get(b"pandas"): schema for schema in schemas}
    return [schema.pandas_metadata for text, schema in distinct.items() if text]


def _index_schemas(schemas: Iterable[pa.Schema]) -> tuple[list[pa.Schema], list[int]]:
    """The distinct schemas, and the index of each schema among them."""
    distinct: list[pa.Schema] = []
    indices = []
    for schema in schemas:
        indices.append(next((i for i, s in enumerate(distinct) if schema.equals(s)), len(distinct)))
        if indices[-1] == len(distinct):
            distinct.append(schema)
    return distinct, indices
