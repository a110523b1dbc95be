"""The parameters of losses and their metrics, with their defaults and constraints."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tallyboost.validation import Constraint, ParameterType, Validated, to_float, to_tuple

DEFAULT_PAIR_COUNTS = {"topk": 32, "mean": 1}
MAX_RELEVANCE = 31


def _to_gains(value: Any) -> tuple[float, ...]:
    gains = to_tuple(to_float, value)
    if not all(0 <= gain < 1e38 for gain in gains) or list(gains) != sorted(gains):
        raise ValueError
    return gains


def _define_option(default: Any, *args: Any, **kwargs: Any) -> Any:
    return Constraint(*args, **kwargs).make_field(default)


GAIN_LIST = ParameterType(
    "a non-decreasing list of finite, non-negative numbers", _to_gains, "X", float, is_list=True
)


@dataclass(frozen=True)
class LossOptions(Validated):
    """The training parameters that are stored with an objective."""

    scale_pos_weight: float = _define_option(
        1.0, float, "Weight multiplier of the positive class.", 1e-30, 1e30
    )
    quantile_alpha: float = _define_option(
        0.5, float, "The quantile of reg:quantileerror.", 0, 1, closed="neither"
    )
    huber_slope: float = _define_option(
        1.0, float, "The residual at which the Huber loss becomes linear.", 1e-30, 1e30
    )
    tweedie_variance_power: float = _define_option(
        1.5, float, "Between Poisson (1) and gamma (2).", 1, 2, closed="neither"
    )
    lambdarank_pair_method: str = _define_option(
        "topk", str, "Pair the top rows with all below, or sample pairs.", choices=("topk", "mean")
    )
    lambdarank_num_pair_per_sample: int | None = _define_option(
        None, int, "The top rows (default 32), or samples per row (default 1).", 1, 10**6
    )
    lambdarank_hessian_factor: float = _define_option(
        2.0, float, "Multiplies each pair's hessian: 2 as in XGBoost, 1 as in LightGBM.", 1e-3, 1e3
    )
    lambdarank_norm: bool = _define_option(
        True, bool, "Normalize gradients by score gap and by query. Off by default with position."
    )
    ndcg_exp_gain: bool = _define_option(True, bool, "Gains are 2^label - 1, else the label.")
    label_gain: tuple[float, ...] = _define_option(
        (), GAIN_LIST, "The NDCG gain of each label from 0. Overrides ndcg_exp_gain."
    )

    @property
    def pair_count(self) -> int:
        """The number of top rows paired with all below, or of pairs sampled per row."""
        default = DEFAULT_PAIR_COUNTS[self.lambdarank_pair_method]
        return self.lambdarank_num_pair_per_sample or default

    @property
    def gains(self) -> tuple[float, ...]:
        """The NDCG gain of each relevance label. Empty if the gain equals the label."""
        if self.label_gain or not self.ndcg_exp_gain:
            return self.label_gain
        return tuple(2.0**label - 1 for label in range(MAX_RELEVANCE + 1))
