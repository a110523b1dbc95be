"""Feature importances, and a text dump of a tree ensemble."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator

import numpy as np

from tallyboost.model.linear import LinearModel
from tallyboost.model.serialization.tree import decode_thresholds, get_encoded_dtypes
from tallyboost.model.tree import Tree, TreeEnsemble
from tallyboost.sketch.category_encoding import CategoryEncoding

IMPORTANCE_TYPES = ("total_gain", "gain", "weight", "total_cover", "cover")
TEMPORAL_NUMPY_DTYPES = {"timestamp": "datetime64[us]", "duration": "timedelta64[ns]"}
MAX_DUMP_INDENT = 64


def compute_importances(ensemble: TreeEnsemble, importance_type: str) -> dict[str, float]:
    """Return XGBoost's `importance_type` for each feature of `ensemble`; 0 if it is unused."""
    is_split, names = ensemble.concat_field("left") > 0, ensemble.schema.features
    columns = ensemble.source_indices[ensemble.concat_field("feature")[is_split]]
    scores = split_counts = np.bincount(columns, minlength=len(names)).astype(float)
    if importance_type != "weight":
        measure = ensemble.concat_field(importance_type.removeprefix("total_"))[is_split]
        scores = np.bincount(columns, measure, len(names))
        scores = scores / (
            1 if importance_type.startswith("total_") else np.maximum(split_counts, 1)
        )
    return dict(zip(names, scores.tolist(), strict=True))


def get_feature_encodings(ensemble: TreeEnsemble) -> list[CategoryEncoding | None]:
    """Return the encoding of each encoded feature of `ensemble`, or None if it is numeric."""
    repeated = (encoding for encoding in ensemble.encodings for _ in range(encoding.feature_count))
    return [*[None] * len(ensemble.schema.numeric_features), *repeated]


def get_encoded_names(ensemble: TreeEnsemble) -> list[str]:
    """Return the encoded feature names of `ensemble`. Target statistics are `name:grade1`..."""
    names = list(ensemble.schema.numeric_features)
    counts = dict.fromkeys(ensemble.schema.categorical_features, 0)
    for encoding in ensemble.encodings:
        names += [encoding.column] * (encoding.categories is not None)
        for _ in encoding.target_bins:
            counts[encoding.column] += 1
            names.append(f"{encoding.column}:grade{counts[encoding.column]}")
    return names


def dump_trees(ensemble: TreeEnsemble, tree_count: int | None) -> str:
    """Format the first `tree_count` trees of `ensemble`, or all if None, with a line per node."""
    dtypes, encodings, lines = get_encoded_dtypes(ensemble), get_feature_encodings(ensemble), []
    # A name may contain a line break or terminal control codes.
    names = [name if name.isprintable() else repr(name) for name in get_encoded_names(ensemble)]
    for index, tree in enumerate(ensemble.trees[:tree_count]):
        lines.append(f"tree {index}")
        if ensemble.classes and ensemble.objective.is_multiclass:
            lines[-1] += f", class {ensemble.classes[ensemble.get_output_index(index)]!r}"
        thresholds = decode_thresholds(tree, dtypes)
        for node, depth in _iter_depth_first(tree):
            left, feature = tree.left[node], tree.feature[node]
            text = f"leaf {tree.value[node]:.7g}  ("
            if left:
                condition = format_split_condition(
                    thresholds[node], dtypes[feature], encodings[feature]
                )
                missing = left + (not tree.missing_left[node])
                text = f"{names[feature]} {condition} ? {left} : {left + 1}, missing {missing}"
                text += f"  (gain {tree.gain[node]:.6g}, "
            indent = "  " * min(depth + 1, MAX_DUMP_INDENT)
            lines.append(f"{indent}{node}: {text}cover {tree.cover[node]:.6g})")
    return "\n".join(lines)


def _iter_depth_first(tree: Tree) -> Iterator[tuple[int, int]]:
    """Yield the index and depth of each node in pre-order."""
    stack = [(0, 0)]
    while stack:
        node, depth = stack.pop()
        yield node, depth
        if left := int(tree.left[node]):
            stack += [(left + 1, depth + 1), (left, depth + 1)]


def format_split_condition(
    threshold: list | float | str | None, dtype: str, encoding: CategoryEncoding | None
) -> str:
    """Format the left-branch condition for `threshold` on a feature of `dtype` and `encoding`."""
    if threshold is None:
        return "is present"
    if isinstance(threshold, list):
        assert encoding is not None and encoding.categories is not None
        categories = [encoding.categories[i] for i in threshold if i < len(encoding.categories)]
        categories.sort(key=lambda category: (category is None, category))
        return "in {" + ", ".join(map(repr, categories)) + "}"
    if dtype in TEMPORAL_NUMPY_DTYPES:
        return f"< {np.array(threshold, np.int64).view(TEMPORAL_NUMPY_DTYPES[dtype])!s}"
    return f"< {np.float32(threshold) if dtype == 'float32' else threshold!s}"


def compute_model_importances(fitted: TreeEnsemble | LinearModel) -> Counter:
    """Return total gain, or for a linear `fitted`, the RMS of each feature's scaled weights."""
    if isinstance(fitted, TreeEnsemble):
        return Counter(compute_importances(fitted, "total_gain"))
    schema, squares = fitted.schema, np.square(fitted.weights, dtype=float).mean(axis=0)
    numeric, spans = schema.numeric_features, itertools.pairwise(fitted.encoded_features.offsets)
    scores = dict(zip(numeric, np.sqrt(squares[: len(numeric)]), strict=True))
    sparse_names = *schema.categorical_features, *schema.sparse_columns[:1]
    for name, (start, end) in zip(sparse_names, spans, strict=False):
        scores[name] = np.sqrt(squares[start:end].sum() / max(end - start, 1))
    return Counter({name: float(score) for name, score in scores.items()})
