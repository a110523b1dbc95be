"""Validates a batch's values, and copies them to the device. It may run on any thread."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from tallyboost.data.categories import MAX_CATEGORY_NAMES
from tallyboost.data.column_batch import ColumnBatch, RowOrigin
from tallyboost.data.column_statistics import StatisticsCollector
from tallyboost.data.dtypes import decode_column
from tallyboost.data.key_encoder import EncodedFeatures, KeyEncoder
from tallyboost.data.labels import LabelStatistics
from tallyboost.data.schema import NUMBER_DTYPES, ORDERED_DTYPES, FeatureSchema
from tallyboost.data.sparse_rows import SparseRows, read_sparse_rows
from tallyboost.data.values import cast_values, compute_value_ids
from tallyboost.devices.base import Device
from tallyboost.devices.primitives import Array
from tallyboost.exceptions import TallyboostError
from tallyboost.io.conversion import convert_column
from tallyboost.io.role_columns import RoleValues


@dataclass
class EncodedBatch:
    """A validated batch, whose features and role values are on the device."""

    row_count: int
    library: str
    role_values: dict[str, Array]
    label_statistics: LabelStatistics | None
    features: list[EncodedFeatures] = field(default_factory=list)
    query_ids: pa.Array | None = None
    sparse: SparseRows | None = None
    categories: dict[str, pa.Array] = field(default_factory=dict)  # MAX_CATEGORY_NAMES + 1 at most


class BatchEncoder:
    """Encodes batches of `schema` for `device`. With `collects_statistics`, fills `collector`."""

    def __init__(self, device: Device, schema: FeatureSchema, collects_statistics: bool) -> None:
        self._device, self.schema = device, schema
        self.collector, self._collects_statistics = StatisticsCollector(schema), collects_statistics
        self.counts_classes = True  # until there are too many distinct labels
        self._key_encoder = KeyEncoder(device, schema)
        self._names_by_dtype: dict[str, list[str]] = {dtype: [] for dtype in ORDERED_DTYPES}
        for name in schema.numeric_features:
            self._names_by_dtype[schema.dtype_by_name[name]].append(name)

    def encode(self, batch: ColumnBatch, origin: RowOrigin) -> EncodedBatch:
        """Validate and encode `batch`. Errors name the row's fragment in `origin`."""
        schema, group = self.schema, self.schema.roles.group
        roles = RoleValues(self._device, schema.roles, batch, origin, self.counts_classes)
        result = EncodedBatch(batch.row_count, batch.library, roles.by_role, roles.label_statistics)
        result.query_ids = compute_value_ids(batch[group]) if group else None
        if result.query_ids is not None and result.query_ids.null_count:
            source = origin.find_name(result.query_ids.is_null().to_numpy(zero_copy_only=False))
            raise TallyboostError(f"Column {group!r} of {source} has a null query id.")
        for dtype in filter(self._names_by_dtype.get, ORDERED_DTYPES):
            result.features += self._encode_numeric(batch, origin, dtype, roles.active_mask)
        if schema.categorical_features:
            features, result.categories = self._encode_categorical(batch, origin, roles.active_mask)
            result.features.append(features)
        if schema.sparse_columns:
            lists = [decode_column(batch[name]) for name in schema.sparse_columns]
            result.sparse = read_sparse_rows(lists, schema.sparse_columns, origin.get_name(0))
        return result

    def _encode_numeric(
        self, batch: ColumnBatch, origin: RowOrigin, dtype: str, active_mask: np.ndarray | None
    ) -> list[EncodedFeatures]:
        schema, encoder, names = self.schema, self._key_encoder, self._names_by_dtype[dtype]
        matrices = batch.get_matrices(names) if dtype in NUMBER_DTYPES else []
        casts = [(m.indices, cast_values(m.values, m.null_mask, dtype)) for m in matrices]
        if others := sorted(set(range(len(names))).difference(*(m.indices for m in matrices))):
            encoded = []
            for name in map(names.__getitem__, others):
                column = convert_column(batch[name], name, schema, origin)
                encoded.append(encoder.encode_column(name, column)[0])
            casts.append((others, np.stack(encoded)))
        features = [encoder.upload_features([names[i] for i in indices], v) for indices, v in casts]
        if self._collects_statistics and dtype in ("timestamp", "float64"):
            others += [i for m in matrices if m.values.dtype.kind in "iu" for i in m.indices]
            for name in map(names.__getitem__, others):
                self.collector.add_numbers(name, batch[name], active_mask)
        return features

    def _encode_categorical(
        self, batch: ColumnBatch, origin: RowOrigin, active_mask: np.ndarray | None
    ) -> tuple[EncodedFeatures, dict[str, pa.Array]]:
        """The keys, and each feature's distinct values in the rows whose weight is above 0."""
        schema, names, encoder = self.schema, self.schema.categorical_features, self._key_encoder
        keys, categories = np.empty((len(names), batch.row_count), np.int64), {}
        columns = [convert_column(batch[name], name, schema, origin) for name in names]

        def hash_feature(index: int) -> None:
            name, column = names[index], columns[index]
            keys[index], distinct = encoder.encode_column(name, column)
            if active_mask is not None:
                distinct = encoder.encode_column(name, decode_column(column).filter(active_mask))[1]
            assert distinct is not None
            if self._collects_statistics:
                self.collector.add_texts(name, distinct)
            # A copy, since a slice would keep all the values alive.
            categories[name] = pa.concat_arrays([distinct[: MAX_CATEGORY_NAMES + 1]])

        # The size estimate keeps short columns on one thread, to avoid contention for the GIL.
        self._device.map(hash_feature, range(len(names)), 32 * batch.row_count)
        return encoder.upload_features(names, keys), categories
