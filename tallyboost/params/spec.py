"""The specification of a training parameter, and the value types that only `Params` uses."""

from __future__ import annotations

import ast
import functools
import json
import numbers
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tallyboost.objectives.options import LossOptions
from tallyboost.optim.config import OptimizerConfig
from tallyboost.validation import (
    Constraint,
    ParameterType,
    get_constraints,
    require_type,
    to_float,
    to_integer,
    to_string,
    to_tuple,
)

VALUE_ALIASES = {  # XGBoost's or LightGBM's spelling, for suggestions
    "gpu": "cuda",
    "regression": "reg:squarederror",
    "binary": "binary:logistic",
    "multiclass": "multi:softprob",
    "lambdarank": "rank:ndcg",
    "poisson": "count:poisson",
}
TREES_ONLY, LINEAR_ONLY = ("trees",), ("linear",)


@dataclass(frozen=True)
class ParameterSpec(Constraint):
    """The constraint on a training parameter, and its scope."""

    is_saved: bool = False  # whether it affects the fit, and so is in `Model.settings`
    learners: tuple[str, ...] = TREES_ONLY + LINEAR_ONLY  # that accept it

    def resolve_alias(self, choice: str) -> str:
        return VALUE_ALIASES.get(choice, choice.lower())


def define_param(default: Any, *args: Any, **kwargs: Any) -> Any:
    """Return a field of `Params` with `default` and `ParameterSpec(*args, **kwargs)`."""
    return ParameterSpec(*args, **kwargs).make_field(default)


def loss_param(name: str, learners: tuple[str, ...] = TREES_ONLY) -> Any:
    """Return a field of `Params` for `learners` that mirrors the field `name` of `LossOptions`."""
    constraint = get_constraints(LossOptions)[name]
    return define_param(getattr(LossOptions, name), **vars(constraint), learners=learners)


tree_param = functools.partial(define_param, learners=TREES_ONLY, is_saved=True)
linear_param = functools.partial(define_param, learners=LINEAR_ONLY, is_saved=True)


def _to_string_or_callable(value: Any) -> str | Callable[..., Any]:
    return value if callable(value) else to_string(value)


def _to_class_label(value: Any) -> int | str:
    if isinstance(value, str):
        return str(value)
    if value != int(require_type((numbers.Real, np.bool_), value * 1)):
        raise ValueError
    return int(value)


def _to_byte_count(value: Any) -> int:
    from dask.utils import parse_bytes

    byte_count = parse_bytes(value if isinstance(value, str) else to_float(value))
    if not 0 < byte_count < 2**63:
        raise ValueError
    return byte_count


def _parse_literal(value: Any) -> Any:
    """XGBoost and the command line pass constraints as strings."""
    return ast.literal_eval(value) if isinstance(value, str) else value


def _to_directions(value: Any) -> dict[str, int] | tuple[int, ...]:
    def to_direction(entry: Any) -> int:
        return (-1, 0, 1).index(to_float(entry)) - 1

    if isinstance(value := _parse_literal(value), Mapping):
        return {name: to_direction(value[name]) for name in sorted(map(to_string, value))}
    return to_tuple(to_direction, value)


def _to_feature_groups(value: Any) -> tuple[tuple[str | int, ...], ...]:
    def to_group(group: Any) -> tuple[str | int, ...]:
        entries = require_type((list, tuple, set), group)
        return tuple(sorted((e if isinstance(e, str) else to_integer(e) for e in entries), key=str))

    return to_tuple(to_group, _parse_literal(value))


def _to_column_pair(value: Any) -> tuple[str, ...]:
    if len(names := to_tuple(to_string, value)) != 2:
        raise ValueError
    return names


def _to_optimizer_config(value: Any) -> dict[str, Any]:
    """Omit defaults, so that the linear learner can detect an explicit learning rate."""
    if isinstance(value, str) and value.startswith("{"):
        value = json.loads(value)
    explicit_keys = value.keys() if isinstance(value, Mapping) else {"name"}
    config = OptimizerConfig(value).config
    return {key: config[key] for key in config if key in explicit_keys}


STRING_OR_CALLABLE = ParameterType("a string or a function", _to_string_or_callable)
STRING_OR_CALLABLE_LIST = ParameterType(
    "a list of strings or functions", lambda v: to_tuple(_to_string_or_callable, v), is_list=True
)
CLASS_LABEL = ParameterType("an integer or a string", _to_class_label)
BYTE_SIZE = ParameterType("a size such as '8GB'", _to_byte_count, "SIZE")
DIRECTORY_PATH = ParameterType("a path", lambda value: to_string(os.fspath(value)), "DIRECTORY")
MONOTONE_CONSTRAINTS = ParameterType("a dict of 1, 0 or -1 by feature", _to_directions, "JSON")
FEATURE_GROUPS = ParameterType("a list of lists of features", _to_feature_groups, "JSON")
COLUMN_PAIR = ParameterType(
    "two column names, for indices and values", _to_column_pair, is_list=True
)
OPTIMIZER_CONFIG = ParameterType("a name or a tb.optim config", _to_optimizer_config, "NAME|JSON")
