"""Learning rate schedules, as functions of the number of completed steps."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any, ClassVar

from tallyboost.exceptions import TallyboostError
from tallyboost.optim.parsing import NON_NEGATIVE_FLOAT, POSITIVE_FLOAT, POSITIVE_INT, parse_config
from tallyboost.validation import Validated


@dataclass(frozen=True, kw_only=True)
class ScheduleStage(Validated, ABC):
    name: ClassVar[str]
    steps: int = POSITIVE_INT.make_field(None)  # only the last stage may omit it

    @abstractmethod
    def compute_rate(self, step_count: int) -> float:
        """Return the learning rate after `step_count` steps of this stage."""


@dataclass(frozen=True, kw_only=True)
class ConstantStage(ScheduleStage):
    name = "constant"
    value: float = NON_NEGATIVE_FLOAT.make_field()

    def compute_rate(self, step_count: int) -> float:
        return self.value


@dataclass(frozen=True, kw_only=True)
class LinearStage(ScheduleStage):
    name = "linear"
    steps: int = POSITIVE_INT.make_field()
    start: float = NON_NEGATIVE_FLOAT.make_field()
    end: float = NON_NEGATIVE_FLOAT.make_field(0.0)

    def compute_rate(self, step_count: int) -> float:
        progress = self.transform_progress(min(step_count / self.steps, 1))
        return (1 - progress) * self.start + progress * self.end

    def transform_progress(self, fraction: float) -> float:
        """Map the completed `fraction` of the steps to the interpolation weight of `end`."""
        return fraction


@dataclass(frozen=True, kw_only=True)
class CosineStage(LinearStage):
    name = "cosine"

    def transform_progress(self, fraction: float) -> float:
        return (1 - math.cos(math.pi * fraction)) / 2


@dataclass(frozen=True, kw_only=True)
class InverseSqrtStage(ScheduleStage):
    name = "inverse_root"
    start: float = NON_NEGATIVE_FLOAT.make_field()
    timescale: float = POSITIVE_FLOAT.make_field(1.0)

    def compute_rate(self, step_count: int) -> float:
        return self.start / math.sqrt(1 + step_count / self.timescale)


SCHEDULE_STAGES: dict[str, type] = {
    stage.name: stage for stage in (ConstantStage, LinearStage, CosineStage, InverseSqrtStage)
}


class LearningRateSchedule:
    """A sequence of stages, each of which counts its steps from 0."""

    def __init__(self, config: Any) -> None:
        """`config` is a number, a stage's dict, or a list of those."""
        configs = config if isinstance(config, list | tuple) else [config]
        self.stages = list(map(_parse_stage, configs))
        if not self.stages:
            raise TallyboostError("learning_rate needs at least one stage.")
        if any(stage.steps is None for stage in self.stages[:-1]):
            raise TallyboostError("Every stage of learning_rate but the last needs 'steps'.")

    def compute_rate(self, step_count: int) -> float:
        """Return the learning rate after `step_count` steps."""
        for stage in self.stages[:-1]:
            if step_count < stage.steps:
                return stage.compute_rate(step_count)
            step_count -= stage.steps
        return self.stages[-1].compute_rate(step_count)

    @property
    def config(self) -> list[dict[str, Any]]:
        return [{"name": stage.name, **asdict(stage)} for stage in self.stages]


def _parse_stage(config: Any) -> ScheduleStage:
    if isinstance(config, Real):
        return ConstantStage(value=NON_NEGATIVE_FLOAT.validate("learning_rate", config))
    return parse_config("learning_rate schedule", config, SCHEDULE_STAGES)[0]
