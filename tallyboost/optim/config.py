"""An optimizer step as a pure function: clipping, weight decay, an update rule and a schedule."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from tallyboost.devices.primitives import Array
from tallyboost.optim.parsing import NON_NEGATIVE_FLOAT, POSITIVE_FLOAT, parse_config
from tallyboost.optim.schedules import LearningRateSchedule
from tallyboost.optim.update_rules import UPDATE_RULES, NamedArrays, UpdateRule
from tallyboost.validation import Validated, get_constraints

OptimizerSpec = str | Mapping[str, Any]


@dataclass(frozen=True)
class GradientTransforms(Validated):
    """Clipping and weight decay, which apply to every update rule."""

    clip_value: float | None = POSITIVE_FLOAT.make_field(None)
    clip_norm: float | None = POSITIVE_FLOAT.make_field(None)
    weight_decay: float = NON_NEGATIVE_FLOAT.make_field(0.0)
    decoupled_weight_decay: float = NON_NEGATIVE_FLOAT.make_field(0.0)


class OptimizerConfig:
    """A validated optimizer config, with its defaults filled in."""

    def __init__(self, config: OptimizerSpec) -> None:
        extra_keys = "learning_rate", *get_constraints(GradientTransforms)
        rule, options = parse_config("optimizer", config, UPDATE_RULES, extra_keys)
        self.update_rule: UpdateRule = rule
        learning_rate = options.pop("learning_rate", rule.default_learning_rate)
        self.schedule = LearningRateSchedule(learning_rate)
        self.transforms = GradientTransforms(**options)

    @property
    def config(self) -> dict[str, Any]:
        return {
            "name": self.update_rule.name,
            "learning_rate": self.schedule.config,
            **asdict(self.update_rule),
            **asdict(self.transforms),
        }

    def compute_step(self, arrays: NamedArrays, gradient: Array, step_count: int) -> NamedArrays:
        """Return new weights and accumulators from `arrays`, `gradient` and prior `step_count`."""
        weights, transforms = arrays["weights"], self.transforms
        if transforms.clip_value:
            gradient = gradient.clip(-transforms.clip_value, transforms.clip_value)
        if transforms.clip_norm:
            gradient = _clip_by_norm(gradient, transforms.clip_norm)
        if transforms.weight_decay:
            gradient = gradient + transforms.weight_decay * weights
        direction, accumulators = self.update_rule.compute_update(gradient, arrays, step_count + 1)
        if transforms.decoupled_weight_decay:
            direction = direction + transforms.decoupled_weight_decay * weights
        rate = self.schedule.compute_rate(step_count)
        return {"weights": weights - rate * direction, **accumulators}


def _clip_by_norm(gradient: Array, max_norm: float) -> Array:
    if not gradient.any():
        return gradient
    # Normalize first, because the largest gradients overflow when squared.
    max_abs = float(abs(gradient).max())
    scaled = gradient / max_abs
    norm = math.sqrt(float((scaled * scaled).sum(dtype="float64")))
    return scaled * (max_norm / norm) if max_abs * norm > max_norm else gradient
