"""A fitted linear model and its feature encoding."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tallyboost.data.categories import RESERVED_KEY_BITS, Category
from tallyboost.data.schema import ColumnRoles, FeatureSchema
from tallyboost.data.values import MISSING_KEY
from tallyboost.devices.primitives import Array
from tallyboost.objectives.base import Objective


def truncate_keys(keys: Array, bits: int) -> Array:
    """Truncate category `keys` to `bits` bits, unless `bits` is 0. MISSING_KEY is preserved."""
    mask = (1 << bits + RESERVED_KEY_BITS) - 1
    return np.where(keys == MISSING_KEY, keys, keys & mask) if bits else keys


def widen_integers(schema: FeatureSchema) -> FeatureSchema:
    """Return `schema` with integer features as float64, so later data keeps its fractions."""
    dtypes = [
        "float64" if "int" in dtype and name not in schema.categorical_set else dtype
        for name, dtype in schema.dtype_by_name.items()
    ]
    return replace(schema, dtypes=tuple(dtypes))


@dataclass(frozen=True)
class CategoryVocabulary:
    """The keys of a categorical feature, each with one weight. The last is for nulls."""

    keys: np.ndarray  # ascending, so the last is MISSING_KEY
    names: tuple[Category, ...] | None  # of all but the last key, unless they are hashed
    hash_bits: int
    # Training rows per key. An unseen category gets the mean of the weights, weighted by these. It
    # contributes 0 if this is empty (hashed or masked keys), and is null if None (format 2).
    row_counts: tuple[int, ...] | None


@dataclass(frozen=True)
class LinearFeatures:
    """The encoded features of a row, in the order of the weights.

    Dense: the standardized numeric features, then an indicator for each that had missing values.
    The intercept follows. Sparse: the categories of each vocabulary, then `indices`.
    """

    centres: np.ndarray  # of each numeric feature
    scales: np.ndarray
    has_missing: np.ndarray  # bool
    vocabularies: tuple[CategoryVocabulary, ...]
    indices: np.ndarray  # ascending
    index_scales: np.ndarray  # float32

    @property
    def dense_count(self) -> int:
        """The number of dense features, which is also the index of the intercept."""
        return len(self.centres) + int(self.has_missing.sum())

    @cached_property
    def offsets(self) -> list[int]:
        """The first weight index of each vocabulary, then of `indices`, then the weight count."""
        sizes = [len(vocabulary.keys) for vocabulary in self.vocabularies]
        return np.cumsum([self.dense_count + 1, *sizes, len(self.indices)]).tolist()

    def compute_unseen_weights(self, weights: np.ndarray) -> np.ndarray:
        """Return the float32 (outputs, vocabularies) weights of unseen categories for `weights`."""
        averages = np.zeros((len(weights), len(self.vocabularies)), np.float32)
        for index, vocabulary in enumerate(self.vocabularies):
            if counts := vocabulary.row_counts:
                start = self.offsets[index]
                terms = weights[:, start : start + len(counts)] * np.divide(counts, sum(counts))
                averages[:, index] = terms.cumsum(axis=1)[:, -1]  # in a fixed order
        return averages

    def remap_weights(self, old: LinearFeatures, weights: np.ndarray) -> np.ndarray:
        """Reindex the `weights` of `old`, a subset of these features with the same `scales`."""
        remapped = np.zeros((len(weights), self.offsets[-1]), np.float32)
        numeric_count = len(self.centres)
        flags = numeric_count + np.flatnonzero(old.has_missing[self.has_missing])
        targets: list[Array] = [np.arange(numeric_count), flags, np.array([self.dense_count])]
        for index, vocabulary in enumerate(self.vocabularies):
            keys = truncate_keys(old.vocabularies[index].keys, vocabulary.hash_bits)
            targets.append(self.offsets[index] + np.searchsorted(vocabulary.keys, keys))
        targets.append(self.offsets[-2] + (positions := np.searchsorted(self.indices, old.indices)))
        remapped[:, np.concatenate(targets)] = weights
        remapped[:, targets[-1]] *= self.index_scales[positions] / old.index_scales
        return remapped


@dataclass(frozen=True)
class LinearModel:
    """All the data that a linear model's prediction depends on."""

    schema: FeatureSchema
    objective: Objective
    classes: tuple[Category, ...] | None
    encoded_features: LinearFeatures
    weights: np.ndarray  # float32 (outputs, encoded features)

    @property
    def summary(self) -> str:
        return f"{self.weights.size} weights"

    @cached_property
    def read_schema(self) -> FeatureSchema:
        """`schema`, with the dtypes that its columns are read as."""
        return widen_integers(self.schema)

    @cached_property
    def input_schema(self) -> FeatureSchema:
        """The columns that a prediction reads."""
        return replace(self.read_schema, roles=ColumnRoles(offset=self.schema.roles.offset))

    @cached_property
    def intercept(self) -> Any:
        features = self.encoded_features
        total = self.weights[:, features.dense_count] - (self._slopes * features.centres).sum(1)
        total = total + (self.objective.label_shift or 0.0)
        return total if len(total) > 1 else float(total[0])

    @cached_property
    def coefficients(self) -> dict[str, Any]:
        """The weights in the units of the columns. docs/linear.md documents the names."""
        features, schema = self.encoded_features, self.schema
        weights = self.weights.astype(np.float64)
        numeric, has_missing = np.array(schema.numeric_features, object), features.has_missing
        # A missing value is imputed with the centre, whose term `intercept` subtracts.
        missing_weights = weights[:, len(numeric) : features.dense_count]
        missing_weights = missing_weights + (self._slopes * features.centres)[:, has_missing]
        names = [*numeric, *(f"{name} is missing" for name in numeric[has_missing])]
        for name, vocabulary in zip(
            schema.categorical_features, features.vocabularies, strict=True
        ):
            if vocabulary.names is None:
                buckets = (vocabulary.keys[:-1] >> RESERVED_KEY_BITS).tolist()
                names += [f"{name}#{bucket}" for bucket in buckets]
            names += [
                *(f"{name}={value}" for value in vocabulary.names or ()),
                f"{name} is missing",
            ]
        if schema.sparse_columns:
            names += [f"{schema.sparse_columns[0]}[{index}]" for index in features.indices.tolist()]
        for index, vocabulary in enumerate(features.vocabularies):
            if (
                vocabulary.row_counts and not vocabulary.row_counts[-1]
            ):  # null is an unseen category
                unseen = self.scoring_weights[:, features.offsets[-1] + index]
                weights[:, features.offsets[index + 1] - 1] = unseen
        category_weights = weights[:, features.offsets[0] : features.offsets[-2]]
        sparse_weights = weights[:, features.offsets[-2] :] / features.index_scales
        values = np.concatenate(
            [self._slopes, missing_weights, category_weights, sparse_weights], axis=1
        )
        coefficients: dict[str, Any] = {}
        by_feature = values.T if len(values) > 1 else values[0].tolist()
        for name, value in zip(names, by_feature, strict=True):
            while name in coefficients:  # a column name may equal another column's `name=category`
                name += "'"
            coefficients[name] = value
        return coefficients

    @cached_property
    def scoring_weights(self) -> np.ndarray:
        """`weights`, followed by each vocabulary's weight for an unseen category."""
        unseen = self.encoded_features.compute_unseen_weights(self.weights)
        return np.concatenate([self.weights, unseen], axis=1)

    @property
    def _slopes(self) -> np.ndarray:
        return self.weights[:, : len(self.encoded_features.scales)] / self.encoded_features.scales
