"""Fitted trees and their ensemble."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tallyboost.data.categories import Category
from tallyboost.data.schema import ColumnRoles, FeatureSchema
from tallyboost.objectives.base import Objective
from tallyboost.sketch.category_encoding import CategoryEncoding, get_categorical_split_mask

EMPTY_BITSETS = np.empty((0, 4), np.int64)


@dataclass(frozen=True)
class Tree:
    """Arrays with an entry per node, in breadth-first order. A right child follows its sibling."""

    left: np.ndarray  # 0 at a leaf
    feature: np.ndarray
    threshold: np.ndarray  # keys below it go left
    missing_left: np.ndarray
    value: np.ndarray  # float32, already scaled by the learning rate
    gain: np.ndarray
    cover: np.ndarray  # the sum of hessians
    # int64 (nodes, 4) if any split is categorical. Set bits go left; bit 0 is for missing values.
    bitsets: np.ndarray = field(default_factory=lambda: EMPTY_BITSETS)

    @cached_property
    def depth(self) -> int:
        split_counts = np.cumsum(self.left > 0)
        depth, node_count = 0, 1
        while node_count < len(split_counts):
            depth, node_count = depth + 1, 1 + 2 * int(split_counts[node_count - 1])
        return depth


@dataclass(frozen=True)
class TreeEnsemble:
    """All the data that a tree model's prediction depends on.

    Trees split on encoded features: the schema's numeric features, then those of each encoding.
    Each round has one tree per output, in output order.
    """

    schema: FeatureSchema
    objective: Objective
    classes: tuple[Category, ...] | None
    base_margins: tuple[float, ...]
    trees: list[Tree]
    encodings: tuple[CategoryEncoding, ...] = ()

    @property
    def round_count(self) -> int:
        return len(self.trees) // self.objective.output_count

    def get_output_index[Index: (int, np.ndarray)](self, tree_index: Index) -> Index:
        """Return the output that tree `tree_index` adds to, even if it is not yet in `trees`."""
        return tree_index % self.objective.output_count

    def get_round_index[Index: (int, np.ndarray)](self, tree_index: Index) -> Index:
        """Return the boosting round of tree `tree_index`."""
        return tree_index // self.objective.output_count

    @property
    def summary(self) -> str:
        return f"{len(self.trees)} trees"

    @cached_property
    def is_categorical_split(self) -> np.ndarray:
        return get_categorical_split_mask(len(self.schema.numeric_features), self.encodings)

    @cached_property
    def source_indices(self) -> np.ndarray:
        """For each encoded feature, the index of its source column in `schema.features`."""
        indices = {name: index for index, name in enumerate(self.schema.features)}
        encoded = (e.column for e in self.encodings for _ in range(e.feature_count))
        names = *self.schema.numeric_features, *encoded
        return np.array([indices[name] for name in names], np.int64)

    def concat_field(self, name: str) -> np.ndarray:
        """Concatenate the `Tree` array `name` over all trees."""
        dtypes = {"missing_left": bool, "value": np.float32, "gain": float, "cover": float}
        empty: np.ndarray = np.empty(0, dtypes.get(name, np.int64))
        return np.concatenate([empty, *(getattr(tree, name) for tree in self.trees)])

    def prepend_encodings(self, encodings: tuple[CategoryEncoding, ...]) -> TreeEnsemble:
        """Return an equivalent ensemble in which the features of `encodings` precede its others."""
        numeric_count = len(self.schema.numeric_features)
        merged, indices = list(encodings), list(range(numeric_count))
        for encoding in self.encodings:
            if not any(map(encoding.is_equivalent, merged)):
                merged.append(encoding)
            position = list(map(encoding.is_equivalent, merged)).index(True)
            first = numeric_count + sum(other.feature_count for other in merged[:position])
            indices += range(first, first + encoding.feature_count)
        renumber = np.array(indices, np.int32)
        trees = [replace(t, feature=renumber[t.feature] * (t.left > 0)) for t in self.trees]
        return replace(self, trees=trees, encodings=tuple(merged))

    @property
    def read_schema(self) -> FeatureSchema:
        return self.schema

    @cached_property
    def input_schema(self) -> FeatureSchema:
        """The columns that a prediction reads."""
        return replace(self.schema, roles=ColumnRoles(offset=self.schema.roles.offset))
