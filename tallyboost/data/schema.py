"""The features of a model, their dtypes, and the roles of the other columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property

import numpy as np

from tallyboost.data.dtypes import TEXT
from tallyboost.data.list_columns import infer_list_lengths
from tallyboost.data.text_categories import TextCategories
from tallyboost.data.values import KEY_VERSION, VERSIONED_DTYPES

NUMBER_DTYPES = ("float32", "float64", "int64", "uint64")
# Timestamps are microseconds since 1970 UTC, and durations are nanoseconds.
ORDERED_DTYPES = (*NUMBER_DTYPES, "timestamp", "duration")
MAX_FEATURES = 1 << 20


@dataclass(frozen=True)
class ColumnRoles:
    """The names of the columns that are not features."""

    label: str | None = None
    weight: str | None = None
    group: str | None = None
    group_weight: str | None = None
    offset: str | None = None
    position: str | None = None

    @property
    def names(self) -> list[str]:
        return [name for name in astuple(self) if name is not None]


@dataclass(frozen=True)
class FeatureMetadata:
    """The options, other than its dtype, with which a feature's values are read."""

    key_version: int = KEY_VERSION  # of the rule that maps a category to its key
    requires_time_zone: bool = False  # the training data had one other than UTC
    text_categories: TextCategories = field(default_factory=TextCategories)  # set by training
    is_inferred_text: bool = False  # categorical only because it is text, and not yet checked


DEFAULT_METADATA = FeatureMetadata()


@dataclass(frozen=True)
class FeatureSchema:
    """The columns to read from a dataset, and their dtypes."""

    features: tuple[str, ...]
    dtypes: tuple[str, ...]
    roles: ColumnRoles
    categorical_set: frozenset[str] = frozenset()
    sparse_columns: tuple[str, ...] = ()  # the index and value columns of sparse rows, if any
    known_list_lengths: Mapping[str, int] | None = field(default=None, compare=False, kw_only=True)
    metadata: Mapping[str, FeatureMetadata] = field(
        default_factory=dict, compare=False, kw_only=True
    )
    is_new: bool = field(default=False, compare=False, kw_only=True)  # not from a trained model

    def get_metadata(self, name: str) -> FeatureMetadata:
        """Return the metadata of feature `name`."""
        return self.metadata.get(name, DEFAULT_METADATA)

    @cached_property
    def versioned_features(self) -> frozenset[str]:
        """The categorical features whose keys depend on `FeatureMetadata.key_version`."""
        return frozenset(
            name for name in self.categorical_set if self.dtype_by_name[name] in VERSIONED_DTYPES
        )

    @cached_property
    def list_lengths(self) -> Mapping[str, int]:
        """The length of each list column, even if `select_features` dropped some elements."""
        lengths = self.known_list_lengths
        return infer_list_lengths(self.features) if lengths is None else lengths

    @cached_property
    def numeric_features(self) -> tuple[str, ...]:
        """The features whose values are ordered. Trees index them in this order."""
        return tuple(name for name in self.features if name not in self.categorical_set)

    @cached_property
    def categorical_features(self) -> tuple[str, ...]:
        """The categorical features, in order."""
        return tuple(name for name in self.features if name in self.categorical_set)

    @cached_property
    def text_features(self) -> frozenset[str]:
        return frozenset(name for name in self.categorical_set if self.dtype_by_name[name] == TEXT)

    @cached_property
    def dtype_by_name(self) -> dict[str, str]:
        return dict(zip(self.features, self.dtypes, strict=True))

    @cached_property
    def numeric_dtypes(self) -> np.ndarray:
        return np.array([self.dtype_by_name[name] for name in self.numeric_features], str)

    @cached_property
    def key_groups(self) -> list[np.ndarray]:
        """Indices into `numeric_features` per key matrix: 32-bit, then 64-bit, floats first."""
        dtypes = self.numeric_dtypes
        indices_64 = [np.flatnonzero(dtypes == dtype) for dtype in ORDERED_DTYPES[1:]]
        groups = np.flatnonzero(dtypes == "float32"), np.concatenate(indices_64)
        return [group for group in groups if len(group)]

    def get_group_dtype(self, group: np.ndarray) -> np.dtype:
        """Return the key dtype of `group`, an element of `key_groups`."""
        return get_key_dtype(self.numeric_dtypes[group[0]])

    def select_features(self, features: Sequence[str], roles: ColumnRoles) -> FeatureSchema:
        """Return the schema of a subset of `features`, with `roles`."""
        dtypes = tuple(self.dtype_by_name[name] for name in features)
        categorical = self.categorical_set.intersection(features)
        selected = FeatureSchema(
            tuple(features), dtypes, roles, categorical, known_list_lengths=self.list_lengths
        )
        return replace(selected, metadata=self.metadata, is_new=self.is_new)

    @cached_property
    def scoring_schema(self) -> FeatureSchema:
        """This schema without the position column, which only training uses."""
        return replace(self, roles=replace(self.roles, position=None))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*self.features, *self.roles.names, *self.sparse_columns]))


def get_key_dtype(dtype: str) -> np.dtype:
    """Return the integer dtype of the keys of a feature of `dtype`."""
    return np.dtype(np.int32 if dtype == "float32" else np.int64)
