"""Inheritance of the objective, the parameters and the columns from `init_model`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from tallyboost.core import Model
from tallyboost.data.list_columns import parse_element_name
from tallyboost.data.schema import FeatureSchema
from tallyboost.engine.objective_resolution import find_class_index
from tallyboost.exceptions import TallyboostError
from tallyboost.io.schema_inference import check_schema
from tallyboost.io.source import DataSource
from tallyboost.model.linear import LinearModel
from tallyboost.objectives.base import Task
from tallyboost.params.definitions import HESSIAN_SCALED_PARAMS, PARAM_SPECS, Params

OPTIONAL_ROLES = ("weight", "group", "group_weight", "position")


def get_learner(model: Model) -> str:
    """Return the `learner` parameter with which `model` was trained."""
    return "linear" if isinstance(model.fitted, LinearModel) else "trees"


def inherit_params(params: Params, model: Model, has_valid: bool) -> Params:
    """Return `params` with unset values from `model`. Early stopping requires `has_valid`."""
    _check_compatible(params, model)
    objective, schema = model.fitted.objective, model.fitted.schema
    stored = {
        name: PARAM_SPECS[name].validate(name, value)
        for name, value in model.settings.items()
        if name in PARAM_SPECS and value is not None and name != "base_score"
    }
    stored |= {
        **asdict(objective.options),
        "offset": schema.roles.offset,
        "sparse": schema.sparse_columns,
    }
    if objective.is_ranking:
        stored["group"] = schema.roles.group
    if not has_valid:
        stored.pop("early_stopping_rounds", None)
    if params.position and not schema.roles.position:  # position implies another default
        del stored["lambdarank_norm"]
    if "max_depth" in params.implied_names and not stored.get("max_leaves"):
        del stored["max_depth"]  # which would cap the new max_leaves
    return replace(_inherit_values(params, stored), objective=params.objective or objective.name)


def inherit_roles(params: Params, model: Model, dataset: DataSource) -> Params:
    """Return `params` with `model`'s weight, group and position columns, if `dataset` has them.

    Penalties that were scaled defaults become defaults again, since the hessians may change scale.
    """
    roles, columns = model.fitted.schema.roles, _get_column_names(dataset)
    available = {role: name for role in OPTIONAL_ROLES if (name := getattr(roles, role)) in columns}
    if not (params.group or "group" in available):
        available = {role: name for role, name in available.items() if role == "weight"}
    params = _inherit_values(params, available)
    scaled_defaults = Params().scale_defaults(model._record.hessian_scale, True)
    defaults = {
        name: getattr(Params, name)
        for name in HESSIAN_SCALED_PARAMS
        if name not in params.explicit_names
        and getattr(params, name) == getattr(scaled_defaults, name)
    }
    return replace(params, **defaults, implied_names=params.implied_names - defaults.keys())


def inherit_schema(
    schema: FeatureSchema, params: Params, model: Model, dataset: DataSource
) -> FeatureSchema:
    """Return `model`'s features with `schema`'s roles. Warn of unused columns in `dataset`."""
    init_schema = model.fitted.schema
    changed = {*schema.features} ^ {*init_schema.features}
    changed |= {*schema.sparse_columns} ^ {*init_schema.sparse_columns}
    changed |= schema.categorical_set & {*params.categorical} - init_schema.categorical_set
    if changed:
        raise TallyboostError(
            f"Feature {min(changed)!r} differs from init_model's. A continued model must have "
            "the same features."
        )
    check_schema(dataset, schema := replace(init_schema, roles=schema.roles))
    list_columns = {parts[0] for parts in map(parse_element_name, init_schema.features) if parts}
    known_columns = {*schema.columns, *list_columns, *params.exclude, *dataset.ignored_columns}
    unused_columns = [name for name in _get_column_names(dataset) if name not in known_columns]
    if unused_columns and params.features is None:
        warnings.warn(
            f"init_model has no feature {', '.join(map(repr, unused_columns))}, so the "
            "continued model does not use it. Train a new model to use it, or name it in exclude.",
            stacklevel=4,
        )
    return schema


def _inherit_values(params: Params, stored: Mapping[str, Any]) -> Params:
    values = {name: value for name, value in stored.items() if name not in params.explicit_names}
    return replace(params, **values, implied_names=params.implied_names | values.keys())


def _get_column_names(dataset: DataSource) -> dict[str, None]:
    return dict.fromkeys(name for _, schema in dataset.schemas for name in schema.names)


def _check_compatible(params: Params, model: Model) -> None:
    if (learner := get_learner(model)) != params.learner:
        raise TallyboostError(f"init_model has learner={learner!r}, not {params.learner!r}.")
    objective, name, classes = model.fitted.objective, model.objective, model.classes or []
    if not (
        callable(params.objective) if objective.is_custom else params.objective in (None, name)
    ):
        raise TallyboostError(f"init_model has the objective {name}. Pass the same objective.")
    if params.base_score is not None:
        raise TallyboostError(f"base_score={params.base_score} cannot be combined with init_model.")
    output_count, positive_class = objective.output_count, params.positive_class
    if params.num_class not in (None, output_count):
        raise TallyboostError(f"num_class={params.num_class}, but init_model has {output_count}.")
    is_binary = objective.task is Task.BINARY
    if positive_class is not None and not (
        is_binary and find_class_index(classes, positive_class) == 1
    ):
        prediction = f"the probability of {classes[1]!r}" if is_binary else f"with objective {name}"
        raise TallyboostError(
            f"positive_class is {positive_class!r}, but init_model predicts {prediction}."
        )
