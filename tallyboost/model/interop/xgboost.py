"""Writes an ensemble as XGBoost's JSON or UBJSON model, with the same trees and node indices."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tallyboost.exceptions import TallyboostError
from tallyboost.filesystem import to_local_path
from tallyboost.model.interop.encoded_inputs import MAX_EXPORT_FLOAT, ExportedFeatures
from tallyboost.model.interop.ubjson import encode_ubjson
from tallyboost.model.serialization.document import write_file
from tallyboost.model.serialization.tree import CATEGORY_DTYPE
from tallyboost.model.tree import Tree, TreeEnsemble
from tallyboost.objectives.link import IDENTITY_LINK, LOG_LINK, LOGIT_LINK
from tallyboost.validation import Constraint

EXPORT_FORMATS = ("xgboost",)
XGBOOST_VERSION = [2, 1, 0]  # the oldest supported reader, whose schema later versions also read
NO_PARENT = (1 << 31) - 1
MAX_ROUNDING_FRACTION = 1e-4  # of the maximum total of the trees' leaf values
NEUTRAL_BASE_SCORES = {LOGIT_LINK: 0.5, LOG_LINK: 1.0}  # the base score whose margin is 0


def export_model(
    ensemble: TreeEnsemble, path: str | os.PathLike, format: str | None, without_offset: bool
) -> None:
    """Write `ensemble` to `path` in `format`, whose default is XGBoost's.

    A model with an offset column is rejected unless `without_offset`.
    """
    if format is not None:
        Constraint(str, choices=EXPORT_FORMATS).validate("format", format)
    path = to_local_path(path, "export")
    encode_document = _select_encoder(path)
    if (offset := ensemble.schema.roles.offset) and not without_offset:
        raise TallyboostError(
            f"XGBoost's format cannot represent the offset column {offset!r}. Export with "
            "without_offset, and pass that column to XGBoost as base_margin."
        )
    ensemble = _fold_label_shift(ensemble)
    features = ExportedFeatures(ensemble)
    document = {"learner": _build_learner(ensemble, features), "version": XGBOOST_VERSION}
    write_file(path, encode_document(document), "export the model")
    columns = list(enumerate(features.columns))
    rounded = features.get_source_features(i for i, column in columns if column.has_rounding_risk)
    if encoded := features.get_source_features(i for i, c in columns if not c.is_passthrough):
        message = f"The export needs model.encode(data) for {_format_names(encoded)}."
        warnings.warn(message, stacklevel=3)
    if rounded:
        message = (
            f"XGBoost rounds {_format_names(rounded)} to float32, so a value just below a "
            "threshold may take the other branch. model.encode(data) prevents that."
        )
        warnings.warn(message, stacklevel=3)


def _fold_label_shift(ensemble: TreeEnsemble) -> TreeEnsemble:
    """Add the label shift to the base margin, if float32 still resolves the leaf values."""
    if (shift := ensemble.objective.label_shift) is None:
        return ensemble
    max_leaf_sum = sum(float(np.abs(tree.value).max()) for tree in ensemble.trees)
    if np.spacing(np.float32(abs(shift))) > MAX_ROUNDING_FRACTION * max_leaf_sum:
        raise TallyboostError(
            f"XGBoost predicts in float32, which lacks the precision for the label "
            f"{ensemble.schema.roles.label!r}. To export, subtract a constant or the offset from "
            "the label before training."
        )
    return replace(ensemble, base_margins=(ensemble.base_margins[0] + shift,))


def _select_encoder(path: Path) -> Callable[[dict], bytes]:
    """XGBoost and Treelite choose their parser by the suffix, so the content must match it."""
    _, dot, suffix = path.name.lower().rpartition(".")
    if not dot or suffix == "json":
        return _encode_json
    if suffix == "ubj":
        return encode_ubjson
    cause = "ONNX export is not supported yet" if suffix == "onnx" else "unsupported suffix"
    raise TallyboostError(
        f"Cannot export the model to {path}: {cause}. Replace '.{suffix}' with '.json' for "
        "XGBoost's JSON format, or '.ubj' for its UBJSON format."
    )


def _encode_json(document: dict) -> bytes:
    # XGBoost reads UTF-8, but does not decode \u escapes.
    return json.dumps(
        document, ensure_ascii=False, separators=(",", ":"), default=np.ndarray.tolist
    ).encode()


def _format_names(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + f" and {len(names) - 5} more" * (len(names) > 5)


def _build_learner(ensemble: TreeEnsemble, features: ExportedFeatures) -> dict[str, Any]:
    objective, output_count = ensemble.objective, ensemble.objective.output_count
    trees = ensemble.trees or [_create_leaf_tree()] * output_count
    base_score = ensemble.base_margins[0]
    if output_count > 1 or objective.link != IDENTITY_LINK or ensemble.schema.roles.offset:
        # A base score is a rounded value, not a margin, and base_margin would replace it.
        # Before XGBoost 3.1 it is also one scalar for all outputs.
        first_round = zip(trees, np.array(ensemble.base_margins, np.float32), strict=False)
        trees = [replace(t, value=t.value + base) for t, base in first_round] + trees[output_count:]
        base_score = NEUTRAL_BASE_SCORES.get(objective.link, 0.0)
    is_multiclass = objective.name == "multi:softprob"
    model = {
        "gbtree_model_param": _stringify(num_parallel_tree=1, num_trees=len(trees)),
        "iteration_indptr": list(range(0, len(trees) + 1, output_count)),
        "tree_info": list(map(ensemble.get_output_index, range(len(trees)))),
        "trees": [_build_tree(index, tree, ensemble, features) for index, tree in enumerate(trees)],
    }
    flags = ensemble.is_categorical_split[features.order].tolist()
    return {
        "attributes": {"classes": json.dumps(ensemble.classes)} if ensemble.classes else {},
        "feature_names": features.names,
        "feature_types": ["c" if flag else "float" for flag in flags] if any(flags) else [],
        "gradient_booster": {"model": model, "name": "gbtree"},
        "learner_model_param": _stringify(
            base_score=f"{base_score:.8E}",  # XGBoost 2.1 and 3.0 read a list as 0.5
            boost_from_average=0,
            num_class=output_count if is_multiclass else 0,
            num_feature=len(features.names),
            num_target=1 if is_multiclass else output_count,
        ),
        "objective": _build_objective(ensemble),
    }


def _build_objective(ensemble: TreeEnsemble) -> dict[str, Any]:
    objective, options = ensemble.objective, ensemble.objective.options
    name = "reg:squarederror" if objective.is_custom else objective.name
    ranking = _stringify(
        lambdarank_pair_method=options.lambdarank_pair_method,
        lambdarank_num_pair_per_sample=options.pair_count,
        ndcg_exp_gain=int(options.ndcg_exp_gain),
    )
    power = options.tweedie_variance_power
    groups: dict[str, tuple[str, dict[str, object]]] = {
        "reg:quantileerror": ("quantile_loss_param", {"quantile_alpha": options.quantile_alpha}),
        "reg:pseudohubererror": ("pseudo_huber_param", {"huber_slope": options.huber_slope}),
        "count:poisson": ("poisson_regression_param", {"max_delta_step": 0.7}),
        "reg:tweedie": ("tweedie_regression_param", {"tweedie_variance_power": power}),
        "multi:softprob": ("softmax_multiclass_param", {"num_class": objective.output_count}),
    }
    key, params = groups.get(
        name, ("reg_loss_param", {"scale_pos_weight": options.scale_pos_weight})
    )
    if objective.is_ranking:
        return {"name": name, "lambdarank_param": ranking}
    return {"name": name, key: _stringify(**params)}


def _build_tree(
    index: int, tree: Tree, ensemble: TreeEnsemble, features: ExportedFeatures
) -> dict[str, Any]:
    splits, node_count = np.flatnonzero(tree.left), len(tree.left)
    conditions = tree.value.copy()
    is_categorical = ensemble.is_categorical_split[tree.feature] & (tree.left > 0)
    for feature in np.unique(tree.feature[splits]):
        nodes, column = splits[tree.feature[splits] == feature], features.columns[feature]
        is_ordered = column.dtype != CATEGORY_DTYPE
        conditions[nodes] = column.get_split_conditions(tree.threshold[nodes]) if is_ordered else 0
    right_sets = [
        _get_right_categories(tree.bitsets[n], features.encodings[tree.feature[n]])
        for n in np.flatnonzero(is_categorical)
    ]
    sizes = np.array([len(categories) for categories in right_sets], np.int64)
    # XGBoost requires exactly these dtypes in UBJSON.
    return {
        "id": index,
        "tree_param": _stringify(
            num_deleted=0, num_feature=len(features.names), num_nodes=node_count, size_leaf_vector=1
        ),
        "left_children": np.where(tree.left, tree.left, -1).astype(np.int32),
        "right_children": np.where(tree.left, tree.left + 1, -1).astype(np.int32),
        "parents": np.append(NO_PARENT, np.repeat(splits, 2)).astype(np.int32),
        "split_indices": (features.column_indices[tree.feature] * (tree.left > 0)).astype(np.int32),
        "split_conditions": conditions.astype(np.float32),
        "split_type": is_categorical.astype(np.uint8),
        "default_left": tree.missing_left.astype(np.uint8),
        "base_weights": tree.value.astype(np.float32),
        "loss_changes": np.nan_to_num(tree.gain).astype(np.float32),
        "sum_hessian": tree.cover.clip(max=MAX_EXPORT_FLOAT).astype(np.float32),
        "categories": np.array([code for codes in right_sets for code in codes], np.int32),
        "categories_nodes": np.flatnonzero(is_categorical).astype(np.int32),
        "categories_segments": np.cumsum(sizes) - sizes,
        "categories_sizes": sizes,
    }


def _get_right_categories(bitset: np.ndarray, encoding: Any) -> list[int]:
    """XGBoost lists the categories that go right, and rejects an empty list. 255 is unused."""
    goes_left = np.unpackbits(bitset.view(np.uint8), bitorder="little")[
        1 : 1 + len(encoding.categories)
    ]
    return np.flatnonzero(goes_left == 0).tolist() or [255]


def _create_leaf_tree() -> Tree:
    """XGBoost's readers require at least one tree."""
    int_zero, float_zero = np.zeros(1, np.int32), np.zeros(1, np.float32)
    return Tree(int_zero, int_zero, int_zero, int_zero > 0, float_zero, float_zero, np.ones(1))


def _stringify(**parameters: object) -> dict[str, str]:
    return {name: str(value) for name, value in parameters.items()}
