"""The messages between the client and the workers that are common to all learners."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from tallyboost.data.schema import FeatureSchema
from tallyboost.engine.progress import TrainingProgress
from tallyboost.params.definitions import Params

ValidationScores = dict[str, dict[str, float]]  # by validation set, then by metric


@dataclass
class TrainingRequest[Progress: TrainingProgress]:
    """The client updates this as messages arrive, and sends a copy to each attempt."""

    params: Params
    schema: FeatureSchema
    valid_names: list[str]
    progress: Progress
    remaining_round_count: int
    hessian_scale: float | None = None  # None until the data is loaded
    includes_zero_weight_rows: bool = False  # in statistics, as checkpoint version 1 did

    @property
    def scaled_params(self) -> Params:
        has_categories = bool(self.schema.categorical_features)
        return self.params.scale_defaults(self.hessian_scale or 1.0, has_categories)


@dataclass(frozen=True)
class DataLoaded:
    """Follows the learner's setup messages, and precedes the first round."""

    hessian_scale: float
    digests: list[int]  # by dataset; empty without a checkpoint


@dataclass(frozen=True)
class RoundResult[Update]:
    scores: ValidationScores
    update: Update  # for `TrainingProgress.apply_update`


@dataclass
class WorkerReport:
    phase_seconds: dict[str, float] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)  # identical on all workers
    counters: dict[str, int] = field(default_factory=dict)  # summed over workers
    row_count: int = 0
    reader_name: str | None = None
