"""The registry of built-in objectives, for all learners."""

from __future__ import annotations

from tallyboost.devices.primitives import Function
from tallyboost.objectives import label_domains, pointwise
from tallyboost.objectives.base import LinearLoss, Objective, Task
from tallyboost.objectives.builtin import (
    HuberLoss,
    LogisticLoss,
    LogLinkLoss,
    PointwiseLoss,
    QuantileLoss,
    RankingLoss,
    SoftmaxLoss,
)
from tallyboost.objectives.custom import CUSTOM_OBJECTIVE
from tallyboost.objectives.lambdarank_pairs import MAP_DELTA, NDCG_DELTA, PAIRWISE_DELTA
from tallyboost.objectives.link import LOG_LINK, LOGIT_LINK, SOFTMAX_LINK
from tallyboost.objectives.options import LossOptions


def _create_logistic(name: str, metric: str, task: Task) -> Objective:
    return LogisticLoss(
        name,
        metric,
        pointwise.logistic_gradient,
        "scale_pos_weight",
        task=task,
        domain=label_domains.PROBABILITY_LABELS,
        link=LOGIT_LINK,
        linear_loss=LinearLoss(pointwise.logistic_loss, pointwise.logistic_gradient, 0.25),
    )


_BUILT_IN = (
    PointwiseLoss(
        "reg:squarederror",
        "rmse",
        pointwise.squared_gradient,
        is_shift_invariant=True,
        linear_loss=LinearLoss(pointwise.squared_loss, pointwise.squared_gradient, 1.0),
    ),
    QuantileLoss(
        "reg:absoluteerror",
        "mae",
        pointwise.absolute_gradient,
        None,
        pointwise.smooth_sign_gradient,
        is_shift_invariant=True,
    ),
    QuantileLoss(
        "reg:quantileerror",
        "quantile",
        pointwise.quantile_gradient,
        "quantile_alpha",
        pointwise.smooth_sign_gradient,
        is_shift_invariant=True,
    ),
    HuberLoss(
        "reg:pseudohubererror",
        "mphe",
        pointwise.huber_gradient,
        "huber_slope",
        pointwise.rescale_huber_gradient,
        is_shift_invariant=True,
    ),
    LogLinkLoss(
        "count:poisson",
        "poisson-nloglik",
        pointwise.poisson_gradient,
        variance_power=1.0,
        domain=label_domains.NON_NEGATIVE_LABELS,
        link=LOG_LINK,
    ),
    LogLinkLoss(
        "reg:gamma",
        "gamma-deviance",
        pointwise.gamma_gradient,
        variance_power=2.0,
        domain=label_domains.POSITIVE_LABELS,
        link=LOG_LINK,
    ),
    LogLinkLoss(
        "reg:tweedie",
        "tweedie-nloglik",
        pointwise.tweedie_gradient,
        "tweedie_variance_power",
        domain=label_domains.NON_NEGATIVE_LABELS,
        link=LOG_LINK,
    ),
    _create_logistic("reg:logistic", "rmse", Task.REGRESSION),
    _create_logistic("binary:logistic", "logloss", Task.BINARY),
    SoftmaxLoss(
        "multi:softprob",
        "mlogloss",
        domain=label_domains.CLASS_LABELS,
        link=SOFTMAX_LINK,
        task=Task.MULTICLASS,
        linear_loss=LinearLoss(pointwise.softmax_loss, pointwise.logistic_gradient, 0.5),
    ),
    RankingLoss(
        "rank:ndcg",
        "ndcg@10",
        NDCG_DELTA,
        task=Task.RANKING,
        domain=label_domains.get_relevance_domain(LossOptions()),
    ),
    RankingLoss("rank:pairwise", "ndcg@10", PAIRWISE_DELTA, task=Task.RANKING),
    RankingLoss(
        "rank:map", "map", MAP_DELTA, task=Task.RANKING, domain=label_domains.BINARY_LABELS
    ),
    LogisticLoss(
        "binary:hinge",
        "error",
        pointwise.hinge_gradient,
        "scale_pos_weight",
        task=Task.BINARY,
        domain=label_domains.BINARY_LABELS,
        link=LOGIT_LINK,
        supports_trees=False,
        linear_loss=LinearLoss(pointwise.hinge_loss, pointwise.hinge_gradient, 0.5, False),
    ),
)
OBJECTIVES = {objective.name: objective for objective in _BUILT_IN}


def list_objectives(learner: str) -> list[str]:
    """Return the names of the built-in objectives that `learner` supports."""
    return [name for name, objective in OBJECTIVES.items() if objective.supports_learner(learner)]


def get_objective(name: str | Function, learner: str = "trees") -> Objective:
    """Return the unconfigured objective `name`, or a custom objective if `name` is a function.

    A saved model's "custom" is accepted. Raises KeyError if `learner` has no such objective.
    """
    if callable(name):
        return CUSTOM_OBJECTIVE.with_function(name)
    objective = CUSTOM_OBJECTIVE if name == CUSTOM_OBJECTIVE.name else OBJECTIVES[name]
    if not objective.supports_learner(learner):
        raise KeyError(name)
    return objective
