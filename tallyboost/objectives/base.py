"""The interface between the learners and an objective."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Self

import numpy as np

from tallyboost.collective.reductions import Reducer
from tallyboost.data.labels import LabelStatistics
from tallyboost.devices import Device
from tallyboost.devices.primitives import Array, Function
from tallyboost.exceptions import TallyboostError
from tallyboost.objectives import init_estimation
from tallyboost.objectives.label_domains import REAL_LABELS, LabelDomain
from tallyboost.objectives.link import (
    IDENTITY_LINK,
    LOG_LINK,
    LOGIT_LINK,
    SOFTMAX_LINK,
    LinkFunction,
)
from tallyboost.objectives.options import LossOptions
from tallyboost.objectives.rows import DatasetTotals, GradientWriter, RowPages, RowState

MAX_LOG_ODDS_STEP = 3.0
# Beyond this ratio of the largest label to the label range, few distinct float32 labels remain.
MAX_LABEL_RATIO = 2.0**16


class Task(Enum):
    """The learning task, which determines how labels and outputs are interpreted."""

    REGRESSION = auto()
    BINARY = auto()  # one output, for the second of two classes
    MULTICLASS = auto()  # one output per class
    RANKING = auto()


@dataclass(frozen=True)
class LinearLoss:
    """The form of an objective that the linear learner minimizes, without `scale_pos_weight`."""

    loss: Function  # a row's loss, as a metric term
    gradient: Function  # unused for a multiclass task
    max_hessian: float  # for a row of weight 1
    is_smooth: bool = True


@dataclass(frozen=True, kw_only=True)
class Objective(ABC):
    """An immutable loss function with its task, link function and options."""

    name: str = field(kw_only=False)
    default_metric: str = field(kw_only=False)
    task: Task = Task.REGRESSION
    output_count: int = 1
    domain: LabelDomain = REAL_LABELS
    link: LinkFunction = IDENTITY_LINK
    is_shift_invariant: bool = False  # whether the loss depends only on label - margin
    supports_trees: bool = True
    linear_loss: LinearLoss | None = None  # None if the linear learner does not support it
    options: LossOptions = field(default_factory=LossOptions)
    # If float32 would lose the labels' precision, margins predict label - offset - label_shift.
    label_shift: float | None = None

    is_custom = False  # whether a user-defined function computes the gradients
    is_capturable = True  # whether a CUDA graph can capture the gradient computation

    @property
    def is_classifier(self) -> bool:
        return self.task in (Task.BINARY, Task.MULTICLASS)

    @property
    def is_multiclass(self) -> bool:
        return self.task is Task.MULTICLASS

    @property
    def is_ranking(self) -> bool:
        return self.task is Task.RANKING

    @property
    def leaf_quantile(self) -> float | None:
        """The residual quantile that replaces the Newton step as a leaf's value, if any."""
        return None

    @property
    def max_leaf_value(self) -> float:
        """The bound on a leaf's absolute value, after the learning rate.

        The log-odds hessian vanishes on confidently misclassified rows, so the Newton step is
        unbounded.
        """
        is_log_odds = self.is_ranking or self.link in (LOGIT_LINK, SOFTMAX_LINK)
        return MAX_LOG_ODDS_STEP if is_log_odds else math.inf

    def with_options(self, options: LossOptions) -> Self:
        """Return a copy with `options`."""
        if options.scale_pos_weight != 1 and self.link != LOGIT_LINK:
            raise TallyboostError(
                f"scale_pos_weight={options.scale_pos_weight:g} requires a logistic objective, "
                f"not {self.name}. Use a weight column instead."
            )
        return replace(self, options=options)

    def with_task(self, task: Task, output_count: int = 1) -> Self:
        """Return a copy with `output_count`. Only a custom objective's `task` may differ."""
        assert task is self.task or self.is_custom
        return replace(self, task=task, output_count=output_count)

    def supports_learner(self, learner: str) -> bool:
        """Return whether `learner`, "trees" or "linear", can minimize this objective."""
        return self.linear_loss is not None if learner == "linear" else self.supports_trees

    def check_label_precision(self, labels: LabelStatistics, column: str | None) -> None:
        """Raise if float32 would merge the `labels` of `column`, less any offsets and shift."""
        if self.is_classifier or self.label_shift is not None:
            return
        minimum, maximum = labels.minimum[0], labels.maximum[0]
        low, high = labels.residual_range if self.is_shift_invariant else (minimum, maximum)
        if 0 < (high - low) * MAX_LABEL_RATIO < max(-minimum, maximum):
            raise TallyboostError(
                f"The label {column!r} ranges from {minimum!r} to {maximum!r}, which this "
                f"{self.name} model's float32 margins cannot distinguish. Subtract a constant "
                "from it, or train a new model with objective='reg:squarederror'."
            )

    @abstractmethod
    def bind_gradients(
        self, device: Device, rows: RowState, gradient_scale: float, round_index: Array
    ) -> GradientWriter:
        """Return a function that writes the gradient pairs of the page `rows`.

        `gradient_scale` is the result of `compute_gradient_scale`. `round_index` is an int64 (1,)
        device array, so that a replayed CUDA graph reads the current round.
        """

    def compute_gradient_scale(
        self, device: Device, reducer: Reducer, pages: RowPages, totals: DatasetTotals
    ) -> float:
        """Compute from `pages` the gradient factor that makes penalties scale-independent."""
        return 1.0

    def compute_hessian_scale(
        self, device: Device, reducer: Reducer, pages: RowPages, totals: DatasetTotals
    ) -> float:
        """Compute the factor on hessians due to the units of weights and labels in `pages`."""
        return init_estimation.compute_median_weight(device, reducer, pages, totals)

    def get_margin_offsets(self, role_values: Mapping[str, Array]) -> Array | None:
        """Return the float32 initial margins from a block's `role_values`, or None for zeros."""
        if "offset" not in role_values or self.label_shift is not None:
            return None
        return role_values["offset"].astype(np.float32)

    def compute_base_margins(
        self,
        device: Device,
        reducer: Reducer,
        pages: RowPages,
        totals: DatasetTotals,
        base_score: float | None,
        has_offset: bool,
    ) -> tuple[float, ...]:
        """Compute each output's initial margin from `base_score`, or else from `pages`.

        If `has_offset`, the margins in `pages` contain the offsets.
        """
        if base_score is not None:
            if not self.link.low < base_score < self.link.high:
                expected = "finite and above 0" if self.link == LOG_LINK else "finite"
                expected = "a probability" if self.link.high == 1 else expected
                raise TallyboostError(
                    f"base_score must be {expected} for {self.name}, not {base_score:g}."
                )
            margin = self.link.to_margin(base_score) - (self.label_shift or 0)
            margins: Sequence[float] = [margin] * self.output_count
        elif has_offset and self.label_shift is None:
            margins = self._fit_intercept(device, reducer, pages, totals)
        else:
            margins = self._fit_constant(device, reducer, pages, totals)
        return tuple(float(np.float32(margin)) for margin in margins)

    def _fit_constant(
        self, device: Device, reducer: Reducer, pages: RowPages, totals: DatasetTotals
    ) -> Sequence[float]:
        """Return each output's constant margin that minimizes the loss."""
        return [0.0] * self.output_count

    def _fit_intercept(
        self, device: Device, reducer: Reducer, pages: RowPages, totals: DatasetTotals
    ) -> Sequence[float]:
        """Like `_fit_constant`, with offsets. An offset common to all classes cancels out."""
        return self._fit_constant(device, reducer, pages, totals)

    def transform_margins(self, device: Device, margins: Array) -> Array:
        """Apply the inverse link to (outputs, rows) `margins` in place, and return them."""
        if self.link != IDENTITY_LINK:
            output_count, row_count = margins.shape
            device.run_kernel(self.link.inverse_kernel, row_count, margins, cost=output_count)
        return margins
