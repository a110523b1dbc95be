"""The metric registry: each metric's name, requirements and direction of improvement."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tallyboost.devices.primitives import Function
from tallyboost.exceptions import TallyboostError, format_suggestion
from tallyboost.metrics import ranking
from tallyboost.metrics.auc import ScoreHistogram
from tallyboost.objectives import label_domains, pointwise
from tallyboost.objectives.base import Objective
from tallyboost.objectives.custom import get_function_name
from tallyboost.objectives.label_domains import (
    BINARY_LABELS,
    CLASS_LABELS,
    NON_NEGATIVE_LABELS,
    POSITIVE_LABELS,
    PROBABILITY_LABELS,
)
from tallyboost.objectives.link import LOG_LINK, LOGIT_LINK, SOFTMAX_LINK, LinkFunction, logit
from tallyboost.objectives.query_groups import MAX_QUERY_ROWS


def keep_mean(mean: float, mean_label: float) -> float:
    return mean


def halve_mean(mean: float, mean_label: float) -> float:
    return mean / 2


def sqrt_mean(mean: float, mean_label: float) -> float:
    return math.sqrt(mean)


def divide_by_mean_label(mean: float, mean_label: float) -> float:
    return mean / mean_label if mean_label else math.nan


def divide_by_entropy(mean: float, mean_label: float) -> float:
    """Normalize the `mean` log loss by that of the constant prediction `mean_label`."""
    if not 0 < mean_label < 1:
        return math.nan
    return mean / pointwise.logistic_loss(logit(mean_label), mean_label, 0.0)


@dataclass(frozen=True)
class Metric:
    """Exactly one of `loss`, `query_score`, `compute_auc` and `function` defines the metric."""

    name: str
    loss: Function | None = None  # for a weighted mean over rows, passed to `finalize`
    domain: label_domains.LabelDomain = label_domains.REAL_LABELS
    link: LinkFunction | None = None  # if set, `loss` takes margins on this link, not predictions
    option_name: str | None = None  # the field of LossOptions that overrides `loss_parameter`
    loss_parameter: float = 0.0
    finalize: Callable[[float, float], float] = keep_mean  # of the mean loss and the mean label
    query_score: Function | None = None  # for a weighted mean over queries
    top_k: int = MAX_QUERY_ROWS
    empty_query_score: float = 1.0
    compute_auc: Callable[[ScoreHistogram], float] | None = None
    function: Function | None = None  # user-defined
    maximize: bool = False
    target: float | None = None  # the optimal value, if it is not an extreme

    def get_signed_score(self, value: float) -> float:
        """Map the metric's `value` to a score for which higher is better."""
        if math.isnan(value):
            return -math.inf
        if self.target is not None:
            return -abs(value - self.target)
        return value if self.maximize else -value


def _create_query_metric(name: str, score: Function, empty_score: float = 1.0) -> Metric:
    metric = Metric(name, domain=NON_NEGATIVE_LABELS, maximize=True)
    return replace(metric, query_score=score, empty_query_score=empty_score)


METRICS = {
    metric.name: metric
    for metric in (
        Metric("rmse", pointwise.squared_loss, finalize=sqrt_mean),
        Metric("mae", pointwise.absolute_loss),
        Metric("mphe", pointwise.huber_loss, option_name="huber_slope"),
        Metric("quantile", pointwise.quantile_loss, option_name="quantile_alpha"),
        Metric("poisson-nloglik", pointwise.poisson_loss, NON_NEGATIVE_LABELS, LOG_LINK),
        Metric("gamma-deviance", pointwise.gamma_deviance, POSITIVE_LABELS, LOG_LINK),
        Metric("gamma-nloglik", pointwise.gamma_loss, POSITIVE_LABELS, LOG_LINK),
        Metric(
            "tweedie-nloglik",
            pointwise.tweedie_loss,
            NON_NEGATIVE_LABELS,
            LOG_LINK,
            "tweedie_variance_power",
        ),
        Metric("logloss", pointwise.logistic_loss, PROBABILITY_LABELS, LOGIT_LINK),
        Metric("error", pointwise.binary_error, PROBABILITY_LABELS, LOGIT_LINK),
        Metric(
            "ne",
            pointwise.logistic_loss,
            PROBABILITY_LABELS,
            LOGIT_LINK,
            finalize=divide_by_entropy,
        ),
        Metric("calibration", pointwise.get_prediction, finalize=divide_by_mean_label, target=1.0),
        Metric("mlogloss", pointwise.softmax_loss, CLASS_LABELS, SOFTMAX_LINK),
        Metric("merror", pointwise.multiclass_error, CLASS_LABELS, SOFTMAX_LINK),
        Metric(
            "auc", domain=BINARY_LABELS, compute_auc=ScoreHistogram.compute_roc_auc, maximize=True
        ),
        Metric(
            "aucpr",
            domain=BINARY_LABELS,
            compute_auc=ScoreHistogram.compute_average_precision,
            maximize=True,
        ),
        _create_query_metric("ndcg", ranking.compute_ndcg),
        _create_query_metric("map", ranking.compute_query_ap),
        _create_query_metric("mrr", ranking.compute_reciprocal_rank),
        _create_query_metric("query-auc", ranking.compute_query_auc, ranking.UNDEFINED_SCORE),
    )
}
# Under a ranking objective scores are comparable only within a query, so areas are query means.
QUERY_AUC_METRICS = {
    "auc": _create_query_metric("auc", ranking.compute_query_auc, ranking.UNDEFINED_SCORE),
    "aucpr": _create_query_metric("aucpr", ranking.compute_query_aucpr, ranking.UNDEFINED_SCORE),
}
_CUTOFF_PATTERN = r"@([1-9][0-9]{0,8})"


def parse_metric(name: str | Function) -> Metric:
    """Return the metric for `name`, which may have an @ suffix or be a user-defined function."""
    if callable(name):
        maximize = bool(getattr(name, "maximize", False))
        return Metric(get_function_name(name), function=name, maximize=maximize)
    if not isinstance(name, str):
        raise TallyboostError(f"A metric must be a name or a function, not {name!r}.")
    if name in METRICS:
        return METRICS[name]
    if match := re.fullmatch(rf"(ndcg|map|mrr)(?:{_CUTOFF_PATTERN})?(-?)", name):
        top_k, empty_score = int(match[2] or MAX_QUERY_ROWS), 0.0 if match[3] else 1.0
        return replace(METRICS[match[1]], name=name, top_k=top_k, empty_query_score=empty_score)
    if match := re.fullmatch(rf"pre(?:cision)?{_CUTOFF_PATTERN}", name):
        return replace(
            _create_query_metric(name, ranking.compute_precision_at_k), top_k=int(match[1])
        )
    if match := re.fullmatch(r"(error|tweedie-nloglik)@([0-9]*\.?[0-9]+)", name):
        number, low = float(match[2]), 0 if match[1] == "error" else 1
        if not low < number < low + 1:
            raise TallyboostError(f"The value in {name} must be above {low} and below {low + 1}.")
        parameter = logit(number) if match[1] == "error" else number
        return replace(METRICS[match[1]], name=name, option_name=None, loss_parameter=parameter)
    valid_names = [*METRICS, "ndcg@10", "precision@10"]
    raise TallyboostError(
        f"Unknown metric {name!r}. The metrics are {', '.join(valid_names)}."
        + format_suggestion(name, valid_names)
    )


def get_linear_loss_metric(objective: Objective) -> Metric:
    """Return the mean of the loss that the linear learner minimizes for `objective`."""
    assert objective.linear_loss
    loss = objective.linear_loss.loss
    # `squared_gradient` is the derivative of half the squared error.
    finalize = halve_mean if loss is pointwise.squared_loss else keep_mean
    return Metric("loss", loss, link=objective.link, finalize=finalize)


def resolve_metrics(
    names: Sequence[str | Function], objective: Objective, has_groups: bool
) -> list[Metric]:
    """Return the metrics in `names`, or the default metric of the configured `objective`.

    Raises if one is not applicable. `has_groups` is whether the data has a group column.
    """
    metrics: dict[str, Metric] = {}
    for metric in map(parse_metric, names or [objective.default_metric]):
        if metric.compute_auc and objective.is_ranking:
            metric = QUERY_AUC_METRICS[metric.name]
        _check_applicable(metric, objective, has_groups)
        if metric.query_score is ranking.compute_ndcg:
            metric = replace(metric, domain=label_domains.get_relevance_domain(objective.options))
        if metrics.setdefault(metric.name, metric) != metric:
            raise TallyboostError(f"Two metrics are named {metric.name}. Rename a function.")
    return list(metrics.values())


def _check_applicable(metric: Metric, objective: Objective, has_groups: bool) -> None:
    if metric.function:
        return
    if metric.query_score and not has_groups:
        raise TallyboostError(f"The metric {metric.name} needs a group column.")
    if objective.label_shift is not None and (metric.query_score or metric.compute_auc):
        raise TallyboostError(
            f"The metric {metric.name} needs relevance or class labels, not labels near "
            f"{objective.label_shift:g}."
        )
    if objective.is_multiclass and metric.link != SOFTMAX_LINK:
        raise TallyboostError(
            f"{metric.name} needs one prediction per row, but {objective.name} has one "
            "per class. Use mlogloss, merror or a function."
        )
    # A custom objective's margins are assumed to be on the link that the metric requires.
    is_assumed = objective.is_custom and objective.is_multiclass == (metric.link == SOFTMAX_LINK)
    if metric.link and metric.link != objective.link and not is_assumed:
        raise TallyboostError(
            f"{metric.name} needs {metric.link.description}, but {objective.name} predicts "
            f"{objective.link.description}."
        )
