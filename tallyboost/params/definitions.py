"""Declares every training parameter, for `train`, the command line and docs/settings.md."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tallyboost.devices.primitives import Function
from tallyboost.exceptions import TallyboostError, format_suggestion
from tallyboost.objectives.options import LossOptions
from tallyboost.objectives.registry import OBJECTIVES, list_objectives
from tallyboost.params import spec
from tallyboost.params.spec import ParameterSpec, define_param, linear_param, loss_param, tree_param
from tallyboost.validation import STRING_LIST, get_constraints

# Parameter names in XGBoost's native interface and in LightGBM, for suggestions.
PARAM_ALIASES = {
    "eta": "learning_rate",
    "num_boost_round": "n_estimators",
    "num_iterations": "n_estimators",
    "lambda": "reg_lambda",
    "lambda_l2": "reg_lambda",
    "alpha": "reg_alpha",
    "lambda_l1": "reg_alpha",
    "min_split_loss": "gamma",
    "min_split_gain": "gamma",
    "min_gain_to_split": "gamma",
    "is_unbalance": "scale_pos_weight",
    "init_score": "offset",
    "min_sum_hessian_in_leaf": "min_child_weight",
    "seed": "random_state",
    "nthread": "n_jobs",
    "num_threads": "n_jobs",
    "metric": "eval_metric",
    "eval_set": "valid",
    "qid": "group",
    "sample_weight": "weight",
    "base_margin": "offset",
    "num_leaves": "max_leaves",
    "min_data_in_leaf": "min_child_samples",
    "bagging_fraction": "subsample",
    "feature_fraction": "colsample_bytree",
    "feature_fraction_bynode": "colsample_bynode",
    "categorical_feature": "categorical",
    "enable_categorical": "categorical",
    "neg_bagging_fraction": "negative_sampling_rate",
    "lambdarank_unbiased": "position",
    "lambdarank_truncation_level": "lambdarank_num_pair_per_sample",
    "xgb_model": "init_model",
    "booster": "learner",
    "max_iter": "epochs",
    "tol": "tolerance",
}
_LINEAR_EQUIVALENTS = {"n_estimators": "epochs", "reg_lambda": "l2", "reg_alpha": "l1"}
LEARNER_EQUIVALENTS = _LINEAR_EQUIVALENTS | {
    linear: tree for tree, linear in _LINEAR_EQUIVALENTS.items()
}
# These are compared with sums of hessians, so their defaults are multiplied by the hessians' scale.
SCALED_CATEGORY_PARAMS = ("cat_smooth", "level_l2", "min_level_weight")
HESSIAN_SCALED_PARAMS = ("min_child_weight", "reg_lambda", "l2", *SCALED_CATEGORY_PARAMS)


@dataclass(frozen=True)
class Params:
    """The validated parameters of a training job."""

    learner: str = define_param(
        "trees", str, "Boosted trees, or a linear model by SGD.", choices=("trees", "linear")
    )
    weight: str | None = define_param(None, str, "Column of row weights.")
    group: str | None = tree_param(
        None, str, "Column of query ids, as integers or strings.", is_saved=False
    )
    group_weight: str | None = tree_param(
        None, str, "Column of query weights, repeated on each row.", is_saved=False
    )
    offset: str | None = define_param(
        None, str, "Column added to the margin, in training and in prediction."
    )
    position: str | None = tree_param(
        None, str, "Column of each row's display position in its query, from 0.", is_saved=False
    )
    features: tuple[str, ...] | None = define_param(
        None, STRING_LIST, "Feature columns. Default: all columns that have no other role."
    )
    exclude: tuple[str, ...] = define_param((), STRING_LIST, "Columns that are not features.")
    categorical: tuple[str, ...] = define_param(
        (), STRING_LIST, "Numeric columns of category codes. Text is always categorical."
    )
    sparse: tuple[str, ...] = linear_param(
        (), spec.COLUMN_PAIR, "List columns that contain sparse rows.", is_saved=False
    )

    objective: str | Function | None = define_param(
        None,
        spec.STRING_OR_CALLABLE,
        "A name or a function. Default: inferred from group, or from unambiguous labels.",
        choices=tuple(OBJECTIVES),
    )
    eval_metric: tuple[str | Function, ...] = define_param(
        (), spec.STRING_OR_CALLABLE_LIST, "Names or functions. Default: the objective's metric."
    )
    num_class: int | None = define_param(
        None, int, "Class count, for a custom objective or if the labels omit classes.", 2, 1000
    )
    positive_class: int | str | None = define_param(
        None, spec.CLASS_LABEL, "The class whose probability a binary model predicts."
    )
    scale_pos_weight: float = loss_param("scale_pos_weight", ParameterSpec.learners)
    quantile_alpha: float = loss_param("quantile_alpha")
    huber_slope: float = loss_param("huber_slope")
    tweedie_variance_power: float = loss_param("tweedie_variance_power")
    lambdarank_pair_method: str = loss_param("lambdarank_pair_method")
    lambdarank_num_pair_per_sample: int | None = loss_param("lambdarank_num_pair_per_sample")
    lambdarank_hessian_factor: float = loss_param("lambdarank_hessian_factor")
    lambdarank_norm: bool = loss_param("lambdarank_norm")
    ndcg_exp_gain: bool = loss_param("ndcg_exp_gain")
    label_gain: tuple[float, ...] = loss_param("label_gain")
    early_stopping_rounds: int | None = define_param(
        None,
        int,
        "Stop if the last metric of the last validation set does not improve for this many rounds.",
        *(1, 10**6),
        is_saved=True,
    )

    n_estimators: int = tree_param(200, int, "Number of boosting rounds.", 0, 10**6)
    learning_rate: float = define_param(
        0.1,
        float,
        "Scales leaf values. For a linear model, the initial SGD rate: automatic if unset or 0.",
        *(0, 100),
        is_saved=True,
    )
    max_depth: int = tree_param(
        6, int, "Maximum tree depth. 0 is no limit, and the default if max_leaves > 64.", 0, 24
    )
    max_leaves: int = tree_param(0, int, "Maximum leaves per tree. 0 is no limit.", 0, 1 << 16)
    grow_policy: str = tree_param(
        "depthwise",
        str,
        "Which splits max_leaves keeps: the shallowest, or those with the highest gain.",
        choices=("depthwise", "lossguide"),
    )
    max_bin: int = tree_param(256, int, "Maximum bins per feature.", 2, 4096)
    min_child_weight: float = tree_param(1.0, float, "Minimum hessian sum of a leaf.", 0, 1e30)
    min_child_samples: int = tree_param(
        1, int, "Minimum rows in a leaf. Above 1, it doubles the cost of histograms.", 0, 2**53
    )
    gamma: float = tree_param(0.0, float, "Minimum gain of a split.", 0, 1e30)
    reg_lambda: float = tree_param(1.0, float, "L2 penalty on leaf values.", 0, 1e30)
    reg_alpha: float = tree_param(0.0, float, "L1 penalty on leaf values.", 0, 1e30)
    max_delta_step: float = tree_param(
        0.0, float, "Maximum absolute leaf value, before learning_rate. 0 is no limit.", 0, 1e30
    )
    monotone_constraints: dict[str, int] | tuple[int, ...] = tree_param(
        (), spec.MONOTONE_CONSTRAINTS, "1 for an increasing effect, -1 for a decreasing one."
    )
    interaction_constraints: tuple[tuple[str | int, ...], ...] = tree_param(
        (), spec.FEATURE_GROUPS, "Feature groups. A root-to-leaf path uses only one group."
    )
    cat_smooth: float = tree_param(
        10.0, float, "Hessian added to each category when sorting categories.", 0, 1e30
    )
    level_l2: float = tree_param(
        1.0, float, "Additional L2 penalty in a categorical split, per category.", 0, 1e30
    )
    min_level_weight: float = tree_param(
        0.1,
        float,
        "Categories with a node hessian below this times the category count are split as missing.",
        *(0, 1e30),
    )
    base_score: float | None = tree_param(
        None,
        float,
        "The initial prediction. Default: the optimal constant, or a margin of 0 for ranking.",
        *(-1e38, 1e38),
    )

    subsample: float = tree_param(1.0, float, "Fraction of rows sampled per tree.", 1e-6, 1)
    sampling_method: str = tree_param(
        "uniform",
        str,
        "gradient_based prefers rows with large gradients, and reweights them.",
        choices=("uniform", "gradient_based"),
    )
    negative_sampling_rate: float = tree_param(
        1.0, float, "Fraction of negative rows sampled per tree, and reweighted.", 1e-6, 1
    )
    colsample_bytree: float = tree_param(1.0, float, "Fraction of features per tree.", 0, 1)
    colsample_bylevel: float = tree_param(1.0, float, "Fraction of those per depth.", 0, 1)
    colsample_bynode: float = tree_param(1.0, float, "Fraction of those per node.", 0, 1)
    random_state: int = define_param(
        0, int, "Seed of sampling, shuffling and gradient rounding.", 0, 2**32 - 1, is_saved=True
    )

    epochs: int = linear_param(100, int, "Maximum number of passes over the rows.", 0, 10**6)
    l2: float = linear_param(
        1.0, float, "Adds l2 / 2 times the squared weights to the sum of losses.", 0, 1e30
    )
    l1: float = linear_param(0.0, float, "Adds l1 times the absolute weights to that sum.", 0, 1e30)
    tolerance: float = linear_param(
        1e-4, float, "Stop after three epochs whose relative loss change is below this.", 0, 1
    )
    partitions: int | None = linear_param(
        None, int, "Local models trained in parallel. Default: by row count and device.", 1, 1 << 16
    )
    combine: str = linear_param(
        "auto",
        str,
        "How the partitions' models are combined. auto selects by the loss.",
        choices=("auto", "average", "sound"),
    )
    combine_interval: int | None = linear_param(
        None, int, "Rows per partition between combinations. Default: by row count.", 1, 1 << 24
    )
    optimizer: dict[str, Any] | None = linear_param(
        None, spec.OPTIMIZER_CONFIG, "Applies each combined step. Default: it is applied unchanged."
    )
    shuffle: bool = linear_param(True, bool, "Assign and process rows in a seeded random order.")
    hash_bits: int = linear_param(
        22, int, "A feature with over 255 categories is hashed to this many bits.", 1, 26
    )

    gpu_memory: int | None = define_param(
        None, spec.BYTE_SIZE, "Budget per worker, such as 8GB. Default: nearly all free memory."
    )
    host_memory: int | None = define_param(
        None, spec.BYTE_SIZE, "Budget per worker, beyond its current use. Default: from its limit."
    )
    spill_directory: str | None = define_param(
        None,
        spec.DIRECTORY_PATH,
        "For data beyond the budgets. Default: the worker's local or the temporary directory.",
    )
    checkpoint: str | None = define_param(
        None, spec.DIRECTORY_PATH, "Directory on the client to save each round to and resume from."
    )

    voting: str = tree_param(
        "auto",
        str,
        "Which features' histograms workers exchange. Only approximate changes the model.",
        choices=("auto", "exact", "approximate", "off"),
        is_saved=False,
    )
    top_k: int = tree_param(
        32, int, "Votes per worker in approximate voting.", 1, 10**6, is_saved=False
    )
    device: str = define_param(
        "auto", str, "auto selects GPUs if every worker has one.", choices=("auto", "cuda", "cpu")
    )
    collective: str = define_param(
        "auto",
        str,
        "Communication backend of GPUs. auto selects NCCL, unless it would bypass encryption.",
        choices=("auto", "nccl", "dask"),
    )
    n_jobs: int | None = define_param(
        None, int, "Threads per worker. Default, or -1: all of its threads.", -1, 4096
    )
    timeout: float = define_param(900.0, float, "Seconds to wait for a worker.", 0.1, 1e7)

    # The parameters that the caller passed, and those derived from others or from init_model.
    # All others are at their defaults.
    explicit_names: frozenset[str] = field(default=frozenset(), compare=False)
    implied_names: frozenset[str] = field(default=frozenset(), compare=False)

    @staticmethod
    def from_kwargs(kwargs: Mapping[str, Any], extra_names: Iterable[str] = ()) -> Params:
        """Validate `kwargs`, in which None selects the default.

        `extra_names` are the caller's other keywords, which are suggested for a misspelled name.
        """
        for name in kwargs.keys() - PARAM_SPECS.keys():
            suggestion = format_suggestion(
                PARAM_ALIASES.get(name, name), [*PARAM_SPECS, *extra_names]
            )
            raise TallyboostError(f"Unknown parameter {name!r}.{suggestion}")
        values = {n: PARAM_SPECS[n].validate(n, v) for n, v in kwargs.items() if v is not None}
        if values.get("n_jobs", 1) < 1:
            del values["n_jobs"]
        implied: dict[str, Any] = {}
        if "position" in values:  # normalization would inflate the position biases
            implied["lambdarank_norm"] = False
        if values.get("max_leaves", 0) > 1 << Params.max_depth:
            implied["max_depth"] = 0
        learner = values.get("learner", Params.learner)
        for name in (name for name in values if learner not in PARAM_SPECS[name].learners):
            (expected,) = PARAM_SPECS[name].learners
            raise TallyboostError(
                f"{name} is a parameter of learner={expected!r}, not {learner!r}."
                + (f" Use {LEARNER_EQUIVALENTS[name]}." if name in LEARNER_EQUIVALENTS else "")
            )
        objectives = list_objectives(learner)
        requested = values.get("objective")
        if requested and (
            learner == "linear" if callable(requested) else requested not in objectives
        ):
            raise TallyboostError(
                f"With learner={learner!r}, objective must be one of {', '.join(objectives)}, "
                f"not {requested!r}.{format_suggestion(requested, objectives)}"
            )
        if learner == "linear":
            implied["learning_rate"] = 0.0
        params = Params(**implied | values, explicit_names=frozenset(values))
        return replace(params, implied_names=frozenset(implied.keys() - values.keys()))

    def scale_defaults(self, hessian_scale: float, has_categories: bool) -> Params:
        """Return a copy with each unset one of HESSIAN_SCALED_PARAMS times `hessian_scale`.

        The categorical parameters are scaled only if `has_categories`.
        """
        unused_names = () if has_categories else SCALED_CATEGORY_PARAMS
        fixed = {*self.explicit_names, *self.implied_names, *unused_names}
        scaled: dict[str, Any] = {
            name: min(getattr(self, name) * hessian_scale, PARAM_SPECS[name].maximum)
            for name in HESSIAN_SCALED_PARAMS
            if name not in fixed
        }
        return replace(self, **scaled)

    @property
    def max_rounds(self) -> int:
        """The maximum number of rounds. A linear model's round is an epoch."""
        return self.epochs if self.learner == "linear" else self.n_estimators

    @property
    def colsample_fractions(self) -> tuple[float, float, float]:
        return self.colsample_bytree, self.colsample_bylevel, self.colsample_bynode

    @property
    def loss_options(self) -> LossOptions:
        return LossOptions(**{name: getattr(self, name) for name in get_constraints(LossOptions)})

    def to_saved_dict(self) -> dict[str, Any]:
        """Return the parameters that are stored in the model, as `Model.settings`."""
        saved = {
            name: getattr(self, name)
            for name, param_spec in PARAM_SPECS.items()
            if param_spec.is_saved and self.learner in param_spec.learners
        }
        if self.voting == "approximate":
            saved |= {"voting": self.voting, "top_k": self.top_k}
        return json.loads(json.dumps(saved))  # tuples become lists, as in a loaded model


PARAM_SPECS: dict[str, ParameterSpec] = get_constraints(Params)
