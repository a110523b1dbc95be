"""Parses optimizer and schedule configs into validated dataclasses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

from tallyboost.exceptions import TallyboostError, format_suggestion
from tallyboost.validation import Constraint, get_constraints

POSITIVE_INT = Constraint(int, minimum=1, maximum=2**63 - 1)
UNIT_FRACTION = Constraint(float, minimum=0, maximum=1, closed="left")
POSITIVE_FLOAT = Constraint(float, minimum=0, closed="neither")
NON_NEGATIVE_FLOAT = Constraint(float, minimum=0, closed="left")


def parse_config(
    subject: str, config: Any, classes: Mapping[str, type], extra_keys: tuple[str, ...] = ()
) -> tuple[Any, dict[str, Any]]:
    """Instantiate the one of `classes` that `config`, a name or a dict with a "name", selects.

    Also returns the items of `config` in `extra_keys`. `subject` names it in error messages.
    """
    if isinstance(config, str):
        config = {"name": config}
    if not isinstance(config, Mapping) or "name" not in config:
        raise TallyboostError(f"{subject} must be a name or a dict with a 'name', not {config!r}.")
    options = dict(config)
    name = Constraint(str, choices=tuple(classes)).validate(f"{subject} name", options.pop("name"))
    valid_keys = [*get_constraints(classes[name]), *extra_keys]
    for key in options:
        if key not in valid_keys:
            raise TallyboostError(
                f"{name} has no parameter {key!r}. It accepts {', '.join(valid_keys)}."
                + format_suggestion(key, valid_keys)
            )
    for entry in fields(classes[name]):
        if entry.default is MISSING and entry.name not in options:
            raise TallyboostError(f"{name} requires the parameter {entry.name!r}.")
    extras = {key: options.pop(key) for key in extra_keys if key in options}
    return classes[name](**options), extras
