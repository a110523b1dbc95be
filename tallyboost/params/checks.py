"""Rejects parameters that contradict each other or have no effect on a job."""

from __future__ import annotations

from collections.abc import Iterator

from tallyboost.data.schema import FeatureSchema
from tallyboost.exceptions import TallyboostError
from tallyboost.metrics.ranking import compute_ndcg
from tallyboost.metrics.registry import parse_metric
from tallyboost.objectives.registry import get_objective
from tallyboost.params.definitions import PARAM_SPECS, Params

# Each loss option, with the objective and the metric that read it.
LOSS_OPTION_CONSUMERS = {
    "quantile_alpha": ("reg:quantileerror", "quantile"),
    "huber_slope": ("reg:pseudohubererror", "mphe"),
    "tweedie_variance_power": ("reg:tweedie", "tweedie-nloglik"),
}
CATEGORICAL_PARAMS = ("cat_smooth", "level_l2", "min_level_weight", "hash_bits")


def check_param_consistency(params: Params, has_valid: bool) -> None:
    """Raise if `params` are contradictory, or need a validation set and not `has_valid`."""
    if params.early_stopping_rounds and not has_valid:
        raise TallyboostError("early_stopping_rounds needs a validation set: pass valid.")
    if params.group_weight and not params.group:
        raise TallyboostError("group_weight needs a group column.")
    if params.position and not params.group:
        raise TallyboostError("position needs a group column.")
    if params.max_leaves == 1 or not (params.max_depth or params.max_leaves):
        raise TallyboostError(
            f"max_leaves must be at least 2, or 0 with max_depth > 0, not {params.max_leaves}."
        )
    lacks_group = params.learner == "trees" and not params.group
    if lacks_group and params.objective and get_objective(params.objective).is_ranking:
        raise TallyboostError(f"{params.objective} needs a group column of query ids.")
    if params.combine == "sound" and (params.l1 or params.objective == "binary:hinge"):
        raise TallyboostError("combine='sound' needs a smooth loss. With hinge or l1, use average.")
    for metric in params.eval_metric:
        parse_metric(metric)


def check_unused_params(params: Params, schema: FeatureSchema) -> None:
    """Raise if an explicit parameter in `params` has no effect on a job with `schema`.

    A saved parameter at its default is accepted, so that `model.settings` can be passed back.
    """
    for name, requirement in _iter_unused_params(params, schema):
        value = getattr(params, name)
        is_saved_default = PARAM_SPECS[name].is_saved and value == getattr(Params, name)
        if name in params.explicit_names and not is_saved_default:
            raise TallyboostError(f"{name}={value!r} has no effect without {requirement}.")


def _iter_unused_params(params: Params, schema: FeatureSchema) -> Iterator[tuple[str, str]]:
    """Yield each parameter that the job would ignore, with the requirement that is not met."""
    objective = str(params.objective or ("rank:ndcg" if params.group else ""))
    metrics = list(map(parse_metric, params.eval_metric))
    for name, (objective_name, metric_name) in LOSS_OPTION_CONSUMERS.items():
        if objective != objective_name and all(metric.option_name != name for metric in metrics):
            yield name, f"objective={objective_name!r} or eval_metric={metric_name!r}"
    if not objective.startswith("rank:"):
        for name in (name for name in PARAM_SPECS if name.startswith("lambdarank_")):
            yield name, "a ranking objective and a group column"
    has_ndcg_metric = any(metric.query_score is compute_ndcg for metric in metrics)
    is_ndcg_default = objective == "rank:pairwise" and not metrics
    if not (objective == "rank:ndcg" or has_ndcg_metric or is_ndcg_default):
        for name in ("ndcg_exp_gain", "label_gain"):
            yield name, "objective='rank:ndcg' or an ndcg metric"
    if params.label_gain:
        yield "ndcg_exp_gain", "removing label_gain, which overrides it"
    if params.subsample == 1:
        yield "sampling_method", "subsample below 1"
    if not params.max_leaves:
        yield "grow_policy", "max_leaves"
    if params.voting != "approximate":
        yield "top_k", "voting='approximate'"
    if not schema.categorical_set:
        for name in CATEGORICAL_PARAMS:
            yield name, "a categorical feature. List columns of category codes in categorical"
