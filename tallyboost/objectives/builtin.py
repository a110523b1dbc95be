"""The classes of the built-in objectives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from tallyboost.collective.reductions import Reducer
from tallyboost.devices import Device
from tallyboost.devices.primitives import Array, Function
from tallyboost.objectives import label_domains, pointwise
from tallyboost.objectives.base import Objective
from tallyboost.objectives.gradient_kernels import (
    skip_rescaling,
    specialize_gradient_kernel,
    write_pointwise_gradients,
    write_softmax_gradients,
)
from tallyboost.objectives.init_estimation import (
    compute_centered_log_priors,
    compute_label_mad,
    compute_label_quantile,
    compute_mean_margin,
    compute_median_distance,
    fit_intercept,
)
from tallyboost.objectives.lambdarank import LambdaRank
from tallyboost.objectives.lambdarank_pairs import (
    NDCG_DELTA,
    DeltaMetric,
)
from tallyboost.objectives.link import LOGIT_LINK
from tallyboost.objectives.options import LossOptions
from tallyboost.objectives.rows import DatasetTotals, GradientWriter, RowPages, RowState

SIGN_SMOOTHING_FRACTION = 0.1  # of the labels' median absolute deviation


@dataclass(frozen=True)
class PointwiseLoss(Objective):
    """A loss of one margin and one label, whose optimal constant prediction is the mean label."""

    gradient: Function
    option_name: str | None = None  # the field of LossOptions passed as `loss_parameter`
    rescale: Function = skip_rescaling

    @property
    def loss_parameter(self) -> float:
        return float(getattr(self.options, self.option_name)) if self.option_name else 0.0

    def bind_gradients(
        self, device: Device, rows: RowState, gradient_scale: float, round_index: Array
    ) -> GradientWriter:
        kernel = specialize_gradient_kernel(
            write_pointwise_gradients,
            rows.weight,
            compute_row_gradient=self.gradient,
            rescale_gradient=self.rescale,
        )
        inputs = rows.margin[0], rows.label, rows.weight, self.loss_parameter, float(gradient_scale)
        return lambda pairs, exponent_histogram: device.run_kernel(
            kernel, len(rows), *inputs, pairs[0], exponent_histogram[0]
        )

    def _fit_constant(
        self, device: Device, reducer: Reducer, pages: RowPages, totals: DatasetTotals
    ) -> Sequence[float]:
        return [self.link.to_margin(totals.weighted_label / totals.weight)]

    def _fit_intercept(
        self, device: Device, reducer: Reducer, pages: RowPages, totals: DatasetTotals
    ) -> Sequence[float]:
        (constant,) = self._fit_constant(device, reducer, pages, totals)
        initial = constant - compute_mean_margin(device, reducer, pages, totals.weight)
        if self.is_shift_invariant or not totals.weighted_label:
            return [initial]
        is_logistic = self.link == LOGIT_LINK
        gradient = pointwise.weighted_logistic_gradient if is_logistic else self.gradient
        return [fit_intercept(device, reducer, pages, gradient, self.loss_parameter, initial)]


@dataclass(frozen=True, kw_only=True)
class LogLinkLoss(PointwiseLoss):
    """A Tweedie loss on the log link, including the Poisson and gamma limits."""

    variance_power: float | None = None  # None if `loss_parameter` provides it

    def compute_hessian_scale(
        self, device: Device, reducer: Reducer, pages: RowPages, totals: DatasetTotals
    ) -> float:
        """Labels of 0 have no unit. Excluding them keeps the scale of rare counts at 1."""
        data = device, reducer, pages, totals
        exponent = 2 - (self.variance_power or self.loss_parameter)
        unit = compute_median_distance(*data, 0.0) ** exponent if exponent else 1.0
        return super().compute_hessian_scale(*data) * (unit or 1.0)


class LogisticLoss(PointwiseLoss):
    """The logistic loss, with `scale_pos_weight` on the positive class."""

    def with_options(self, options: LossOptions) -> Self:
        weighted = options.scale_pos_weight != 1
        gradient = pointwise.weighted_logistic_gradient if weighted else pointwise.logistic_gradient
        return replace(super().with_options(options), gradient=gradient)

    def compute_hessian_scale(
        self, device: Device, reducer: Reducer, pages: RowPages, totals: DatasetTotals
    ) -> float:
        """Labels that are all near 0 or all near 1, such as small rates, have small hessians."""
        data = device, reducer, pages, totals
        if totals.weighted_square == totals.weighted_label:  # every label is 0 or 1
            return super().compute_hessian_scale(*data)
        unit = min(compute_median_distance(*data, end) for end in (0.0, 1.0))
        return super().compute_hessian_scale(*data) * unit

    def _fit_constant(
        self, device: Device, reducer: Reducer, pages: RowPages, totals: DatasetTotals
    ) -> Sequence[float]:
        positive = totals.weighted_label * self.loss_parameter
        return [self.link.to_margin(positive / (totals.weight - totals.weighted_label + positive))]


class QuantileLoss(PointwiseLoss):
    """The pinball loss, or the absolute error if it has no option."""

    @property
    def leaf_quantile(self) -> float:
        return self.loss_parameter if self.option_name else 0.5

    def compute_gradient_scale(
        self, device: Device, reducer: Reducer, pages: RowPages, totals: DatasetTotals
    ) -> float:
        """Return the `width` of `smooth_sign_gradient`."""
        label_mad = compute_label_mad(device, reducer, pages, totals)
        return max(SIGN_SMOOTHING_FRACTION * label_mad, 1e-37)

    def _fit_constant(
        self, device: Device, reducer: Reducer, pages: RowPages, totals: DatasetTotals
    ) -> Sequence[float]:
        return [compute_label_quantile(device, reducer, pages, totals, self.leaf_quantile)]

    def _fit_intercept(
        self, device: Device, reducer: Reducer, pages: RowPages, totals: DatasetTotals
    ) -> Sequence[float]:
        return [compute_label_quantile(device, reducer, pages, totals, self.leaf_quantile, True)]


class HuberLoss(PointwiseLoss):
    """The pseudo-Huber loss."""

    def compute_gradient_scale(
        self, device: Device, reducer: Reducer, pages: RowPages, totals: DatasetTotals
    ) -> float:
        """Scale a typical hessian to 1. Otherwise large labels violate `min_child_weight`."""
        label_mad = compute_label_mad(device, reducer, pages, totals)
        scale = pointwise.compute_huber_scale(label_mad, self.loss_parameter)
        return min(scale, pointwise.MAX_GRADIENT_TERM)

    def _fit_constant(
        self, device: Device, reducer: Reducer, pages: RowPages, totals: DatasetTotals
    ) -> Sequence[float]:
        return [compute_label_quantile(device, reducer, pages, totals, 0.5)]

    def _fit_intercept(
        self, device: Device, reducer: Reducer, pages: RowPages, totals: DatasetTotals
    ) -> Sequence[float]:
        return [compute_label_quantile(device, reducer, pages, totals, 0.5, True)]


class SoftmaxLoss(Objective):
    """The multiclass cross-entropy, with one output per class."""

    def bind_gradients(
        self, device: Device, rows: RowState, gradient_scale: float, round_index: Array
    ) -> GradientWriter:
        kernel = specialize_gradient_kernel(write_softmax_gradients, rows.weight)
        inputs, cost = (rows.margin, rows.label, rows.weight), 2 * self.output_count
        return lambda pairs, exponent_histogram: device.run_kernel(
            kernel, len(rows), *inputs, pairs, exponent_histogram, cost=cost
        )

    def _fit_constant(
        self, device: Device, reducer: Reducer, pages: RowPages, totals: DatasetTotals
    ) -> Sequence[float]:
        return compute_centered_log_priors(device, reducer, pages, totals, self.output_count)


@dataclass(frozen=True)
class RankingLoss(Objective):
    """LambdaMART, with pairs weighted by `delta_metric`."""

    delta_metric: DeltaMetric

    def with_options(self, options: LossOptions) -> Self:
        is_ndcg = self.delta_metric == NDCG_DELTA
        domain = label_domains.get_relevance_domain(options) if is_ndcg else self.domain
        return replace(super().with_options(options), domain=domain)

    def compute_gradient_scale(
        self, device: Device, reducer: Reducer, pages: RowPages, totals: DatasetTotals
    ) -> float:
        """Normalize the mean query weight to 1."""
        return totals.query_count / totals.query_weight

    def compute_hessian_scale(
        self, device: Device, reducer: Reducer, pages: RowPages, totals: DatasetTotals
    ) -> float:
        data = device, reducer, pages, totals
        return super().compute_hessian_scale(*data) * self.compute_gradient_scale(*data)

    def bind_gradients(
        self, device: Device, rows: RowState, gradient_scale: float, round_index: Array
    ) -> GradientWriter:
        return LambdaRank(
            device, rows, self.delta_metric, self.options, float(gradient_scale), round_index
        )
