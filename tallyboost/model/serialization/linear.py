"""A linear model's fields in the model file. See docs/linear.md."""

from __future__ import annotations

from typing import Any

import numpy as np

from tallyboost.data.categories import hash_categories
from tallyboost.data.sparse_rows import MAX_SPARSE_FEATURES
from tallyboost.data.values import MISSING_KEY
from tallyboost.model.linear import CategoryVocabulary, LinearFeatures, LinearModel
from tallyboost.model.serialization import fields
from tallyboost.model.serialization.fields import array_from_base64, array_to_base64, check_field


def linear_to_json(model: LinearModel) -> dict[str, Any]:
    """Return the fields of the model file that describe `model`."""
    schema, features = model.schema, model.encoded_features
    pairs = zip(schema.categorical_features, features.vocabularies, strict=True)
    return {
        **fields.common_fields_to_json("linear", model),
        "sparse": schema.sparse_columns,
        "centres": features.centres.tolist(),
        "scales": features.scales.tolist(),
        "flagged": features.has_missing.tolist(),
        "tables": [_vocabulary_to_json(*pair) for pair in pairs],
        "indices": array_to_base64(features.indices),
        "index_scales": array_to_base64(features.index_scales),
        "weights": [array_to_base64(row) for row in model.weights],
    }


def linear_from_json(document: dict) -> LinearModel:
    """Validate `document` and return its linear model."""
    schema = fields.schema_from_json(document, tuple(document["sparse"] or ()))
    check_field(len(schema.sparse_columns) in (0, 2), "sparse")
    columns = tuple(entry["column"] for entry in document["tables"])
    check_field(schema.categorical_features == columns, "features")
    centres, scales = (np.array(document[name], float) for name in ("centres", "scales"))
    has_missing = np.array(document["flagged"], bool)
    indices = array_from_base64(document["indices"], "<i4")
    shape = (len(schema.numeric_features),)
    check_field(centres.shape == scales.shape == has_missing.shape == shape, "scales")
    check_field((np.diff(indices, prepend=-1, append=MAX_SPARSE_FEATURES) > 0).all(), "indices")
    index_scales = array_from_base64(document["index_scales"], "<f4")
    check_field(len(index_scales) == len(indices), "indices")
    check_field(schema.sparse_columns or not len(indices), "indices")
    check_field((scales > 0).all() and (index_scales > 0).all(), "scales")
    vocabularies = tuple(map(_vocabulary_from_json, document["tables"]))
    features = LinearFeatures(centres, scales, has_missing, vocabularies, indices, index_scales)
    weights = np.array([array_from_base64(row, "<f4") for row in document["weights"]])
    objective, classes = fields.objective_from_json(document, "linear", len(weights))
    check_field(weights.shape == (objective.output_count, features.offsets[-1]), "weights")
    arrays = centres, scales, index_scales, weights
    check_field(all(np.isfinite(array).all() for array in arrays), "weights")
    return LinearModel(schema, objective, classes, features, weights)


def _vocabulary_to_json(column: str, vocabulary: CategoryVocabulary) -> dict[str, Any]:
    return {
        "column": column,
        "levels": vocabulary.names,
        "bits": vocabulary.hash_bits,
        "keys": array_to_base64(vocabulary.keys[:-1]) if vocabulary.hash_bits else None,
        **({} if vocabulary.row_counts is None else {"row_counts": vocabulary.row_counts}),
    }


def _vocabulary_from_json(entry: dict) -> CategoryVocabulary:
    bits = entry["bits"]
    check_field(type(bits) is int and 0 <= bits < 60, "bits")
    names = None if bits else fields.categories_from_json(entry["levels"], "levels")
    keys = array_from_base64(entry["keys"], "<i8") if names is None else hash_categories(names)
    keys = np.append(keys, MISSING_KEY)
    check_field((keys[1:] > keys[:-1]).all(), "levels")
    if (counts := entry.get("row_counts")) is not None:
        check_field(all(type(n) is int and 0 <= n < 2**63 for n in counts), "row_counts")
        check_field(counts == [] or (len(counts) == len(keys) and any(counts)), "row_counts")
    return CategoryVocabulary(keys, names, bits, None if counts is None else tuple(counts))
