"""Statistics of entire training columns, and the checks and feature metadata derived from them."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tallyboost.data.categories import Category
from tallyboost.data.dtypes import ArrowColumn, decode_column, get_canonical_type
from tallyboost.data.schema import FeatureSchema
from tallyboost.data.text_categories import TextStatistics, compute_text_statistics
from tallyboost.data.text_parsing import MAX_EXACT_INTEGER
from tallyboost.data.value_ids import widen_decimals
from tallyboost.data.values import cast_column, compute_value_ids
from tallyboost.exceptions import TallyboostError

MAX_EXACT_DIGITS = 15  # in a float64
MAX_KEY_COUNT = 256  # with more distinct keys, the rounding is finer than the default bins
ROUNDING_SAMPLE_ROWS = 4096  # tested first, which suffices for most columns


@dataclass(frozen=True)
class RoundingStatistics:
    """Detects a numeric feature whose 64-bit keys merge values that a model could distinguish."""

    # For each key, the minimum and maximum id of its values. None above MAX_KEY_COUNT keys.
    id_bounds: Mapping[float, tuple[int, int]] | None = field(default_factory=dict)

    def merge(self, other: RoundingStatistics) -> RoundingStatistics:
        """Return the statistics of the rows of both `self` and `other`."""
        if self.id_bounds is None or other.id_bounds is None:
            return RoundingStatistics(None)
        ids = dict(self.id_bounds)
        for key, bounds in other.id_bounds.items():
            combined = *bounds, *ids.get(key, bounds)
            ids[key] = min(combined), max(combined)
        return RoundingStatistics(ids if len(ids) <= MAX_KEY_COUNT else None)

    def check_precision(self, name: str, dtype: str) -> None:
        """Raise if distinct values of column `name` share a key of `dtype`."""
        if all(low == high for low, high in (self.id_bounds or {}).values()):
            return
        precision, exact, rounded = "as float64", "subtract a constant", "float64"
        if dtype == "timestamp":
            precision, exact, rounded = "in microseconds", "cast it to int64", "timestamp[us]"
        raise TallyboostError(
            f"Column {name!r} is compared {precision}, which merges some of its distinct values. "
            f"To keep them distinct, {exact}, or pass categorical=[{name!r}] if they are ids. "
            f"To accept the rounding, cast it to {rounded}."
        )


def may_lose_precision(column_type: pa.DataType, dtype: str) -> bool:
    """Return whether distinct values of `column_type` can share a key of `dtype`."""
    column_type = get_canonical_type(column_type)
    if pa.types.is_timestamp(column_type):
        return column_type.unit == "ns"
    if pa.types.is_decimal(column_type):
        return column_type.precision > MAX_EXACT_DIGITS
    return dtype == "float64" and column_type in (pa.int64(), pa.uint64())


def compute_rounding_statistics(column: pa.Array, dtype: str) -> RoundingStatistics:
    """Return the range of value ids in `column` for each of its keys of `dtype`."""
    if pa.types.is_integer(column.type):  # only the integers that float64 rounds are counted
        low, high = (bound or 0 for bound in pc.min_max(column).as_py().values())
        if max(-low, high) < MAX_EXACT_INTEGER:
            return RoundingStatistics()
        column = column.filter(np.abs(cast_column(column, dtype)) >= MAX_EXACT_INTEGER)
    for rows in (column[:ROUNDING_SAMPLE_ROWS], column):
        distinct = widen_decimals(rows).unique().drop_null()
        keys, inverse = np.unique(cast_column(distinct, dtype), return_inverse=True)
        if len(keys) > MAX_KEY_COUNT:
            return RoundingStatistics(None)
    ids = compute_value_ids(distinct).to_numpy()
    lows, highs = np.full(len(keys), ids.max(initial=0)), np.full(len(keys), ids.min(initial=0))
    np.minimum.at(lows, inverse, ids)
    np.maximum.at(highs, inverse, ids)
    bounds = zip(lows.tolist(), highs.tolist(), strict=True)
    return RoundingStatistics(dict(zip(keys.tolist(), bounds, strict=True)))


ColumnStatistics = dict[str, Any]  # a TextStatistics or RoundingStatistics by feature name
# The feature name and the categories of each encoding. Hashed categories are None.
FeatureCategories = Iterable[tuple[str, Sequence[Category | None] | None]]


class StatisticsCollector:
    """Accumulates `statistics` from the batches of one scan. Thread-safe."""

    def __init__(self, schema: FeatureSchema) -> None:
        self.statistics: ColumnStatistics = {}
        self._schema, self._lock = schema, threading.Lock()

    def add_texts(self, name: str, distinct: pa.Array) -> None:
        """Add the `distinct` values of feature `name`, if it is a text feature."""
        if name in self._schema.text_features and len(distinct):
            patterns = self.statistics.get(name, TextStatistics()).patterns
            self._merge(name, compute_text_statistics(distinct, patterns))

    def add_numbers(self, name: str, column: ArrowColumn, active_mask: np.ndarray | None) -> None:
        """Add `column` of feature `name`. `active_mask` selects the rows of positive weight."""
        dtype = self._schema.dtype_by_name[name]
        is_bounded = self.statistics.get(name, RoundingStatistics()).id_bounds is not None
        if self._schema.is_new and is_bounded and may_lose_precision(column.type, dtype):
            column = decode_column(column)
            column = column if active_mask is None else column.filter(active_mask)
            self._merge(name, compute_rounding_statistics(column, dtype))

    def _merge(self, name: str, statistics: Any) -> None:
        with self._lock:
            self.statistics[name] = statistics.merge(self.statistics.get(name, statistics))


def finalize_schema(
    schema: FeatureSchema, by_worker: Sequence[ColumnStatistics], categories: FeatureCategories
) -> FeatureSchema:
    """Return `schema` with the model's `categories` and the statistics `by_worker` applied.

    Raises for a column that cannot be used in its stored type.
    """
    formats = {}
    for name in filter(set().union(*by_worker).__contains__, schema.features):
        statistics, *others = (part[name] for part in by_worker if name in part)
        for other in others:
            statistics = statistics.merge(other)
        metadata = schema.get_metadata(name)
        if isinstance(statistics, RoundingStatistics):
            statistics.check_precision(name, schema.dtype_by_name[name])
            continue
        if metadata.is_inferred_text:
            _check_text(name, statistics)
        formats[name] = statistics.category_format
        if not schema.is_new:  # keep init_model's format unless the new categories conflict with it
            initial_format = metadata.text_categories.hashed_format
            conflicts = any(f"%0{width}d" != initial_format for width in statistics.padded_widths)
            formats[name] = None if conflicts else initial_format
    return attach_categories(replace(schema, is_new=False), categories, formats)


def attach_categories(
    schema: FeatureSchema, categories: FeatureCategories, formats: Mapping[str, str | None]
) -> FeatureSchema:
    """Return `schema` with its text features' `categories`, and the `formats` of hashed ones."""
    names: dict[str, dict[str, None]] = {name: {} for name in schema.text_features}
    hashed, metadata = set(), dict(schema.metadata)
    for name, values in categories:
        if values is None:
            hashed.add(name)
        elif name in names:
            names[name] |= dict.fromkeys(map(str, values))
    for name, category_names in names.items():
        current = schema.get_metadata(name)
        hashed_format = formats.get(name, current.text_categories.hashed_format)
        text_categories = replace(
            current.text_categories,
            names=tuple(category_names),
            is_hashed=name in hashed,
            hashed_format=hashed_format if name in hashed else None,
        )
        metadata[name] = replace(current, text_categories=text_categories, is_inferred_text=False)
    return replace(schema, metadata=metadata)


def _check_text(name: str, statistics: TextStatistics) -> None:
    if statistics.example is None:
        return
    alternative = f"If the values are codes, pass categorical=[{name!r}]."
    if statistics.patterns == {"number"}:
        raise TallyboostError(
            f"Column {name!r} contains numbers with fractions as text, such as "
            f"{statistics.example!r}, which would train as categories. Cast it to a float type, "
            f"for example with pandas.to_numeric. {alternative}"
        )
    if statistics.patterns == {"list"}:
        raise TallyboostError(
            f"Column {name!r} contains lists of numbers as text, such as "
            f"{statistics.example[:40]!r}, which would train as categories. Store it as a list "
            "type. Dask converts lists to text unless its dataframe.convert-string option is "
            f"False. {alternative}"
        )
