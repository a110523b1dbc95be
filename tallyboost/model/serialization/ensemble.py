"""A tree ensemble's fields in the model file. See docs/model-format.md."""

from __future__ import annotations

from typing import Any

import numpy as np

from tallyboost.data.categories import MAX_CATEGORY_NAMES, hash_categories
from tallyboost.data.schema import MAX_FEATURES
from tallyboost.model.serialization import fields
from tallyboost.model.serialization.fields import array_from_base64, array_to_base64, check_field
from tallyboost.model.serialization.tree import get_encoded_dtypes, tree_from_json, tree_to_json
from tallyboost.model.tree import TreeEnsemble
from tallyboost.sketch.category_encoding import NULL_KEY, CategoryEncoding


def ensemble_to_json(ensemble: TreeEnsemble) -> dict[str, Any]:
    """Return the fields of the model file that describe `ensemble`."""
    dtypes = get_encoded_dtypes(ensemble)
    return {
        **fields.common_fields_to_json("trees", ensemble),
        "tables": [_encoding_to_json(encoding) for encoding in ensemble.encodings],
        "base_margins": ensemble.base_margins,
        "trees": [tree_to_json(tree, dtypes) for tree in ensemble.trees],
    }


def ensemble_from_json(document: dict) -> TreeEnsemble:
    """Validate `document` and return its ensemble."""
    feature_count = len(document["features"])
    check_field(feature_count <= MAX_FEATURES, f"features: over {MAX_FEATURES}, the limit")
    schema = fields.schema_from_json(document)
    encodings = tuple(map(_encoding_from_json, document["tables"]))
    margins = fields.parse_finite_array(document["base_margins"], np.float32, "base_margins")
    objective, classes = fields.objective_from_json(document, "trees", len(margins))
    ensemble = TreeEnsemble(schema, objective, classes, tuple(margins.tolist()), [], encodings)
    dtypes = get_encoded_dtypes(ensemble)
    check_field(isinstance(document["trees"], list), "trees")
    ensemble.trees.extend(tree_from_json(tree, dtypes) for tree in document["trees"])
    check_field(len(ensemble.trees) % objective.output_count == 0, "count of trees")
    return ensemble


def _encoding_to_json(encoding: CategoryEncoding) -> dict[str, Any]:
    return {
        "column": encoding.column,
        "levels": encoding.categories,
        "keys": array_to_base64(encoding.keys) if encoding.categories is None else None,
        "grades": [array_to_base64(bins) for bins in encoding.target_bins],
        **({"unseen": encoding.unseen_bins} if encoding.unseen_bins else {}),
    }


def _encoding_from_json(entry: dict) -> CategoryEncoding:
    if (categories := entry["levels"]) is None:
        names, keys = None, array_from_base64(entry["keys"], "<i8")
    else:
        nulls = (None,) * (categories[-1:] == [None])
        values = fields.categories_from_json(categories[: len(categories) - len(nulls)], "levels")
        names = *values, *nulls
        keys = np.append(hash_categories(values), np.full(len(nulls), NULL_KEY))
    check_field((keys[1:] > keys[:-1]).all() and len(names or ()) <= MAX_CATEGORY_NAMES, "levels")
    statistics = [array_from_base64(text, "u1") for text in entry["grades"]]
    bins = np.reshape(statistics, (len(statistics), len(keys))).astype("u1")
    unseen = tuple(entry.get("unseen", ()))
    encoding = CategoryEncoding(entry["column"], keys, names, bins, unseen_bins=unseen)
    check_field(encoding.feature_count, "grades")
    check_field(len(unseen) in (0, encoding.feature_count), "unseen")
    check_field(all(type(byte) is int and 0 <= byte < 256 for byte in unseen), "unseen")
    return encoding
