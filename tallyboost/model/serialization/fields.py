"""The fields that every model file has, and the validation that its readers share."""

from __future__ import annotations

import base64
import re
from dataclasses import replace
from typing import Any

import numpy as np

from tallyboost.data.categories import Category, hash_categories
from tallyboost.data.column_statistics import attach_categories
from tallyboost.data.dtypes import TEXT
from tallyboost.data.labels import MAX_CLASSES
from tallyboost.data.schema import ORDERED_DTYPES, ColumnRoles, FeatureMetadata, FeatureSchema
from tallyboost.data.values import KEY_VERSION
from tallyboost.exceptions import TallyboostError
from tallyboost.model.base import FittedModel
from tallyboost.objectives.base import Objective, Task
from tallyboost.objectives.options import LossOptions
from tallyboost.objectives.registry import get_objective

CATEGORY_FORMAT_PATTERN = re.compile(r"%(0[1-9][0-9]{0,5})?d|%Y-%m-%d")
# Checkpoints store checksums of a model's text, so these keys and their order are frozen. A later
# key must be written only where its value differs from the default.
COLUMN_KEYS = ("label", "weight", "group", "group_weight", "offset", "position")
LOSS_KEYS = (
    "scale_pos_weight",
    "quantile_alpha",
    "huber_slope",
    "tweedie_variance_power",
    "lambdarank_pair_method",
    "lambdarank_num_pair_per_sample",
    "lambdarank_hessian_factor",
    "lambdarank_norm",
    "ndcg_exp_gain",
    "label_gain",
)


def check_field(condition: object, field: str) -> None:
    """Raise ValueError for `field` unless `condition` is true."""
    if not condition:
        raise ValueError(f"bad {field}")


def parse_finite_array(values: list, dtype: type, field: str) -> np.ndarray:
    """Convert `values`, the content of `field`, to an array of finite numbers of `dtype`."""
    check_field(isinstance(values, list | tuple) and set(map(type, values)) <= {int, float}, field)
    with np.errstate(over="raise"):
        array: np.ndarray = np.array(values, dtype)
    check_field(np.isfinite(array).all(), field)
    return array


def array_to_base64(array: np.ndarray) -> str:
    """Encode the little-endian bytes of `array`."""
    return base64.b64encode(array.astype(array.dtype.newbyteorder("<")).tobytes()).decode()


def array_from_base64(text: str, dtype: str) -> np.ndarray:
    """Decode `text` to a one-dimensional array of `dtype`."""
    return np.frombuffer(base64.b64decode(text, validate=True), dtype).copy()


def categories_from_json(values: list, field: str) -> tuple[Category, ...]:
    """Validate `values`, the content of `field`, as distinct strings or distinct integers."""
    check_field(isinstance(values, list) and len(set(values)) == len(values), field)
    check_field(set(map(type, values)) in ({str}, {int}, set()), field)
    hash_categories(values)  # rejects integers beyond 64 bits
    return tuple(values)


def common_fields_to_json(learner: str, fitted: FittedModel) -> dict[str, Any]:
    """Return the fields of `fitted` that every `learner` has. Checksums depend on their order."""
    shift = fitted.objective.label_shift
    return {
        "learner": learner,
        "objective": fitted.objective.name,
        "loss": {key: getattr(fitted.objective.options, key) for key in LOSS_KEYS},
        "classes": fitted.classes,
        "columns": {key: getattr(fitted.schema.roles, key) for key in COLUMN_KEYS},
        "features": [_serialize_feature(fitted.schema, name) for name in fitted.schema.features],
        **({} if shift is None else {"label_shift": shift}),
    }


def _serialize_feature(schema: FeatureSchema, name: str) -> dict[str, Any]:
    """Optional keys are omitted where they have the meaning of format version 2."""
    entry: dict[str, Any] = {"name": name, "kind": schema.dtype_by_name[name]}
    metadata = schema.get_metadata(name)
    if name in schema.versioned_features and metadata.key_version > 1:
        entry["key_version"] = metadata.key_version
    if metadata.requires_time_zone:
        entry["requires_time_zone"] = True
    if metadata.text_categories.hashed_format:
        entry["level_format"] = metadata.text_categories.hashed_format
    return entry


def schema_from_json(document: dict, sparse_columns: tuple[str, ...] = ()) -> FeatureSchema:
    """Validate and return the schema in `document`, with `sparse_columns`."""
    names = tuple(feature["name"] for feature in document["features"])
    dtypes = tuple(feature["kind"] for feature in document["features"])
    roles = ColumnRoles(**document["columns"])
    columns = [*names, *roles.names, *sparse_columns]
    check_field(
        (names or sparse_columns) and all(isinstance(name, str) for name in columns), "names"
    )
    "".join(columns).encode()  # Arrow rejects a column name with a lone surrogate
    check_field(len(set(names)) == len(names) and roles.label is not None, "features")
    categorical = frozenset(entry["column"] for entry in document["tables"])
    check_field(categorical <= set(names) and set(dtypes) <= {*ORDERED_DTYPES, TEXT}, "features")
    schema = FeatureSchema(names, dtypes, roles, categorical, sparse_columns)
    check_field(TEXT not in schema.numeric_dtypes, "features")
    return _parse_metadata(document, schema)


def _parse_metadata(document: dict, schema: FeatureSchema) -> FeatureSchema:
    metadata, formats = {}, {}
    for entry in document["features"]:
        name, requires_time_zone = entry["name"], entry.get("requires_time_zone", False)
        is_versioned = name in schema.versioned_features
        key_version = entry.get("key_version", 1) if is_versioned else KEY_VERSION
        check_field(type(key_version) is int and 1 <= key_version <= KEY_VERSION, "key_version")
        check_field(type(requires_time_zone) is bool, "requires_time_zone")
        if is_versioned or requires_time_zone:
            metadata[name] = FeatureMetadata(key_version, requires_time_zone)
        if "level_format" in entry:
            check_field(CATEGORY_FORMAT_PATTERN.fullmatch(entry["level_format"]), "level_format")
            formats[name] = entry["level_format"]
    categories = [(entry["column"], entry["levels"]) for entry in document["tables"]]
    return attach_categories(replace(schema, metadata=metadata), categories, formats)


def objective_from_json(
    document: dict, learner: str, output_count: int
) -> tuple[Objective, tuple[Category, ...] | None]:
    """Return the objective and the classes in `document`, a `learner` model of `output_count`."""
    objective, classes = get_objective(document["objective"], learner), document["classes"]
    task = objective.task
    if objective.is_custom and classes is not None:  # its task is not stored
        task = Task.MULTICLASS if output_count > 1 else Task.BINARY
    objective = objective.with_task(task, output_count)
    check_field(output_count <= MAX_CLASSES, f"classes: over {MAX_CLASSES}, the limit")
    check_field((classes is not None) == objective.is_classifier, "classes")
    check_field(output_count > 1 if objective.is_multiclass else output_count == 1, "output count")
    if classes is not None:
        classes = categories_from_json(classes, "classes")
        check_field(len(classes) == max(output_count, 2), "classes")
    if (shift := document.get("label_shift")) is not None:
        check_field(objective.is_shift_invariant, "label_shift")
        shift = parse_finite_array([shift], float, "label_shift").item()
        objective = replace(objective, label_shift=shift)
    options = {name: value for name, value in document["loss"].items() if value is not None}
    try:
        return objective.with_options(LossOptions(**options)), classes
    except TallyboostError as error:
        raise ValueError(f"bad loss: {error}") from error
